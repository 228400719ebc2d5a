//! The in-process locker against keyed-lock crates.

use std::{
    hint::black_box,
    sync::Arc,
    task::{Context, Waker},
    time::{Duration, Instant},
};

use lock_core::{Lease, Locker};
use lock_local::LocalLocker;
use tokio::{runtime::Runtime, sync::Mutex, task::yield_now};

use crate::harness::{Cell, Load, Role, job, median, ratio_table, row, runtime, table, time};

const TTL: Duration = Duration::from_secs(30);
const SPAN: Duration = Duration::from_millis(40);
const ROUNDS: usize = 11;

pub(crate) fn run() {
    let runtime = runtime();
    let loads = [
        ("1 task, 1 name", Load::shared(1, 1, SPAN)),
        ("1 task, 100,000 names", Load::shared(1, 100_000, SPAN)),
        ("64 tasks, 10,000 names", Load::shared(64, 10_000, SPAN)),
    ];

    ratio_table("In one process: acquire and drop, with a TTL set");
    with_mean(&loads, |label, load| {
        concrete::<false>(&runtime, label, load)
    });
    let label = "64 tasks, 1 name, yielding while held";
    concrete::<true>(&runtime, label, &Load::shared(64, 1, SPAN));
    for (label, load) in &loads {
        let locks: Arc<dyn Locker> = Arc::new(LocalLocker::new(TTL).unwrap());
        let ours =
            job!(locks: Arc<dyn Locker>, |name| black_box(&locks.acquire(name).await.unwrap()));
        peers::<false>(&runtime, &format!("`dyn Locker`: {label}"), load)
            .with(Role::Ours, "", load.sampler(&runtime, ours))
            .report();
    }

    ratio_table("In one process: a shared acquire and drop, with a TTL set");
    with_mean(&loads, |label, load| shared::<false>(&runtime, label, load));
    shared::<true>(&runtime, label, &Load::shared(64, 1, SPAN));

    table(
        "In one process: queues and deadlines",
        &["Measure", "Median"],
    );
    for (label, length) in [("100", 100), ("100,000", 100_000), ("1,000,000", 1_000_000)] {
        let nanos = runtime.block_on(join_and_leave(length));
        row(&[&format!("Join and leave a queue of {label}"), &time(nanos)]);
    }
    row(&[
        "Take-over after the deadline",
        &time(runtime.block_on(take_over())),
    ]);
}

/// Reports a cell for each load, and then the mean of their ratios.
fn with_mean(loads: &[(&str, Load); 3], cell: impl Fn(&str, &Load) -> f64) {
    let ratios = loads.iter().map(|(label, load)| cell(label, load));
    let mean = format!("{:.2}x", ratios.product::<f64>().cbrt());
    row(&["Geometric mean of those three", "", "", &mean, ""]);
}

/// Makes a job that takes a guard and holds it as `YIELD` says.
macro_rules! holding {
    ($state:ident: $type:ty, |$name:ident| $guard:expr) => {{
        struct This<const YIELD: bool>($type);
        impl<const YIELD: bool> crate::harness::Job for This<YIELD> {
            async fn run(&self, $name: &str) {
                let $state = &self.0;
                let guard = $guard;
                black_box(&guard);
                if YIELD {
                    yield_now().await;
                }
            }
        }
        This::<YIELD>($state)
    }};
}

fn concrete<const YIELD: bool>(runtime: &Runtime, label: &str, load: &Load) -> f64 {
    let locks = LocalLocker::new(TTL).unwrap();
    let ours = holding!(locks: LocalLocker, |name| locks.acquire(name).await.unwrap());
    peers::<YIELD>(runtime, label, load)
        .with(Role::Ours, "", load.sampler(runtime, ours))
        .report()
}

fn shared<const YIELD: bool>(runtime: &Runtime, label: &str, load: &Load) -> f64 {
    type KeyRwLock = key_rwlock::KeyRwLock<String>;
    type KeyMutex = key_mutex::tokio::KeyRwLock<String, ()>;

    let locks = LocalLocker::new(TTL).unwrap();
    let ours = holding!(locks: LocalLocker, |name| locks.acquire_shared(name).await.unwrap());
    let locks = KeyRwLock::new();
    let key_rwlock = holding!(locks: KeyRwLock, |name| locks.read(name.to_owned()).await);
    let locks = KeyMutex::new();
    let key_mutex = holding!(locks: KeyMutex, |name| locks.read(name.to_owned()).await);

    Cell::new(label, ROUNDS)
        .with(Role::Ours, "", load.sampler(runtime, ours))
        .with(Role::Peer, "key-rwlock", load.sampler(runtime, key_rwlock))
        .with(Role::Peer, "key-mutex", load.sampler(runtime, key_mutex))
        .report()
}

fn peers<'a, const YIELD: bool>(runtime: &'a Runtime, label: &str, load: &Load) -> Cell<'a> {
    type Lockable = lockable::LockPool<String>;
    type KeyLock = key_lock::KeyLock<String>;
    type KeyedLock = keyed_lock::r#async::KeyedLock<String>;
    type KeyMutex = key_mutex::tokio::KeyMutex<String, ()>;

    let locks = Lockable::new();
    let lockable = holding!(locks: Lockable, |name| locks.async_lock(name.to_owned()).await);
    let locks = KeyLock::new();
    let key_lock = holding!(locks: KeyLock, |name| locks.lock(name.to_owned()).await);
    let locks = KeyedLock::new();
    let keyed_lock = holding!(locks: KeyedLock, |name| locks.lock(name.to_owned()).await);
    let locks = KeyMutex::new();
    let key_mutex = holding!(locks: KeyMutex, |name| locks.lock(name.to_owned()).await);
    let mutex = Mutex::new(());
    let mutex = holding!(mutex: Mutex<()>, |_name| mutex.lock().await);

    // Its drop only spawns the release, and the next acquire would then back off for 50 ms.
    let client = runtime
        .block_on(ash_lock::LockClient::connect(Default::default()))
        .unwrap();
    struct AshLock<const YIELD: bool>(ash_lock::LockClient);
    impl<const YIELD: bool> crate::harness::Job for AshLock<YIELD> {
        async fn run(&self, name: &str) {
            let guard = self
                .0
                .lock(name)
                .await
                .with_fairness(true)
                .acquire()
                .await
                .unwrap();
            if YIELD {
                yield_now().await;
            }
            guard.unlock().await.unwrap();
        }
    }

    Cell::new(label, ROUNDS)
        .with(Role::Peer, "lockable", load.sampler(runtime, lockable))
        .with(Role::Peer, "key-lock", load.sampler(runtime, key_lock))
        .with(Role::Peer, "keyed-lock", load.sampler(runtime, keyed_lock))
        .with(Role::Peer, "key-mutex", load.sampler(runtime, key_mutex))
        .with(
            Role::Peer,
            "ash-lock",
            load.sampler(runtime, AshLock::<YIELD>(client)),
        )
        .with(Role::Limit, "one bare mutex", load.sampler(runtime, mutex))
}

/// The time for the oldest waiter of a queue of `length` to leave and a new one to join.
async fn join_and_leave(length: usize) -> f64 {
    let locks = LocalLocker::new(TTL).unwrap();
    let _held = locks.acquire("name").await.unwrap();
    let join = || {
        let mut waiter = Box::pin(locks.acquire("name"));
        assert!(
            waiter
                .as_mut()
                .poll(&mut Context::from_waker(Waker::noop()))
                .is_pending()
        );
        waiter
    };
    let mut queue: Vec<_> = (0..length).map(|_| join()).collect();
    let mut places = (0..length).cycle();
    let samples = (0..ROUNDS).map(|_| {
        let start = Instant::now();
        places
            .by_ref()
            .take(100_000)
            .for_each(|place| queue[place] = join());
        start.elapsed().as_nanos() as f64 / 100_000.0
    });
    median(samples.collect())
}

/// How long after a stalled holder's deadline the next waiter has its lease.
async fn take_over() -> f64 {
    let locks = LocalLocker::new(Duration::from_millis(10)).unwrap();
    let mut stalled = locks.acquire("name").await.unwrap();
    let mut samples = Vec::new();
    for _ in 0..51 {
        let deadline = stalled.deadliner().unwrap().deadline();
        stalled = locks.acquire("name").await.unwrap();
        samples.push(deadline.elapsed().as_nanos() as f64);
    }
    median(samples)
}
