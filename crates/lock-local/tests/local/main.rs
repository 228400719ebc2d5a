//! The local locker through its public API.

mod contract;
mod input;
mod inspect;
mod readers;
mod reference;
mod runtimes;
mod waiting;

use std::time::Duration;

use futures_util::{
    FutureExt,
    future::{BoxFuture, poll_immediate},
};
use lock_local::{LocalLease, LocalLocker};

const TTL: Duration = Duration::from_secs(10);

fn locker() -> LocalLocker {
    LocalLocker::new(TTL).unwrap()
}

fn acquire(locker: &LocalLocker, name: &'static str) -> BoxFuture<'static, LocalLease> {
    let locker = locker.clone();
    async move { locker.acquire(name).await.unwrap() }.boxed()
}

fn acquire_shared(locker: &LocalLocker, name: &'static str) -> BoxFuture<'static, LocalLease> {
    let locker = locker.clone();
    async move { locker.acquire_shared(name).await.unwrap() }.boxed()
}

/// A waiter that already has its place in the queue.
async fn queue(locker: &LocalLocker, name: &'static str) -> BoxFuture<'static, LocalLease> {
    let mut waiter = acquire(locker, name);
    assert!(poll_immediate(&mut waiter).await.is_none());
    waiter
}
