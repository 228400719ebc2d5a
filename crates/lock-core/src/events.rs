//! The one place that emits events, to `tracing` and to `metrics`.

use std::time::Duration;

use tokio::time::Instant;
use tracing::{Level, debug, level_filters::LevelFilter, warn};

use crate::{
    Fence, LockError, Loss,
    meter::{self, Count, HeldLeases},
};

const TARGET: &str = "fenced_lock";

/// Measures a wait or a hold for an event, and reads no clock unless that is [wanted](Events::debug_wanted).
#[derive(Clone, Copy, Debug)]
pub struct Stopwatch(Option<Instant>);

impl Stopwatch {
    /// Starts measuring.
    #[inline]
    pub fn start() -> Self {
        Self(Events::debug_wanted().then(Instant::now))
    }

    /// The time since the start, or zero if nobody was listening then.
    #[inline]
    pub fn elapsed(self) -> Duration {
        self.0.map_or(Duration::ZERO, |start| start.elapsed())
    }
}

/// The tracing events and the metrics of one backend, which the field names.
#[derive(Clone, Copy, Debug)]
pub struct Events(pub &'static str);

impl Events {
    /// Whether any subscriber or recorder may want waits, grants and releases.
    #[inline]
    pub fn debug_wanted() -> bool {
        cfg!(feature = "metrics") || Level::DEBUG <= LevelFilter::current()
    }

    /// Whether any subscriber or recorder may want losses and failures.
    #[inline]
    pub fn warn_wanted() -> bool {
        cfg!(feature = "metrics") || Level::WARN <= LevelFilter::current()
    }

    /// DEBUG: a caller found `name` taken and began to wait.
    #[inline]
    pub fn waiting(self, name: &str) {
        if Self::debug_wanted() {
            debug!(target: TARGET, backend = self.0, ?name, "waiting");
        }
    }

    /// A callback that reports [`waiting`](Self::waiting) at its first call only, for an `acquire`
    /// that can wait in several places. The metrics count a waiter from then until it is dropped.
    #[inline]
    pub fn waiting_once(self, name: &str) -> impl FnMut() {
        let mut count = None;
        move || {
            if count.is_none() {
                count = Some(Count::waiting(self.0));
                self.waiting(name);
            }
        }
    }

    /// DEBUG: a lease was granted.
    #[inline]
    pub fn granted(self, name: &str, fence: Fence, waited: Duration) {
        meter::granted(self.0, waited);
        if Self::debug_wanted() {
            debug!(target: TARGET, backend = self.0, ?name, fence = fence.get(), ?waited, "granted");
        }
    }

    /// A lease ended: DEBUG if it was released, and WARN if it was lost.
    #[inline]
    pub fn ended(self, name: &str, fence: Fence, reason: Loss, held: Duration) {
        meter::lost(self.0, reason);
        self.end_of_hold(name, fence, reason, held);
    }

    #[inline]
    fn end_of_hold(self, name: &str, fence: Fence, reason: Loss, held: Duration) {
        meter::held_for(self.0, held);
        let (backend, fence) = (self.0, fence.get());
        if reason != Loss::Released {
            warn!(target: TARGET, backend, ?name, fence, ?held, %reason, "lost");
        } else if Self::debug_wanted() {
            debug!(target: TARGET, backend, ?name, fence, ?held, "released");
        }
    }

    /// WARN: the backend ended a lease at its deadline, whether or not its holder knows yet.
    pub fn expired(self, name: &str, fence: Fence, taken_over: bool) {
        let what = if taken_over { "taken over" } else { "expired" };
        warn!(target: TARGET, backend = self.0, ?name, fence = fence.get(), "{what}");
    }

    /// WARN: something failed where no caller can be told, such as in a drop.
    pub fn failed(self, error: &LockError) {
        meter::failed(self.0, error.code());
        self.warn_of(error);
    }

    /// Something failed and its caller is told, so only the metrics have it. Gives `error` back.
    #[inline]
    pub fn counted(self, error: LockError) -> LockError {
        // `check_name` has counted that one.
        if !matches!(error, LockError::NameRejected { .. }) {
            meter::failed(self.0, error.code());
        }
        error
    }

    /// As [`failed`](Self::failed), for an error that has been [`counted`](Self::counted).
    pub fn warn_of(self, error: &LockError) {
        warn!(target: TARGET, backend = self.0, code = error.code(), %error, "failed");
    }
}

/// In place of a [`Tenure`](crate::backend::Tenure) each, the events of many leases with different
/// fences, for a backend that ends them at their deadlines without their holders' help.
#[derive(Debug)]
pub struct LeaseEvents {
    events: Events,
    held: HeldLeases,
}

impl LeaseEvents {
    /// Starts with no lease.
    pub fn new(events: Events) -> Self {
        let held = HeldLeases::default();
        Self { events, held }
    }

    /// [`Events::granted`]. The lease counts as held until one of the other two calls.
    #[inline]
    pub fn granted(&self, name: &str, fence: Fence, waited: Duration) {
        self.held.add(self.events.0, fence);
        self.events.granted(name, fence, waited);
    }

    /// [`Events::expired`]. This counts the loss, since the holder may never come to know of it.
    pub fn expired(&self, name: &str, fence: Fence, taken_over: bool) {
        self.held.end(fence);
        meter::lost(self.events.0, Loss::Expired);
        self.events.expired(name, fence, taken_over);
    }

    /// [`Events::ended`]: the holder released the lease, or found that it had expired.
    #[inline]
    pub fn ended(&self, name: &str, fence: Fence, reason: Loss, held: Duration) {
        self.held.end(fence);
        self.events.end_of_hold(name, fence, reason, held);
    }
}

/// The events of the helpers in this crate, which do not know their backend.
pub(crate) const HELPERS: Events = Events("any");
