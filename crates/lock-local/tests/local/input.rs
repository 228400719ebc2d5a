//! Extreme settings and names, and the bounds of the public types.

use std::{fmt::Debug, time::Duration};

use lock_core::{KeepAlive, Lease, LockError, Locker, LockerExt};
use lock_local::{LocalLease, LocalLocker, NameQueue, Turn};
use tokio::time::{Instant, sleep, timeout};

use crate::{TTL, locker, queue};

#[test]
fn a_zero_ttl_is_refused_by_name_and_value() {
    let error = LocalLocker::new(Duration::ZERO).unwrap_err();
    assert_eq!(error.code(), "LOCK_MISCONFIGURED");
    assert!(error.to_string().starts_with("cannot use ttl 0ns"));
}

#[tokio::test(start_paused = true)]
async fn the_longest_ttl_works_everywhere() {
    let locker = LocalLocker::new(Duration::MAX).unwrap();
    let lease = locker.acquire_timeout("a", Duration::MAX).await.unwrap();
    let waiter = queue(&locker, "a").await;
    lease.extend().await.unwrap();
    let left = lease.deadliner().unwrap().deadline() - Instant::now();
    assert_eq!(left, lock_core::backend::FOREVER);
    let lease = KeepAlive::start(lease);
    assert!(timeout(TTL, lease.lost()).await.is_err());
    lease.release().await.unwrap();
    waiter.await.release().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn the_shortest_ttl_never_claims_success() {
    let locker = LocalLocker::new(Duration::from_nanos(1)).unwrap();
    let outcome = locker.with_lock("a", |_| async {
        sleep(TTL).await;
        Ok::<_, LockError>(())
    });
    assert_eq!(outcome.await.unwrap_err().code(), "LOCK_NOT_HELD");
}

#[tokio::test]
async fn a_name_queue_applies_the_name_rule() {
    let queue = NameQueue::default();
    for name in [String::new(), "x".repeat(4097)] {
        let (tried, entered) = (queue.try_enter(&name), queue.enter(&name, || ()).await);
        assert_eq!(tried.unwrap_err().code(), "LOCK_NAME_REJECTED");
        assert_eq!(entered.unwrap_err().code(), "LOCK_NAME_REJECTED");
    }
}

#[tokio::test]
async fn debug_output_escapes_the_name() {
    let lease = locker().acquire("a\nb").await.unwrap();
    assert!(format!("{lease:?}").contains(r#"name: "a\nb""#));
}

// Checked by the compiler.
const _: fn(LocalLocker, NameQueue) = |locker, queue| {
    fn shareable<T: Send + Sync + Debug + 'static>() {}
    fn send(_: impl Future + Send) {}
    fn implements<L: Locker + Clone, H: Lease>() {}

    shareable::<(LocalLocker, LocalLease, NameQueue, Turn)>();
    implements::<LocalLocker, LocalLease>();
    send(locker.acquire("a"));
    send(locker.try_acquire("a"));
    send(queue.enter("a", || ()));
};
