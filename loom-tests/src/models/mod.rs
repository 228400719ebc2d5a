//! One small model for each race. A lost wake-up shows as a deadlock, which loom reports.

mod grants;
mod readers;
mod take_over;
mod waking;

use std::{
    pin::Pin,
    task::{Context, Poll, Waker},
    time::Duration,
};

use futures_util::FutureExt;
use loom::thread::{self, JoinHandle};

use crate::{lease::LocalLease, locker::LocalLocker, owner::Tick, shard::Shard};

const NAME: &str = "a";
const TTL: Tick = 100;

type Waiter = Pin<Box<dyn Future<Output = LocalLease> + Send>>;

/// Runs `body` under every schedule with up to three pre-emptions, or `LOOM_MAX_PREEMPTIONS`.
fn model(body: fn(LocalLocker)) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(3);
    builder.check(move || body(LocalLocker::new(Duration::from_nanos(TTL as u64)).unwrap()));
}

fn spawn<T: Send + 'static>(
    locker: &LocalLocker,
    body: impl FnOnce(LocalLocker) -> T + Send + 'static,
) -> JoinHandle<T> {
    let locker = locker.clone();
    thread::spawn(move || body(locker))
}

/// The output of a future that never waits.
fn ready<T>(future: impl Future<Output = T>) -> T {
    future.now_or_never().expect("it does not wait")
}

fn try_take(locker: &LocalLocker) -> Option<LocalLease> {
    ready(locker.try_acquire(NAME)).unwrap()
}

fn hold(locker: &LocalLocker) -> LocalLease {
    try_take(locker).expect("the name is free")
}

fn acquire(locker: &LocalLocker) -> Waiter {
    let locker = locker.clone();
    Box::pin(async move { locker.acquire(NAME).await.unwrap() })
}

fn poll(waiter: &mut Waiter) -> Poll<LocalLease> {
    waiter
        .as_mut()
        .poll(&mut Context::from_waker(Waker::noop()))
}

/// A waiter that already has its place in the queue.
fn queue(locker: &LocalLocker) -> Waiter {
    let mut waiter = acquire(locker);
    assert!(poll(&mut waiter).is_pending());
    waiter
}

fn shard(locker: &LocalLocker) -> &Shard {
    locker.0.shard(locker.0.key(NAME))
}

fn assert_no_entry(locker: &LocalLocker) {
    let key = locker.0.key(NAME);
    let is_left = shard(locker).with_table(|table| table.entry(key).is_some());
    assert!(!is_left, "an entry is left");
}
