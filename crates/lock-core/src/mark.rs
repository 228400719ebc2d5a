use std::fmt;

use async_trait::async_trait;

use crate::{Lease, Locker, Result};

/// When the last successful run of a periodic job was due: microseconds since 1970 on its caller's
/// clock, from 1 to `i64::MAX`.
///
/// It is a time, and not the number of a period, so that it keeps its meaning when the period changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Mark(i64);

impl Mark {
    /// The mark with this value, if that is positive.
    pub const fn new(micros: i64) -> Option<Self> {
        if micros > 0 { Some(Self(micros)) } else { None }
    }

    /// The value, which is positive.
    pub const fn get(self) -> i64 {
        self.0
    }
}

/// A [`Locker`] that keeps one [`Mark`] for a name, which is all that
/// [`once_per`](crate::OncePer::once_per) needs of a backend.
///
/// Both calls take the exclusive lease that this locker granted on the name, and are fenced by it:
/// once a later holder has read or raised the mark, an earlier one cannot raise it. A mark outlives
/// the lease, and lasts as long as the backend's store.
///
/// # Cancel safety
///
/// Both futures can be dropped at any point. A dropped `raise_mark` may or may not take effect.
#[async_trait]
pub trait MarkStore: Locker {
    /// The mark of the lease's name, or `None` if it has never been raised.
    ///
    /// # Errors
    ///
    /// [`BackendFailed`](crate::LockError::BackendFailed) if the backend cannot answer, or what it
    /// has stored is damaged. A lease that is over may get [`NotHeld`](crate::LockError::NotHeld) or
    /// [`StaleFence`](crate::LockError::StaleFence).
    async fn read_mark(&self, lease: &dyn Lease) -> Result<Option<Mark>>;

    /// Stores `mark` for the lease's name, unless a higher one is stored. `Ok` means that it is durable.
    ///
    /// # Errors
    ///
    /// As [`read_mark`](Self::read_mark).
    async fn raise_mark(&self, lease: &dyn Lease, mark: Mark) -> Result<()>;
}

impl fmt::Debug for dyn MarkStore + '_ {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MarkStore").finish_non_exhaustive()
    }
}
