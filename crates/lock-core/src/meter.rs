//! What the events report through the `metrics` crate. `no_meter.rs` stands in without the feature.
//!
//! Each call asks for the recorder anew, so one that is installed late misses only what came before.

use std::{
    collections::BTreeMap,
    sync::{Mutex, MutexGuard, OnceLock, PoisonError},
    time::Duration,
};

use metrics::{Gauge, Key, Label, Level, Metadata, counter, with_recorder};

use crate::{Fence, Loss};

static METADATA: Metadata = Metadata::new("fenced_lock", Level::INFO, Some(module_path!()));

/// The keys that every grant needs, made once for each backend so that a grant allocates none.
struct Keys {
    backend: &'static str,
    grants: Key,
    wait_time: Key,
    hold_time: Key,
    held: Key,
    waiting: Key,
    /// Another backend's: a list that is read without a lock.
    next: OnceLock<Box<Keys>>,
}

impl Keys {
    fn of(backend: &'static str) -> &'static Self {
        static FIRST: OnceLock<Box<Keys>> = OnceLock::new();
        let mut link = &FIRST;
        loop {
            let keys = link.get_or_init(|| Box::new(Self::new(backend)));
            if keys.backend == backend {
                return keys;
            }
            link = &keys.next;
        }
    }

    fn new(backend: &'static str) -> Self {
        let key = |name| Key::from_parts(name, vec![Label::new("backend", backend)]);
        Self {
            backend,
            grants: key("fenced_lock_grants_total"),
            wait_time: key("fenced_lock_wait_seconds"),
            hold_time: key("fenced_lock_hold_seconds"),
            held: key("fenced_lock_held"),
            waiting: key("fenced_lock_waiting"),
            next: OnceLock::new(),
        }
    }
}

pub(crate) fn granted(backend: &'static str, waited: Duration) {
    let keys = Keys::of(backend);
    with_recorder(|to| {
        to.register_counter(&keys.grants, &METADATA).increment(1);
        to.register_histogram(&keys.wait_time, &METADATA)
            .record(waited);
    });
}

pub(crate) fn held_for(backend: &'static str, held: Duration) {
    let key = &Keys::of(backend).hold_time;
    with_recorder(|to| to.register_histogram(key, &METADATA)).record(held);
}

pub(crate) fn lost(backend: &'static str, reason: Loss) {
    let reason = match reason {
        Loss::Released => return,
        Loss::Expired => "expired",
        Loss::FileRemoved => "file_removed",
        Loss::ConnectionLost => "connection_lost",
        Loss::Closed => "closed",
    };
    counter!(target: "fenced_lock", "fenced_lock_losses_total", "backend" => backend, "reason" => reason)
        .increment(1);
}

pub(crate) fn failed(backend: &'static str, code: &'static str) {
    counter!(target: "fenced_lock", "fenced_lock_failures_total", "backend" => backend, "code" => code)
        .increment(1);
}

/// One unit of a gauge, until it is dropped. It keeps the gauge that it raised, so a recorder that
/// came meanwhile does not go below zero.
#[derive(Debug)]
pub(crate) struct Count(Gauge);

impl Count {
    pub(crate) fn held(backend: &'static str) -> Self {
        Self::new(&Keys::of(backend).held)
    }

    pub(crate) fn waiting(backend: &'static str) -> Self {
        Self::new(&Keys::of(backend).waiting)
    }

    fn new(key: &Key) -> Self {
        let gauge = with_recorder(|to| to.register_gauge(key, &METADATA));
        gauge.increment(1);
        Self(gauge)
    }
}

impl Drop for Count {
    fn drop(&mut self) {
        self.0.decrement(1);
    }
}

/// The count of one lease, which any thread can end.
#[derive(Debug)]
pub(crate) struct HeldLease(Mutex<Option<Count>>);

impl HeldLease {
    pub(crate) fn new(backend: &'static str) -> Self {
        Self(Mutex::new(Some(Count::held(backend))))
    }

    pub(crate) fn end(&self) {
        let _count = lock(&self.0).take();
    }
}

/// The counts of many leases.
#[derive(Debug, Default)]
pub(crate) struct HeldLeases(Mutex<BTreeMap<Fence, Count>>);

impl HeldLeases {
    pub(crate) fn add(&self, backend: &'static str, fence: Fence) {
        let count = Count::held(backend);
        let _old = lock(&self.0).insert(fence, count);
    }

    pub(crate) fn end(&self, fence: Fence) {
        let _count = lock(&self.0).remove(&fence);
    }
}

/// The recorder's code never runs under this lock.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
