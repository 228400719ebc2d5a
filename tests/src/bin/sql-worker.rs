//! Holds one SQL lease as told: `sql-worker URL NAMESPACE TIMEOUT_MS`, then a command a line.

use std::time::Duration;

use lock_core::{Lease, Result};
use tokio::io::{AsyncBufReadExt, BufReader, stdin};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let args: Vec<_> = std::env::args().collect();
    let timeout = Duration::from_millis(args[3].parse().unwrap());
    let locker = lock_tests::sql::any_locker(&args[1], &args[2], timeout).await?;
    let mut lease: Option<Box<dyn Lease>> = None;
    let mut lines = BufReader::new(stdin()).lines();
    while let Some(line) = lines.next_line().await.unwrap() {
        let outcome = match (line.split_once(' '), &lease) {
            (Some(("acquire", name)), _) => {
                let fence = lease.insert(locker.acquire(name).await?).fence();
                println!("{fence}");
                continue;
            }
            (None, Some(lease)) if line == "extend" => lease.extend().await,
            (None, Some(lease)) if line == "release" => lease.release().await,
            _ => panic!("cannot {line}"),
        };
        println!("{}", outcome.map_or_else(|error| error.code(), |()| "ok"));
    }
    Ok(())
}
