//! Leader election among replicas: `cargo run --example leader --features sql [URL]`.
//!
//! Three replicas each lead for one term. End the leader's connection on the server meanwhile, and
//! it stops working and stands again.

mod database;

use std::time::Duration;

use database::{Outcome, on_any_database};
use fenced_lock::{Result, prelude::*};
use tokio::time::sleep;

async fn replica(id: u32, locks: impl Locker) -> Result<()> {
    loop {
        // Waits to become the leader, and drops the work the moment that the lease is lost.
        let term = locks.with_lock("leader", async |fence| {
            for round in 1..=3 {
                println!("replica {id} leads with fence {fence}: round {round}");
                sleep(Duration::from_millis(500)).await;
            }
            Ok::<_, LockError>(())
        });
        match term.await {
            Err(loss @ LockError::NotHeld { .. }) => println!("replica {id} stops work: {loss}"),
            stepped_down => return stepped_down,
        }
    }
}

#[tokio::main]
async fn main() -> Outcome {
    on_any_database!(|connect| {
        let (a, b, c) = (connect().await?, connect().await?, connect().await?);
        tokio::try_join!(replica(1, a), replica(2, b), replica(3, c))?;
        Ok(())
    })
}
