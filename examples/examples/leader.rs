//! Leader election among replicas: `cargo run --example leader --features sql [URL]`.
//!
//! Three replicas each lead for one term. End the leader's connection on the server meanwhile, and
//! it stops working and stands again.

mod database;

use std::time::Duration;

use database::{Outcome, on_any_database};
use fenced_lock::{Result, prelude::*};

async fn replica(id: u32, locks: impl Locker) -> Result<()> {
    let term = async |fence| {
        println!("replica {id} leads with fence {fence}");
        tokio::time::sleep(Duration::from_millis(1500)).await;
        Ok(())
    };
    locks.lead("leader", term).await
}

#[tokio::main]
async fn main() -> Outcome {
    on_any_database!(|connect| {
        let (a, b, c) = (connect().await?, connect().await?, connect().await?);
        tokio::try_join!(replica(1, a), replica(2, b), replica(3, c))?;
        Ok(())
    })
}
