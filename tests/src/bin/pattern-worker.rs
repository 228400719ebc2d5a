//! Takes permits or leads as told: `pattern-worker DIRECTORY` or `pattern-worker URL NAMESPACE`, then
//! a command a line. Each runs in the background, and prints what happens to it.

use std::{future::pending, sync::Arc, time::Duration};

use lock_core::{Fence, Lease, Locker, LockerExt, Permits, Result};
use lock_file::FileLocker;
use tokio::io::{AsyncBufReadExt, BufReader, stdin};

const SESSION_TIMEOUT: Duration = Duration::from_secs(4);

/// Says when the work of a term is dropped.
struct Term;

impl Drop for Term {
    fn drop(&mut self) {
        println!("deposed");
    }
}

async fn serve(fence: Fence) -> Result<()> {
    let _term = Term;
    println!("{fence}");
    pending().await
}

async fn obey(locker: Arc<dyn Locker>, command: String) -> Result<()> {
    match command.split_once(' ') {
        Some(("permit", count)) => {
            let permits = Permits::new(locker, "exports", count.parse().unwrap())?;
            let permit = permits.acquire().await?;
            println!("{} {}", permit.slot(), permit.fence());
            Err(permit.lost().await)
        }
        Some(("fill", count)) => {
            let permits = Permits::new(locker, "exports", count.parse().unwrap())?;
            let mut held = Vec::new();
            while let Some(permit) = permits.try_acquire().await? {
                held.push(permit);
            }
            println!("{}", held.len());
            pending().await
        }
        Some(("lead", name)) => locker.lead(name, serve).await,
        _ => panic!("cannot {command}"),
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let args: Vec<_> = std::env::args().collect();
    let locker: Arc<dyn Locker> = match &args[1..] {
        [url, namespace] => lock_tests::sql::any_locker(url, namespace, SESSION_TIMEOUT).await?,
        _ => Arc::new(FileLocker::open(&args[1]).await?),
    };
    println!("ready");
    let mut lines = BufReader::new(stdin()).lines();
    while let Some(command) = lines.next_line().await.unwrap() {
        let obeyed = obey(Arc::clone(&locker), command);
        tokio::spawn(async { println!("{:?}", obeyed.await) });
    }
    Ok(())
}
