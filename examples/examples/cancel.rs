//! A wait for a lock in `select!`, beside a timeout and a `CancellationToken`.

use std::time::Duration;

use fenced_lock::{Result, prelude::*};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

/// The branches that lose are dropped, and a dropped `acquire` leaves nothing behind.
async fn attempt(locks: &LocalLocker, shutdown: &CancellationToken) -> Result<String> {
    Ok(tokio::select! {
        lease = locks.acquire("export") => format!("got the lock, with fence {}", lease?.fence()),
        () = sleep(Duration::from_millis(200)) => "gave up after 200 ms".to_owned(),
        () = shutdown.cancelled() => "stopped waiting at shutdown".to_owned(),
    })
}

#[tokio::main]
async fn main() -> Result<()> {
    let locks = LocalLocker::new(Duration::from_secs(30))?;
    let (running, stopping) = (CancellationToken::new(), CancellationToken::new());

    let held = locks.acquire("export").await?;
    println!("While it is held: {}", attempt(&locks, &running).await?);

    let (outcome, ()) = tokio::join!(attempt(&locks, &stopping), async { stopping.cancel() });
    println!("While it is held: {}", outcome?);

    held.release().await?;
    println!("Once it is free: {}", attempt(&locks, &running).await?);
    Ok(())
}
