//! The arithmetic of periods. The suite's group `marks` has the rest.

use std::{future::ready, time::Duration};

use async_trait::async_trait;
use futures_util::future::poll_immediate;
use lock_core::{Fence, Lease, LockError, Locker, Mark, MarkStore, OncePer, Result};
use lock_local::LocalLocker;
use tokio::{sync::SetOnce, time::sleep};

use crate::{code, locker};

/// Whether a job runs whose last run is dated `ahead` from now.
async fn runs_after(ahead: Duration, period: Duration) -> Result<bool> {
    let locker = locker();
    let micros = i64::try_from(ahead.as_micros()).unwrap_or(i64::MAX);
    let mark = Mark::new(i64::from(Fence::from_clock()).saturating_add(micros));
    let lease = locker.acquire("a").await?;
    locker.raise_mark(&lease, mark.unwrap()).await?;
    drop(lease);
    let ran = locker.once_per("a", period, |_| ready(Ok(()))).await;
    ran.map(|ran| ran.is_some())
}

#[tokio::test]
async fn a_zero_period_is_refused_even_while_the_name_is_held() {
    let locker = locker();
    let _held = locker.acquire("a").await.unwrap();
    let outcome = locker.once_per("a", Duration::ZERO, |_| ready(Ok(())));
    assert_eq!(code(outcome.await), "LOCK_MISCONFIGURED");
}

#[tokio::test]
async fn a_later_time_in_this_period_is_no_error() {
    let year = Duration::from_secs(365 * 24 * 60 * 60);
    assert!(!runs_after(year, year * 1000).await.unwrap());
    assert!(!runs_after(Duration::MAX, Duration::MAX).await.unwrap());
    for ahead in [year, Duration::MAX] {
        let refused = runs_after(ahead, Duration::from_nanos(1)).await;
        assert!(refused.unwrap_err().to_string().contains("in the future"));
    }
}

#[tokio::test]
async fn a_run_counts_for_the_period_in_which_it_was_called() {
    let (locker, period) = (locker(), Duration::from_millis(2));
    let outlast_the_period = |_| {
        std::thread::sleep(period * 2);
        ready(Ok::<_, LockError>(()))
    };
    for _ in 0..2 {
        let ran = locker.once_per("a", period, outlast_the_period).await;
        assert!(ran.unwrap().is_some());
    }
}

#[tokio::test]
async fn work_that_outlasts_its_lock_leaves_the_period_open() {
    let ttl = Duration::from_millis(2);
    let locker = LocalLocker::new(ttl).unwrap();
    let stall = |_| {
        std::thread::sleep(ttl * 2);
        ready(Ok(()))
    };
    let outcome = locker.once_per("a", Duration::MAX, stall).await;
    assert_eq!(code(outcome), "LOCK_NOT_HELD");
    let lease = locker.acquire("a").await.unwrap();
    assert_eq!(locker.read_mark(&lease).await.unwrap(), None);
}

/// A store whose reads wait until they are allowed.
struct SlowReads(LocalLocker, SetOnce<()>);

#[async_trait]
impl Locker for SlowReads {
    async fn acquire(&self, name: &str) -> Result<Box<dyn Lease>> {
        Locker::acquire(&self.0, name).await
    }

    async fn try_acquire(&self, name: &str) -> Result<Option<Box<dyn Lease>>> {
        Locker::try_acquire(&self.0, name).await
    }
}

#[async_trait]
impl MarkStore for SlowReads {
    async fn read_mark(&self, lease: &dyn Lease) -> Result<Option<Mark>> {
        self.1.wait().await;
        self.0.read_mark(lease).await
    }

    async fn raise_mark(&self, lease: &dyn Lease, mark: Mark) -> Result<()> {
        self.0.raise_mark(lease, mark).await
    }
}

#[tokio::test]
async fn a_call_that_only_looks_as_a_period_begins_does_not_cost_it_its_run() {
    let store = SlowReads(LocalLocker::without_expiry(), SetOnce::new());
    let job = |_| ready(Ok::<_, LockError>(()));
    // The first period since the epoch ends in a moment, and the second lasts for decades.
    let since_epoch = || std::time::UNIX_EPOCH.elapsed().unwrap();
    let period = since_epoch() + Duration::from_millis(50);
    let lease = store.acquire("a").await.unwrap();
    let done = Mark::new(1).unwrap();
    store.raise_mark(&*lease, done).await.unwrap();
    drop(lease);

    let mut early = Box::pin(store.once_per("a", period, job));
    assert!(poll_immediate(&mut early).await.is_none());
    while since_epoch() <= period {
        sleep(Duration::from_millis(5)).await;
    }
    assert_eq!(store.once_per("a", period, job).await.unwrap(), None);
    store.1.set(()).unwrap();
    assert_eq!(early.await.unwrap(), Some(()));
    assert_eq!(store.once_per("a", period, job).await.unwrap(), None);
}
