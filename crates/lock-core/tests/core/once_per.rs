//! The arithmetic of periods. The suite's group `marks` has the rest.

use std::{future::ready, time::Duration};

use lock_core::{Fence, LockError, Mark, MarkStore, OncePer, Result};
use lock_local::LocalLocker;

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
