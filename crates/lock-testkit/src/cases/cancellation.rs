//! Futures that are dropped part of the way through.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use async_trait::async_trait;
use lock_core::{Deadliner, Fence, KeepAlive, Lease, LockError, Result};
use tokio::{
    runtime::Handle,
    task::{JoinSet, yield_now},
    time::{Instant, sleep},
};

use crate::{
    Fixture,
    kit::{Kit, assert_pending, cancel_at, eventually, queue, soon, take},
};

/// A future is dropped both before and after the backend has had time to answer it.
const LINGERS: [Duration; 2] = [Duration::ZERO, Duration::from_millis(10)];

/// Calls `attempt` with each number of polls and each linger, until it says that it finished.
async fn at_every_poll(mut attempt: impl AsyncFnMut(usize, Duration) -> bool) {
    for linger in LINGERS {
        let mut polls = 1;
        while !attempt(polls, linger).await {
            polls += 1;
        }
    }
}

pub async fn acquire_can_be_dropped_at_every_poll(kit: &Kit<impl Fixture>) {
    at_every_poll(async |polls, linger| {
        let name = kit.named(format!("{polls}-{linger:?}"));
        let finished = cancel_at(polls, linger, kit.locker.acquire(&name)).await;
        kit.assert_freed(&name).await;
        finished
    })
    .await;
}

pub async fn try_acquire_can_be_dropped_at_every_poll(kit: &Kit<impl Fixture>) {
    at_every_poll(async |polls, linger| {
        let name = kit.named(format!("{polls}-{linger:?}"));
        let finished = cancel_at(polls, linger, kit.locker.try_acquire(&name)).await;
        kit.assert_freed(&name).await;
        finished
    })
    .await;
}

pub async fn a_waiter_can_be_dropped_at_every_poll(kit: &Kit<impl Fixture>) {
    for holder in kit.both() {
        at_every_poll(async |polls, linger| {
            let holder = take(holder, &kit.name).await;
            let waiter = queue(&kit.locker, &kit.name).await;
            holder.release().await.unwrap();
            let finished = cancel_at(polls, linger, waiter).await;
            kit.assert_freed(&kit.name).await;
            finished
        })
        .await;
    }
}

pub async fn extend_and_release_can_be_dropped_at_every_poll(kit: &Kit<impl Fixture>) {
    at_every_poll(async |polls, linger| {
        let lease = kit.hold().await;
        let extended = cancel_at(polls, linger, lease.extend()).await;
        kit.assert_held(&kit.name).await;
        let released = cancel_at(polls, linger, lease.release()).await;
        lease.release().await.expect("a second call finds out");
        kit.assert_freed(&kit.name).await;

        let lease = kit.hold().await;
        cancel_at(polls, linger, lease.release()).await;
        drop(lease);
        kit.assert_freed(&kit.name).await;
        extended && released
    })
    .await;
}

pub async fn a_waiter_dropped_before_the_release_is_skipped(kit: &Kit<impl Fixture>) {
    for holder in kit.both() {
        let holder = take(holder, &kit.name).await;
        let mut first = queue(&kit.locker, &kit.name).await;
        let second = tokio::spawn(queue(&kit.locker, &kit.name).await);
        assert_pending("acquire", &mut first).await;
        drop(first);
        holder.release().await.unwrap();
        drop(soon("the second waiter", second).await.unwrap());
    }
}

pub async fn a_waiter_dropped_after_the_release_passes_it_on(kit: &Kit<impl Fixture>) {
    for (holder, linger) in kit.both().into_iter().flat_map(|l| LINGERS.map(|d| (l, d))) {
        let holder = take(holder, &kit.name).await;
        let first = queue(&kit.locker, &kit.name).await;
        let second = tokio::spawn(queue(&kit.locker, &kit.name).await);
        holder.release().await.unwrap();
        sleep(linger).await;
        drop(first);
        drop(soon("the second waiter", second).await.unwrap());
    }
}

pub async fn aborted_waiters_leave_no_task(kit: &Kit<impl Fixture>) {
    let holder = take(&kit.rival, &kit.name).await;
    let tasks = TaskCount::now();
    let mut waiters = JoinSet::new();
    for _ in 0..200 {
        waiters.spawn(queue(&kit.locker, &kit.name).await);
    }
    assert_pending("acquire", waiters.join_next()).await;
    waiters.shutdown().await;
    tasks.assert_restored().await;
    holder.release().await.unwrap();
    kit.assert_freed(&kit.name).await;
}

pub async fn ending_a_lease_races_its_renewal(kit: &Kit<impl Fixture>) {
    const NAMES: usize = 50;
    const RACES: usize = 10_000;

    let (renewals, tasks) = (Arc::new(AtomicUsize::new(0)), TaskCount::now());
    let mut racers = JoinSet::new();
    for name in (0..NAMES).map(|index| kit.named(index)) {
        let (locker, renewals) = (Arc::clone(&kit.locker), Arc::clone(&renewals));
        racers.spawn(async move {
            for race in 0..RACES / NAMES {
                let lease = Hurried(take(&locker, &name).await, Arc::clone(&renewals));
                let lease = KeepAlive::start(lease);
                // The renewer sets its timer, and then we set ours for about the same time.
                yield_now().await;
                sleep(Duration::from_millis(race as u64 % 3)).await;
                match race % 4 {
                    0 => lease.release().await.unwrap(),
                    1 => lease.stop().await.unwrap().release().await.unwrap(),
                    2 => _ = cancel_at(1, Duration::ZERO, lease.release()).await,
                    _ => drop(lease),
                }
            }
        });
    }
    racers.join_all().await;
    assert!(renewals.load(Relaxed) > RACES / 4, "no renewer ever ran");
    assert_eq!(Arc::strong_count(&renewals), 1, "a renewer remains");
    for index in 0..NAMES {
        kit.assert_freed(&kit.named(index)).await;
    }
    tasks.assert_restored().await;
}

/// The number of tasks on the runtime before a case started its own.
struct TaskCount(usize);

impl TaskCount {
    /// A backend may start a few tasks lazily, but not one for each call.
    const SLACK: usize = 16;

    fn now() -> Self {
        Self(Handle::current().metrics().num_alive_tasks())
    }

    async fn assert_restored(self) {
        let restored = async || Self::now().0 <= self.0 + Self::SLACK;
        eventually("ending the backend's tasks", restored).await;
    }
}

/// A lease that always looks about to expire, so that any backend's is renewed without pause.
struct Hurried(Box<dyn Lease>, Arc<AtomicUsize>);

impl Deadliner for Hurried {
    fn deadline(&self) -> Instant {
        Instant::now() + Duration::from_millis(3)
    }
}

#[async_trait]
impl Lease for Hurried {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn fence(&self) -> Fence {
        self.0.fence()
    }

    fn deadliner(&self) -> Option<&dyn Deadliner> {
        Some(self)
    }

    async fn extend(&self) -> Result<()> {
        self.1.fetch_add(1, Relaxed);
        self.0.extend().await
    }

    async fn release(&self) -> Result<()> {
        self.0.release().await
    }

    async fn lost(&self) -> LockError {
        self.0.lost().await
    }
}
