//! A process whose tasks take locks, and which [`crate::watcher`] commands.

use std::{fs, io::stdin, os::fd::AsFd, sync::Arc, time::Duration};

use futures_util::future::join_all;
use lock_core::{LockError, LockerExt, MarkStore, Permits, Result, SharedLocker};
use lock_file::FileLocker;
use lock_local::LocalLocker;
use lock_sql::SqlLocker;
use lock_tests::sql::{Db, pool};
use sqlx::{MySql, Postgres, Sqlite};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    net::unix::pipe::Receiver,
    runtime::Handle,
    sync::mpsc,
    task::JoinSet,
    time::{Instant, sleep},
};
use tokio_util::sync::CancellationToken;

use crate::{
    NAMES, PERMITS, SESSION_TIMEOUT, TTL,
    bank::lock_name,
    items,
    patterns::{self, EXPORTS},
    plan::Plan,
    task::Task,
    teller::{Remote, Teller},
};

/// How long what is left over gets to go away.
const GRACE: Duration = Duration::from_secs(5);

/// A locker, the same if it has shared leases, and the way to its database if it has one.
type Backend = (
    Arc<dyn MarkStore>,
    Option<Arc<dyn SharedLocker>>,
    Option<Arc<dyn Teller>>,
);

pub(crate) async fn run(plan: Plan, worker: usize, target: &str, seed: u64) {
    let plan = Arc::new(plan);
    let (backend, flaw) = (&*plan.backend, &*plan.flaw);
    // Tokio's `stdin` would take each of the bank's answers through another thread.
    let input = Receiver::from_owned_fd(stdin().as_fd().try_clone_to_owned().unwrap());
    let mut lines = BufReader::new(input.unwrap()).lines();
    let before = usage();
    let (locker, shared, database) = loop {
        match open(&plan, target).await {
            Ok(opened) => break opened,
            Err(LockError::BackendFailed { .. }) => sleep(Duration::from_millis(10)).await,
            Err(error) => panic!("{error}"),
        }
    };
    let (stop, mut tasks, mut answers) = (CancellationToken::new(), JoinSet::new(), Vec::new());
    let mut seeds = fastrand::Rng::with_seed(seed);
    let count = PERMITS + usize::from(flaw == "oversell");
    let permits = Permits::new(locker.clone(), EXPORTS, count).unwrap();
    // Of each seven tasks, four are at the bank.
    for id in 0..if backend == "local" { 28 } else { 7 } {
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
            shared: shared.clone(),
            permits: permits.clone(),
            teller: database.clone().unwrap_or(Arc::new(remote)),
            random: seeds.fork(),
            plan: Arc::clone(&plan),
        };
        tasks.spawn(async move {
            while !stop.is_cancelled() {
                match id % 7 {
                    0 => task.hold_permit().await,
                    1 => task.run_job().await,
                    2 => task.lead().await,
                    seat => {
                        match task.shared.is_some() && task.random.u8(..4) == 0 {
                            true => task.audit().await,
                            false => task.transfer().await,
                        }
                        task.lock_items(4 * (worker + id / 7) + seat - 3).await;
                    }
                }
            }
        });
    }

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
        std::mem::forget(permits.try_acquire().await);
    }
    let acquire = async |name: String| {
        let error = locker.acquire_timeout(&name, GRACE).await.err()?;
        Some(format!("{name} cannot be acquired: {error}"))
    };
    let names = (0..NAMES).map(lock_name).chain(patterns::lock_names());
    let mut leftovers = Vec::from_iter(join_all(names.map(acquire)).await.into_iter().flatten());
    // A few at a time, which is all that a pooler has room for.
    for some in Vec::from_iter(0..plan.stock).chunks(16) {
        if leftovers.is_empty() {
            let failures = join_all(some.iter().map(|item| acquire(items::lock_name(*item))));
            leftovers.extend(failures.await.into_iter().flatten());
        }
    }
    drop((locker, shared, database, permits));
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

async fn open(plan: &Plan, target: &str) -> Result<Backend> {
    async fn connect<DB: Db>(url: &str, room: usize) -> Result<Arc<SqlLocker<DB>>> {
        let builder = DB::builder(pool(url, 6), "").session_timeout(SESSION_TIMEOUT);
        Ok(Arc::new(builder.max_held(room).connect().await?))
    }

    fn plain(locker: impl MarkStore + SharedLocker + 'static) -> Backend {
        let locker = Arc::new(locker);
        (locker.clone(), Some(locker), None)
    }

    fn sql(locker: Arc<impl MarkStore + SharedLocker + Teller + 'static>) -> Backend {
        (locker.clone(), Some(locker.clone()), Some(locker))
    }

    // Behind a pooler, the default has no room for all that the tasks can hold at once.
    let room = if plan.is_pooled() {
        32
    } else {
        32 + plan.stock
    };
    Ok(match &*plan.backend {
        "local" => plain(LocalLocker::new(TTL)?),
        "file" => plain(FileLocker::open(target).await?),
        "sqlite" => sql(connect::<Sqlite>(target, room).await?),
        "postgres" | "pgbouncer" => sql(connect::<Postgres>(target, room).await?),
        _ => {
            let locker = connect::<MySql>(target, room).await?;
            (locker.clone(), None, Some(locker))
        }
    })
}
