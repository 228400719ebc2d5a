//! What backends and adapters need: the name rule, safe time arithmetic, the end of a lease,
//! renewal and tracing.
//!
//! Events have the target `fenced_lock` and the fields `backend` and `name`, which is escaped.
//! Without a subscriber, each costs one relaxed load and reads no clock.

use std::time::Duration;

use tokio::time::Instant;
use tracing::{Level, debug, level_filters::LevelFilter, warn};

use crate::{Fence, LockError, Loss, MAX_NAME_BYTES, Result};
pub use crate::{run::while_held, tenure::Tenure};

/// Thirty years. Cap a caller's `Duration` at this before adding it to an `Instant`.
pub const FOREVER: Duration = Duration::from_secs(30 * 365 * 24 * 60 * 60);

const TARGET: &str = "fenced_lock";

/// Applies the name rule.
///
/// # Errors
///
/// [`LockError::NameRejected`] if `name` is empty or longer than [`MAX_NAME_BYTES`].
#[inline]
pub fn check_name(name: &str) -> Result<()> {
    #[cold]
    fn rejected(name: &str) -> LockError {
        LockError::NameRejected {
            start: name.chars().take(32).collect(),
            len: name.len(),
        }
    }

    match name.len() {
        1..=MAX_NAME_BYTES => Ok(()),
        _ => Err(rejected(name)),
    }
}

/// Measures a wait or a hold for an event, and reads no clock unless DEBUG events are wanted.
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

/// The tracing events of one backend, which the field names.
#[derive(Clone, Copy, Debug)]
pub struct Events(pub &'static str);

impl Events {
    /// Whether any subscriber may want waits, grants and releases.
    #[inline]
    pub fn debug_wanted() -> bool {
        Level::DEBUG <= LevelFilter::current()
    }

    /// Whether any subscriber may want losses and failures.
    #[inline]
    pub fn warn_wanted() -> bool {
        Level::WARN <= LevelFilter::current()
    }

    /// DEBUG: a caller found `name` taken and began to wait.
    #[inline]
    pub fn waiting(self, name: &str) {
        if Self::debug_wanted() {
            debug!(target: TARGET, backend = self.0, ?name, "waiting");
        }
    }

    /// A callback that reports [`waiting`](Self::waiting) at its first call only, for an `acquire`
    /// that can wait in several places.
    pub fn waiting_once(self, name: &str) -> impl FnMut() {
        let mut announced = false;
        move || {
            if !std::mem::replace(&mut announced, true) {
                self.waiting(name);
            }
        }
    }

    /// DEBUG: a lease was granted.
    #[inline]
    pub fn granted(self, name: &str, fence: Fence, waited: Duration) {
        if Self::debug_wanted() {
            debug!(target: TARGET, backend = self.0, ?name, fence = fence.get(), ?waited, "granted");
        }
    }

    /// A lease ended: DEBUG if it was released, and WARN if it was lost.
    #[inline]
    pub fn ended(self, name: &str, fence: Fence, reason: Loss, held: Duration) {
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
        warn!(target: TARGET, backend = self.0, code = error.code(), %error, "failed");
    }
}

/// The events of the helpers in this crate, which do not know their backend.
pub(crate) const HELPERS: Events = Events("any");
