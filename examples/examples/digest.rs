//! Three workers each fire five times a second, and the digest is sent once a second. With a file or
//! SQL locker, that spans processes and their restarts.

use std::time::Duration;

use fenced_lock::{Result, prelude::*};
use tokio::time::sleep;

async fn worker(id: u32, locks: &impl MarkStore) -> Result<()> {
    for _ in 0..15 {
        let send = async |fence| -> Result<()> {
            println!("worker {id} sends the digest, with fence {fence}");
            Ok(())
        };
        locks
            .once_per("digest", Duration::from_secs(1), send)
            .await?;
        sleep(Duration::from_millis(200)).await;
    }
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    let locks = LocalLocker::new(Duration::from_secs(30))?;
    tokio::try_join!(worker(1, &locks), worker(2, &locks), worker(3, &locks))?;
    Ok(())
}
