//! The contract suite on both kinds of local locker.

use std::time::Duration;

use lock_core::{Locker, MarkStore, SharedLocker};
use lock_local::LocalLocker;
use lock_testkit::{Expires, Fixture, Inspects, KeepsMarks, Shares, suite};

struct Local<const EXPIRES: bool, const PAUSED: bool>(LocalLocker);

impl<const EXPIRES: bool, const PAUSED: bool> Fixture for Local<EXPIRES, PAUSED> {
    const HAS_DEADLINE: bool = EXPIRES;
    const PAUSE_TIME: bool = PAUSED;

    async fn create(ttl: Duration) -> Self {
        Self(if EXPIRES {
            LocalLocker::new(ttl).unwrap()
        } else {
            LocalLocker::without_expiry()
        })
    }

    async fn locker(&self) -> impl Locker + 'static {
        self.0.clone()
    }
}

impl<const EXPIRES: bool, const PAUSED: bool> Shares for Local<EXPIRES, PAUSED> {
    async fn shared_locker(&self) -> impl SharedLocker + 'static {
        self.0.clone()
    }
}

impl<const EXPIRES: bool, const PAUSED: bool> KeepsMarks for Local<EXPIRES, PAUSED> {
    async fn mark_store(&self) -> impl MarkStore + 'static {
        self.0.clone()
    }
}

impl<const EXPIRES: bool, const PAUSED: bool> Inspects for Local<EXPIRES, PAUSED> {
    type Inspector = LocalLocker;

    async fn inspector(&self) -> LocalLocker {
        self.0.clone()
    }
}

impl Expires for Local<true, true> {}

suite! { mod expiring for Local<true, true>: expiry, shared, shared_expiry, marks, inspect, shared_inspect }
suite! { mod without_expiry for Local<false, true>: shared, marks }
suite! { mod on_two_threads for Local<true, false>: shared, marks, inspect, shared_inspect }
