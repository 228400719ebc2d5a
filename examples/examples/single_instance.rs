//! One instance of a job for each machine. Run it in two terminals:
//!
//! ```text
//! cargo run --example single_instance
//! ```
//!
//! The second gives up at once. Kill the first, even with `kill -9`, and the lock is free.

use std::{env, time::Duration};

use fenced_lock::prelude::*;

#[tokio::main]
async fn main() -> Result<(), LockError> {
    // A real job would keep its locks where nothing cleans up, such as /var/lib/<job>/locks.
    let locks = FileLocker::open(env::temp_dir().join("single-instance-example")).await?;

    let ran = locks.try_with_lock("nightly-backup", back_up).await?;
    if ran.is_none() {
        println!("another instance is running");
    }
    Ok(())
}

async fn back_up(fence: Fence) -> Result<(), LockError> {
    println!("backing up, with fence {fence}");
    tokio::time::sleep(Duration::from_secs(5)).await;
    println!("done");
    Ok(())
}
