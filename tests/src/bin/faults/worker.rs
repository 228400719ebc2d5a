//! A process whose tasks make transfers, and which [`crate::watcher`] commands.

use std::{fs, sync::Arc, time::Duration};

use lock_core::{LockError, Locker, LockerExt, Result};
use lock_file::FileLocker;
use lock_local::LocalLocker;
use lock_tests::sql::{Db, pool};
use sqlx::{MySql, Postgres, Sqlite};
use tokio::{
    io::{AsyncBufReadExt, BufReader, stdin},
    runtime::Handle,
    sync::mpsc,
    task::JoinSet,
    time::{Instant, sleep},
};
use tokio_util::sync::CancellationToken;

use crate::{
    NAMES, SESSION_TIMEOUT, TTL,
    bank::lock_name,
    task::Task,
    teller::{Remote, Teller},
};

/// How long what is left over gets to go away.
const GRACE: Duration = Duration::from_secs(5);

/// A locker, and the way to its database if it has one.
type Backend = (Arc<dyn Locker>, Option<Arc<dyn Teller>>);

pub(crate) async fn run(backend: &str, target: &str, seed: u64, flaw: &str) {
    let before = usage();
    let (locker, database) = loop {
        match open(backend, target).await {
            Ok(opened) => break opened,
            Err(LockError::BackendFailed { .. }) => sleep(Duration::from_millis(10)).await,
            Err(error) => panic!("{error}"),
        }
    };
    let (stop, mut tasks, mut answers) = (CancellationToken::new(), JoinSet::new(), Vec::new());
    let mut seeds = fastrand::Rng::with_seed(seed);
    for id in 0..if backend == "local" { 16 } else { 4 } {
        let (sender, receiver) = mpsc::unbounded_channel();
        answers.push(sender);
        let remote = Remote {
            task: id,
            answers: receiver.into(),
        };
        let stop = stop.clone();
        let mut task = Task {
            id,
            locker: Arc::clone(&locker),
            teller: database.clone().unwrap_or(Arc::new(remote)),
            random: seeds.fork(),
            backend: backend.to_owned(),
            flaw: flaw.to_owned(),
        };
        tasks.spawn(async move {
            while !stop.is_cancelled() {
                task.attempt().await;
            }
        });
    }

    let mut lines = BufReader::new(stdin()).lines();
    loop {
        let line = tokio::select! {
            line = lines.next_line() => line.unwrap(),
            Some(ended) = tasks.join_next() => {
                ended.unwrap();
                if tasks.is_empty() {
                    println!("done");
                }
                continue;
            }
        };
        match line.as_deref() {
            None => return,
            Some("stop") => stop.cancel(),
            Some("check") => break,
            Some(answer) => {
                let mut numbers = answer.split(' ').map(|number| number.parse().unwrap());
                let task: i64 = numbers.next().unwrap();
                answers[task as usize].send(numbers.collect()).unwrap();
            }
        }
    }

    if flaw == "leak" {
        std::mem::forget(locker.try_acquire(&lock_name(0)).await);
    }
    let mut leftovers = Vec::new();
    // One at a time, since behind a pooler a locker has room for only a few.
    for name in 0..NAMES {
        let lease = locker.acquire_timeout(&lock_name(name), GRACE).await;
        if let Err(error) = lease {
            leftovers.push(format!("a name cannot be acquired: {error}"));
        }
    }
    drop((locker, database));
    let start = Instant::now();
    while usage() != before && start.elapsed() < GRACE {
        sleep(Duration::from_millis(10)).await;
    }
    if usage() != before {
        leftovers.push(format!(
            "(tasks, descriptors) went from {before:?} to {:?}",
            usage()
        ));
    }
    leftovers
        .iter()
        .for_each(|leftover| println!("leftover {leftover}"));
    println!("done");
    lines.next_line().await.unwrap();
}

fn usage() -> (usize, usize) {
    let tasks = Handle::current().metrics().num_alive_tasks();
    (tasks, fs::read_dir("/proc/self/fd").unwrap().count())
}

async fn open(backend: &str, target: &str) -> Result<Backend> {
    async fn connect<DB: Db>(url: &str) -> Result<Backend> {
        let builder = DB::builder(pool(url, 6), "").session_timeout(SESSION_TIMEOUT);
        let locker = Arc::new(builder.connect().await?);
        Ok((locker.clone(), Some(locker)))
    }

    match backend {
        "local" => Ok((Arc::new(LocalLocker::new(TTL)?), None)),
        "file" => Ok((Arc::new(FileLocker::open(target).await?), None)),
        "sqlite" => connect::<Sqlite>(target).await,
        "postgres" | "pgbouncer" => connect::<Postgres>(target).await,
        _ => connect::<MySql>(target).await,
    }
}
