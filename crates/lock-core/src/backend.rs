//! What backends and adapters need: the name rule, safe time arithmetic, the end of a lease,
//! renewal and events.
//!
//! Events have the target `fenced_lock` and the fields `backend` and `name`, which is escaped.
//! Without a subscriber or the feature `metrics`, each costs one relaxed load and reads no clock.

use std::time::Duration;

pub(crate) use crate::events::HELPERS;
use crate::{LockError, MAX_NAME_BYTES, Result, meter};
pub use crate::{
    events::{Events, LeaseEvents, Stopwatch},
    run::while_held,
    tenure::Tenure,
};

/// Thirty years. Cap a caller's `Duration` at this before adding it to an `Instant`.
pub const FOREVER: Duration = Duration::from_secs(30 * 365 * 24 * 60 * 60);

/// Applies the name rule.
///
/// # Errors
///
/// [`LockError::NameRejected`] if `name` is empty or longer than [`MAX_NAME_BYTES`].
#[inline]
pub fn check_name(name: &str) -> Result<()> {
    #[cold]
    fn rejected(name: &str) -> LockError {
        let error = LockError::NameRejected {
            start: name.chars().take(32).collect(),
            len: name.len(),
        };
        meter::failed(HELPERS.0, error.code());
        error
    }

    match name.len() {
        1..=MAX_NAME_BYTES => Ok(()),
        _ => Err(rejected(name)),
    }
}
