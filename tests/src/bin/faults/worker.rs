//! A process whose tasks take locks at random, and print what they do for [`crate::watcher`].

use std::{fs, sync::Arc, time::Duration};

use lock_core::{KeepAlive, Lease, LockError, Locker, LockerExt};
use lock_file::FileLocker;
use lock_local::LocalLocker;
use lock_tests::sql::any_locker;
use tokio::{
    io::{AsyncBufReadExt, BufReader, stdin},
    runtime::Handle,
    sync::Notify,
    task::{JoinSet, yield_now},
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use crate::{
    NAMES, SESSION_TIMEOUT, TTL,
    history::{Time, now},
};

/// How long what is left over gets to go away.
const GRACE: Duration = Duration::from_secs(5);

struct Task {
    id: usize,
    locker: Arc<dyn Locker>,
    random: fastrand::Rng,
    written: Arc<Notify>,
    flaw: String,
}

pub(crate) async fn run(target: &str, seed: u64, flaw: &str) {
    let before = usage();
    let locker = open(target).await;
    let (stop, mut tasks) = (CancellationToken::new(), JoinSet::new());
    let count = if target == "local" { 16 } else { 4 };
    let written: Vec<Arc<Notify>> = (0..count).map(|_| Arc::default()).collect();
    for (id, written) in written.iter().cloned().enumerate() {
        let (locker, stop) = (Arc::clone(&locker), stop.clone());
        let random = fastrand::Rng::with_seed(seed.wrapping_add(id as u64));
        let mut task = Task {
            id,
            locker,
            random,
            written,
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
            Some(task) => written[task.parse::<usize>().unwrap()].notify_one(),
        }
    }

    if flaw == "leak" {
        std::mem::forget(locker.try_acquire("0").await);
    }
    let mut leftovers = Vec::new();
    let names = (0..NAMES).map(|name| name.to_string());
    if !timeout(GRACE, locker.acquire_all(names))
        .await
        .is_ok_and(|all| all.is_ok())
    {
        leftovers.push("a name cannot be acquired".to_owned());
    }
    drop(locker);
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

async fn open(target: &str) -> Arc<dyn Locker> {
    loop {
        let opened: Result<Arc<dyn Locker>, _> = match target {
            "local" => LocalLocker::new(TTL).map(|locker| Arc::new(locker) as _),
            dir if dir.starts_with('/') => FileLocker::open(dir)
                .await
                .map(|locker| Arc::new(locker) as _),
            url => any_locker(url, "", SESSION_TIMEOUT).await.map(Arc::from),
        };
        match opened {
            Ok(locker) => return locker,
            Err(LockError::BackendFailed { .. }) => sleep(Duration::from_millis(10)).await,
            Err(error) => panic!("{error}"),
        }
    }
}

impl Task {
    async fn attempt(&mut self) {
        let (name, asked) = (self.random.usize(..NAMES).to_string(), now());
        let (locker, millis) = (&self.locker, Duration::from_millis);
        let outcome = match self.random.u8(..20) {
            0..2 => Some(locker.try_acquire(&name).await),
            2 => drop_after(self.random.usize(..4), locker.try_acquire(&name)).await,
            3..6 => drop_after(self.random.usize(..4), locker.acquire(&name))
                .await
                .map(|lease| lease.map(Some)),
            way => {
                let wait = if way < 8 { millis(1) } else { millis(2000) };
                timeout(wait, locker.acquire(&name))
                    .await
                    .ok()
                    .map(|lease| lease.map(Some))
            }
        };
        match outcome {
            Some(Ok(Some(lease))) if self.random.u8(..10) == 0 => {
                self.hold(KeepAlive::start(lease), asked).await
            }
            Some(Ok(Some(lease))) => self.hold(lease, asked).await,
            Some(Ok(None)) => yield_now().await,
            Some(Err(LockError::BackendFailed { .. })) => sleep(millis(5)).await,
            Some(Err(error)) => panic!("{error}"),
            None => println!("cancelled"),
        }
    }

    async fn hold(&mut self, lease: impl Lease, asked: Time) {
        let (id, granted, mut fence) = (self.id, now(), lease.fence().get());
        if self.flaw == "repeat" {
            fence |= 1;
        }
        println!(
            "hold {id} {} {fence} {asked} {granted} {}",
            lease.name(),
            deadline(&lease)
        );
        match self.random.u16(..1000) {
            0..3 => sleep(2 * TTL).await,
            3..10 => sleep(Duration::from_millis(1)).await,
            10..300 => yield_now().await,
            _ => {}
        }
        // It writes without a look at its lease, as a holder that has stalled would.
        println!("write {id}");
        self.written.notified().await;

        let ended = now();
        let verdict = match self.random.u8(..3) {
            0 => lease.extend().await,
            _ => lease.release().await,
        };
        let held = match &verdict {
            Err(LockError::NotHeld { .. }) => false,
            verdict => verdict.as_ref().map(|()| true).unwrap(),
        };
        println!("end {id} {ended} {} {}", deadline(&lease), u8::from(held));
    }
}

/// Never later than the true deadline.
fn deadline(lease: &impl Lease) -> Time {
    let Some(deadline) = lease.deadliner().map(|lease| lease.deadline()) else {
        return Time::MAX;
    };
    let (time, instant) = (now(), Instant::now());
    time + (deadline - instant).as_nanos() as Time - (instant - deadline).as_nanos() as Time
}

/// Drops `future` after this task has yielded so many times.
async fn drop_after<T>(yields: usize, future: impl Future<Output = T>) -> Option<T> {
    tokio::select! {
        biased;
        output = future => Some(output),
        () = async { for _ in 0..yields { yield_now().await } } => None,
    }
}
