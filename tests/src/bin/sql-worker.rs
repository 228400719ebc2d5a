//! Uses one SQL locker as told: `sql-worker URL NAMESPACE TIMEOUT_MS`, then a command a line.

use std::{ops::Range, sync::Arc, time::Duration};

use futures_util::{FutureExt, future::try_join_all};
use lock_core::{Fence, Lease, LockError, Locker, OncePer, Result};
use tokio::{
    io::{AsyncBufReadExt, BufReader, stdin},
    task::{JoinSet, yield_now},
    time::sleep,
};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let args: Vec<_> = std::env::args().collect();
    let timeout = Duration::from_millis(args[3].parse().unwrap());
    let locker = lock_tests::sql::any_locker(&args[1], &args[2], timeout).await?;
    let mut lease: Option<Box<dyn Lease>> = None;
    let (mut standbys, mut hot) = (JoinSet::new(), JoinSet::new());
    let mut lines = BufReader::new(stdin()).lines();
    while let Some(line) = lines.next_line().await.unwrap() {
        let number = |word: &str| word.parse::<usize>().unwrap();
        let outcome = match (&line.split(' ').collect::<Vec<_>>()[..], &lease) {
            (["acquire", name], _) => {
                println!("{}", lease.insert(locker.acquire(name).await?).fence());
                continue;
            }
            (["once-per", seconds, name], _) => {
                let period = Duration::from_secs(number(seconds) as u64);
                let ran = locker.once_per(name, period, async |_| Ok::<_, LockError>(()));
                println!("{}", ran.await?.map_or("skipped", |()| "ran"));
                continue;
            }
            (["clock"], _) => {
                println!("{}", Fence::from_clock());
                continue;
            }
            (["extend"], Some(lease)) => lease.extend().await,
            (["release"], Some(lease)) => lease.release().await,
            (["cancel", count], _) => cancel(&*locker, number(count)).await,
            (["stand-by", from, to], _) => {
                standbys.spawn(take_each(
                    locker.clone(),
                    "standby",
                    number(from)..number(to),
                    1,
                ));
                Ok(())
            }
            // Answers once every name was served, and goes on competing for them.
            (["compete", names], _) => {
                let names = 0..number(names);
                let served = take_each(locker.clone(), "hot", names.clone(), 3).await;
                hot.spawn(take_each(locker.clone(), "hot", names, usize::MAX));
                served
            }
            (["take-over"], _) => standbys.join_next().await.unwrap().unwrap(),
            (["rest"], _) => {
                let failure = hot.try_join_next().map(Result::unwrap);
                hot.shutdown().await;
                failure.unwrap_or(Ok(()))
            }
            (["drop"], _) => break,
            _ => panic!("cannot {line}"),
        };
        println!("{}", outcome.map_or_else(|error| error.code(), |()| "ok"));
    }
    drop((lease, locker));
    while lines.next_line().await.unwrap().is_some() {}
    Ok(())
}

/// Starts and drops `count` acquires, each of a name of its own.
async fn cancel(locker: &dyn Locker, count: usize) -> Result<()> {
    for n in 0..count {
        locker
            .acquire(&format!("cancelled {n}"))
            .now_or_never()
            .transpose()?;
        if n % 100 == 0 {
            yield_now().await;
        }
    }
    Ok(())
}

/// Competes for all of the numbered names at once, until it has held each so many `times`.
async fn take_each(
    locker: Arc<dyn Locker>,
    prefix: &str,
    names: Range<usize>,
    times: usize,
) -> Result<()> {
    let locker = &locker;
    let take = |n| async move {
        for _ in 0..times {
            let lease = locker.acquire(&format!("{prefix} {n}")).await?;
            sleep(Duration::from_millis(20)).await;
            lease.release().await?;
        }
        Ok(())
    };
    try_join_all(names.map(take)).await.map(drop)
}
