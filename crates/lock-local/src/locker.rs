use std::{fmt, time::Duration};

use async_trait::async_trait;
use lock_core::{
    Lease, LockError, Locker, Result,
    backend::{Events, FOREVER, Stopwatch, check_name},
};

use crate::{
    entry::{Key, Tick},
    lease::LocalLease,
    shard::EVENTS,
    shards::Shards,
    sync::Arc,
    table::Grant,
};

/// Named locks for the tasks of one process. Clones share their locks.
///
/// A locker can be built outside a runtime, live in a `static`, and serve several runtimes. Its
/// time is `tokio::time`, so tests can pause it.
#[derive(Clone)]
pub struct LocalLocker(pub(crate) Arc<Shards>);

impl LocalLocker {
    /// A locker whose leases expire `ttl` after their grant or last extension. The next waiter then
    /// takes over, though the old holder may still be running: have the resource check the fence.
    ///
    /// The runtimes that use it need their timers enabled. A `ttl` above 30 years counts as that.
    ///
    /// # Errors
    ///
    /// [`LockError::Misconfigured`] if `ttl` is zero.
    pub fn new(ttl: Duration) -> Result<Self> {
        if ttl.is_zero() {
            let cause = "a lease must last some time; see `LocalLocker::without_expiry`";
            return Err(LockError::misconfigured("ttl", ttl, cause));
        }
        let ttl = ttl.min(FOREVER).as_nanos() as Tick;
        Ok(Self(Arc::new(Shards::new(Some(ttl)))))
    }

    /// A locker whose leases end only by release or drop.
    pub fn without_expiry() -> Self {
        Self(Arc::new(Shards::new(None)))
    }

    /// [`Locker::acquire`] without boxing, and as cancel safe.
    ///
    /// # Errors
    ///
    /// [`LockError::NameRejected`].
    #[inline]
    pub async fn acquire(&self, name: &str) -> Result<LocalLease> {
        check_name(name)?;
        let key = self.0.key(name);
        let mut waiter = match self.0.take(key) {
            Ok(grant) => return Ok(self.lease(key, grant, Duration::ZERO)),
            Err(waiter) => waiter,
        };
        let wait = Stopwatch::start();
        let grant = waiter.wait(|| EVENTS.waiting(name)).await;
        Ok(self.lease(waiter.key, grant, wait.elapsed()))
    }

    /// [`Locker::try_acquire`] without boxing. It is ready at its first poll.
    ///
    /// # Errors
    ///
    /// [`LockError::NameRejected`].
    #[inline]
    pub async fn try_acquire(&self, name: &str) -> Result<Option<LocalLease>> {
        check_name(name)?;
        let key = self.0.key(name);
        let lease = |grant| self.lease(key, grant, Duration::ZERO);
        Ok(self.0.try_take(key).map(lease))
    }

    #[inline(always)]
    fn lease(&self, key: Key, grant: Grant, waited: Duration) -> LocalLease {
        let shard = self.0.shard(key);
        if Events::debug_wanted() {
            return LocalLease::announced(shard, key, grant, waited);
        }
        LocalLease::new(shard, key, grant)
    }
}

#[async_trait]
impl Locker for LocalLocker {
    async fn acquire(&self, name: &str) -> Result<Box<dyn Lease>> {
        Ok(Box::new(self.acquire(name).await?))
    }

    async fn try_acquire(&self, name: &str) -> Result<Option<Box<dyn Lease>>> {
        let lease = self.try_acquire(name).await?;
        Ok(lease.map(|lease| Box::new(lease) as _))
    }
}

impl fmt::Debug for LocalLocker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ttl = self
            .0
            .ttl
            .map(|ttl| Duration::from_nanos(ttl.unsigned_abs()));
        f.debug_struct("LocalLocker").field("ttl", &ttl).finish()
    }
}
