use std::fmt;

use async_trait::async_trait;

use crate::{Lease, Locker, Result};

/// A [`Locker`] that also grants shared leases, which exclude exclusive ones and not each other.
///
/// Readers and writers of a name wait in one queue, so neither starves: a reader that comes after a
/// waiting writer goes after it. A task that has a shared lease must therefore not wait for a second
/// one on that name, nor for the exclusive one.
///
/// A shared lease's fence is above that of every earlier exclusive lease on its name, and below that
/// of every later one. The fences of readers are in no order among themselves.
///
/// ```
/// # use lock_core::{Lease, Locker, SharedLocker};
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> lock_core::Result<()> {
/// # let locks: &dyn SharedLocker = &lock_local::LocalLocker::without_expiry();
/// let first = locks.acquire_shared("prices").await?;
/// let second = locks.acquire_shared("prices").await?;
/// assert!(locks.try_acquire("prices").await?.is_none());
/// # Ok(())
/// # }
/// ```
///
/// # Cancel safety
///
/// As [`Locker`]. A writer that stops waiting lets the readers behind it join those that hold the name.
#[async_trait]
pub trait SharedLocker: Locker {
    /// Waits until no writer holds `name` or is ahead in its queue, and returns a shared lease with a
    /// full lifetime.
    ///
    /// # Errors
    ///
    /// As [`Locker::acquire`].
    async fn acquire_shared(&self, name: &str) -> Result<Box<dyn Lease>>;

    /// Takes a shared lease on `name` unless a writer holds it or waits for it, else gives `None`.
    ///
    /// # Errors
    ///
    /// As [`Locker::try_acquire`].
    async fn try_acquire_shared(&self, name: &str) -> Result<Option<Box<dyn Lease>>>;
}

impl fmt::Debug for dyn SharedLocker + '_ {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedLocker").finish_non_exhaustive()
    }
}
