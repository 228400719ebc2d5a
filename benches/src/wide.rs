//! Every public way to take a lock, on every backend, through `dyn Locker`.

use std::{hint::black_box, io::sink, sync::Arc, time::Duration};

use lock_core::{
    Fenced, KeepAlive, Lease, LockError, Locker, LockerExt, MarkStore, OncePer, Permits,
};
use lock_file::FileLocker;
use lock_local::LocalLocker;
use lock_tests::{Kind, sql::any_locker};
use tokio::runtime::{Builder, Runtime};
use tracing::{Dispatch, Level};

use crate::harness::{Cell, Job, Load, Role, job, median, ratio_table, row, runtime, table, time};

const TTL: Duration = Duration::from_secs(30);
const SPAN: Duration = Duration::from_millis(60);

#[derive(Clone, Copy, PartialEq)]
enum Way {
    Acquire,
    TryWon,
    TryLost,
    Timeout,
    All(usize),
    WithLock,
    WithLockYielding,
    KeepAlive,
    Extend,
    Fenced,
    Permit(usize),
    Lead,
    OncePer(Duration),
}

const WAYS: [(&str, Way); 16] = [
    ("`acquire`", Way::Acquire),
    ("`try_acquire`, won", Way::TryWon),
    ("`try_acquire`, lost to another locker", Way::TryLost),
    ("`acquire_timeout`", Way::Timeout),
    ("`acquire_all` of 2", Way::All(2)),
    ("`acquire_all` of 500", Way::All(500)),
    ("`with_lock`", Way::WithLock),
    ("`with_lock`, work yields", Way::WithLockYielding),
    ("`KeepAlive`", Way::KeepAlive),
    ("`extend` alone", Way::Extend),
    ("`acquire` and a `Fenced` write", Way::Fenced),
    ("One of 3 permits", Way::Permit(3)),
    ("One of 1,024 permits", Way::Permit(1024)),
    ("`lead`, for a term that ends at once", Way::Lead),
    ("`once_per`, due", Way::OncePer(Duration::from_micros(1))),
    ("`once_per`, done", Way::OncePer(Duration::from_secs(3600))),
];

/// Two lockers over one store.
struct Backend {
    name: &'static str,
    locker: Arc<dyn MarkStore>,
    rival: Arc<dyn Locker>,
}

struct Use {
    locker: Arc<dyn MarkStore>,
    way: Way,
    /// The names of `All`.
    names: Vec<Arc<str>>,
    /// The lease that `Extend` extends, or that `TryLost` loses to.
    held: Option<Box<dyn Lease>>,
    resource: Fenced<u64>,
    permits: Option<Permits>,
}

impl Job for Use {
    async fn run(&self, name: &str) {
        let locker = &self.locker;
        let lease = match self.way {
            Way::Acquire | Way::Fenced => locker.acquire(name).await.unwrap(),
            Way::TryWon => locker.try_acquire(name).await.unwrap().unwrap(),
            Way::Timeout => locker.acquire_timeout(name, TTL).await.unwrap(),
            Way::KeepAlive => Box::new(KeepAlive::start(locker.acquire(name).await.unwrap())),
            Way::TryLost => return assert!(locker.try_acquire(name).await.unwrap().is_none()),
            Way::Extend => return self.held.as_ref().unwrap().extend().await.unwrap(),
            Way::Permit(_) => Box::new(self.permits.as_ref().unwrap().acquire().await.unwrap()),
            Way::Lead => {
                return locker
                    .lead(name, async |_| Ok::<_, LockError>(()))
                    .await
                    .unwrap();
            }
            Way::OncePer(period) => {
                let job = locker.once_per(name, period, async |_| Ok::<_, LockError>(()));
                return job.await.unwrap().unwrap_or_default();
            }
            Way::All(_) => {
                return locker
                    .acquire_all(&self.names)
                    .await
                    .unwrap()
                    .release()
                    .await
                    .unwrap();
            }
            Way::WithLock | Way::WithLockYielding => {
                let work = locker.with_lock(name, async |_| {
                    if self.way == Way::WithLockYielding {
                        tokio::task::yield_now().await;
                    }
                    Ok::<_, LockError>(())
                });
                return work.await.unwrap();
            }
        };
        if self.way == Way::Fenced {
            self.resource
                .write(lease.fence(), |writes| *writes += 1)
                .unwrap();
        }
        lease.release().await.unwrap();
    }
}

pub(crate) fn run() {
    let (runtime, scratch) = (runtime(), tempfile::tempdir().unwrap());
    let plain = runtime.block_on(backends(scratch.path()));
    let columns: Vec<_> = ["Way"]
        .into_iter()
        .chain(plain.iter().map(|backend| backend.name))
        .collect();
    let measure =
        |runtime: &Runtime, backends: &[Backend], label: &str, way, load: &Load, bytes| {
            let times = backends
                .iter()
                .map(|backend| time(sample(runtime, backend, way, load, bytes)));
            let times: Vec<_> = times.collect();
            row(&[label]
                .into_iter()
                .chain(times.iter().map(String::as_str))
                .collect::<Vec<_>>());
        };
    let one_name = |bytes| Load::of([vec![name(0, bytes)]], SPAN);

    ratio_table("`with_lock` around short work, on the local locker");
    let (locks, bare) = (
        LocalLocker::new(TTL).unwrap(),
        LocalLocker::new(TTL).unwrap(),
    );
    let ours = job!(locks: LocalLocker, |name| {
        let work = async |fence| Ok::<_, LockError>(black_box(fence));
        locks.with_lock(name, work).await.unwrap()
    });
    let bare = job!(bare: LocalLocker, |name| black_box(&bare.acquire(name).await.unwrap()));
    Cell::new("1 task, 1 name", 11)
        .with(Role::Ours, "", one_name(8).sampler(&runtime, ours))
        .with(
            Role::Peer,
            "bare acquire and drop",
            one_name(8).sampler(&runtime, bare),
        )
        .report();

    for (title, bytes) in [("8", 8), ("4,096", 4096)] {
        table(
            &format!("Take and release, 1 task, names of {title} bytes"),
            &columns,
        );
        for (label, way) in WAYS {
            measure(&runtime, &plain, label, way, &one_name(bytes), bytes);
        }
    }

    table("`acquire` and release under load", &columns);
    let loads = [
        ("1 task, 100,000 names", Load::shared(1, 100_000, SPAN)),
        ("1 task, 1,000,000 names", Load::shared(1, 1_000_000, SPAN)),
        ("64 tasks, 10,000 names", Load::shared(64, 10_000, SPAN)),
        ("64 tasks, 10,000 names, skewed", skewed()),
        ("400 tasks, 100,000 names", spread()),
        ("64 tasks, 1 name", Load::shared(64, 1, SPAN)),
        ("640 tasks, 1 name", Load::shared(640, 1, SPAN)),
    ];
    for (label, load) in &loads {
        measure(&runtime, &plain, label, Way::Acquire, load, 8);
    }
    // A subscriber is never quite gone again, so this comes last.
    let runtime = traced(Level::DEBUG);
    let backends = runtime.block_on(backends(scratch.path()));
    table("Names of 8 bytes, with a subscriber at DEBUG", &columns);
    for (label, way) in &WAYS {
        measure(&runtime, &backends, label, *way, &one_name(8), 8);
    }
}

async fn backends(dir: &std::path::Path) -> Vec<Backend> {
    let local: Arc<dyn MarkStore> = Arc::new(LocalLocker::new(TTL).unwrap());
    let file = async || Arc::new(FileLocker::open(dir.join("locks")).await.unwrap());
    let mut backends = vec![
        Backend {
            name: "local",
            locker: Arc::clone(&local),
            rival: local,
        },
        Backend {
            name: "file",
            locker: file().await,
            rival: file().await,
        },
    ];
    let mut urls = vec![(
        "sqlite",
        format!("sqlite://{}/app.db?mode=rwc", dir.display()),
    )];
    for kind in [Kind::Postgres, Kind::MariaDb, Kind::MySql] {
        if kind.is_shared() {
            urls.push((kind.name(), kind.database().await.url()));
        }
    }
    for (name, url) in urls {
        let connect = async || any_locker(&url, "wide", TTL).await.unwrap() as _;
        backends.push(Backend {
            name,
            locker: connect().await,
            rival: connect().await,
        });
    }
    backends
}

fn sample(runtime: &Runtime, backend: &Backend, way: Way, load: &Load, bytes: usize) -> f64 {
    let (first, locker) = (name(0, bytes), Arc::clone(&backend.locker));
    let held = match way {
        Way::TryLost => Some(runtime.block_on(backend.rival.acquire(&first)).unwrap()),
        Way::Extend => Some(runtime.block_on(locker.acquire(&first)).unwrap()),
        _ => None,
    };
    let count = if let Way::All(count) = way { count } else { 0 };
    let names = (0..count).map(|n| name(n, bytes)).collect();
    let permits = match way {
        Way::Permit(count) => Some(Permits::new(locker.clone(), "permits", count).unwrap()),
        _ => None,
    };
    let job = Use {
        permits,
        locker,
        way,
        names,
        held,
        resource: Fenced::default(),
    };
    let mut sampler = load.sampler(runtime, job);
    let nanos = median((0..5).map(|_| sampler()).collect());
    drop(sampler);
    // A dropped SQL lease is freed a moment later, and the next way may only try.
    runtime
        .block_on(async { backend.locker.acquire(&first).await?.release().await })
        .unwrap();
    nanos
}

/// The long ones differ only at their ends.
fn name(n: usize, bytes: usize) -> Arc<str> {
    format!("{n:0bytes$}").into()
}

/// Zipf's law: the kth name is picked in proportion to 1 / k.
fn skewed() -> Load {
    let mut random = fastrand::Rng::with_seed(1);
    let mut pick = || name(10_000_f64.powf(random.f64()) as usize, 8);
    Load::of((0..64).map(|_| (0..2000).map(|_| pick()).collect()), SPAN)
}

/// As many tasks as the default `max_held` has room for.
fn spread() -> Load {
    Load::of(
        (0..400).map(|task| (0..250).map(|n| name(250 * task + n, 8)).collect()),
        SPAN,
    )
}

/// A runtime whose threads format events of `level` and throw the text away.
fn traced(level: Level) -> Runtime {
    let subscriber = tracing_subscriber::fmt()
        .with_max_level(level)
        .with_writer(sink);
    let dispatch = Dispatch::new(subscriber.finish());
    let mut builder = Builder::new_multi_thread();
    builder.on_thread_start(move || std::mem::forget(tracing::dispatcher::set_default(&dispatch)));
    builder.worker_threads(2).enable_all().build().unwrap()
}
