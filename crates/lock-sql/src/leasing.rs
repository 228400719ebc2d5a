use async_trait::async_trait;
use lock_core::{Holder, Lease, Mode, NameInUse, Result, backend::Events};

/// The leases of one locker, on any database.
#[async_trait]
pub(crate) trait Leasing: Send + Sync {
    fn events(&self) -> Events;

    async fn acquire(&self, name: &str, mode: Mode) -> Result<Box<dyn Lease>>;

    async fn try_acquire(&self, name: &str, mode: Mode) -> Result<Option<Box<dyn Lease>>>;

    async fn holders(&self, name: &str) -> Result<Vec<Holder>>;

    fn snapshot(&self) -> Vec<NameInUse>;

    async fn ping(&self) -> Result<()>;

    /// Closes once no lease or scope is left.
    fn pool_closed(&self);

    /// Ends every lease, and fails every call from now on.
    fn close(&self);

    /// Resolves once a close has freed the locks and the connections.
    async fn closed(&self);
}
