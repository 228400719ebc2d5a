use async_trait::async_trait;
use lock_core::{Deadliner, Fence, Lease, LockError, Result};

/// A lease from a [`SqlLocker`](crate::SqlLocker). Its methods are those of [`Lease`].
///
/// On a server it lasts as long as its connection, whose heartbeats keep moving its
/// deadline. Dropping it queues the unlock, which reaches the server a moment later.
#[derive(Debug)]
#[must_use = "dropping a lease releases its lock"]
pub struct SqlLease(pub(crate) Box<dyn Lease>);

#[async_trait]
impl Lease for SqlLease {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn fence(&self) -> Fence {
        self.0.fence()
    }

    fn deadliner(&self) -> Option<&dyn Deadliner> {
        self.0.deadliner()
    }

    async fn extend(&self) -> Result<()> {
        self.0.extend().await
    }

    async fn release(&self) -> Result<()> {
        self.0.release().await
    }

    async fn lost(&self) -> LockError {
        self.0.lost().await
    }
}
