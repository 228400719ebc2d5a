use std::fmt;

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use tokio::time::Instant;

use crate::{Fence, LockError, Result};

/// Grants exclusive leases on names.
///
/// Locks are not reentrant, and different names never exclude each other. Waiters on one locker
/// are served in the order of their first poll.
///
/// # Cancel safety
///
/// Both futures can be dropped at any point. They leave no lock or queue entry behind, and a
/// waiter that was already granted the lock passes it on.
#[async_trait]
pub trait Locker: Send + Sync {
    /// Waits for `name`, and returns a lease with a full lifetime however long that took.
    ///
    /// # Errors
    ///
    /// [`LockError::NameRejected`], or [`LockError::BackendFailed`] if the backend cannot answer.
    /// [`LockError::AtCapacity`] if the locker limits how many locks it holds, and no room comes.
    async fn acquire(&self, name: &str) -> Result<Box<dyn Lease>>;

    /// Takes `name` if nobody holds it and no other call on this locker is after it, else gives `None`.
    ///
    /// # Errors
    ///
    /// As [`acquire`](Self::acquire). A backend that cannot answer never gives `None`. A locker
    /// that is full gives [`LockError::AtCapacity`] at once, whether or not the name is free.
    async fn try_acquire(&self, name: &str) -> Result<Option<Box<dyn Lease>>>;
}

/// One grant of a lock. Dropping it releases the lock, on any thread and without a runtime.
///
/// # Cancel safety
///
/// Every future can be dropped at any point. A dropped `extend` or `release` may or may not have
/// taken effect; call it again to find out.
#[async_trait]
#[must_use = "dropping a lease releases its lock"]
pub trait Lease: Send + Sync {
    /// The name that was locked.
    fn name(&self) -> &str;

    /// The fencing token: higher than that of every earlier lease on this name.
    fn fence(&self) -> Fence;

    /// The deadline, exactly where time can take this lease from a live holder.
    fn deadliner(&self) -> Option<&dyn Deadliner>;

    /// Gives the lease a full lifetime from now. One that cannot expire checks its ownership.
    ///
    /// # Errors
    ///
    /// [`LockError::NotHeld`] once the lease is over, which it is from its deadline on even if
    /// nobody took over. [`LockError::BackendFailed`] if the backend cannot answer.
    async fn extend(&self) -> Result<()>;

    /// Frees the lock. `Ok` means that it was held from the grant until now, and can be repeated.
    ///
    /// # Errors
    ///
    /// [`LockError::NotHeld`] if the lease was lost first; nothing of the next holder's is freed.
    /// [`LockError::BackendFailed`] if the backend cannot answer.
    async fn release(&self) -> Result<()>;

    /// Resolves with [`LockError::NotHeld`] once the lease is over for any reason, release included.
    ///
    /// # Panics
    ///
    /// It may use a tokio timer, and so panic as those do if it is polled outside a runtime.
    async fn lost(&self) -> LockError;
}

/// The deadline of a lease that can expire.
pub trait Deadliner: Send + Sync {
    /// When the lease ends unless it is extended first.
    fn deadline(&self) -> Instant;
}

impl fmt::Debug for dyn Locker + '_ {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Locker").finish_non_exhaustive()
    }
}

impl fmt::Debug for dyn Lease + '_ {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lease")
            .field("name", &self.name())
            .field("fence", &self.fence())
            .finish_non_exhaustive()
    }
}

// Spelled without `#[async_trait]`, which would box each future a second time.
impl Lease for Box<dyn Lease + '_> {
    fn name(&self) -> &str {
        (**self).name()
    }

    fn fence(&self) -> Fence {
        (**self).fence()
    }

    fn deadliner(&self) -> Option<&dyn Deadliner> {
        (**self).deadliner()
    }

    fn extend<'a: 'f, 'f>(&'a self) -> BoxFuture<'f, Result<()>> {
        (**self).extend()
    }

    fn release<'a: 'f, 'f>(&'a self) -> BoxFuture<'f, Result<()>> {
        (**self).release()
    }

    fn lost<'a: 'f, 'f>(&'a self) -> BoxFuture<'f, LockError> {
        (**self).lost()
    }
}
