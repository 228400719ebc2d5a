use std::{fmt, time::Duration};

use async_trait::async_trait;
use lock_core::{
    Holder, Inspect, Lease, LockError, Locker, Mark, MarkStore, NameInUse, Result, SharedLocker,
    backend::{Events, FOREVER, Stopwatch, check_name},
};

use crate::{
    entry::Key,
    inspect,
    lease::LocalLease,
    owner::{Mode, Tick},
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
    pub fn acquire(&self, name: &str) -> impl Future<Output = Result<LocalLease>> {
        self.acquire_as::<false>(name)
    }

    /// [`Locker::try_acquire`] without boxing. It is ready at its first poll.
    ///
    /// # Errors
    ///
    /// [`LockError::NameRejected`].
    #[inline]
    pub async fn try_acquire(&self, name: &str) -> Result<Option<LocalLease>> {
        self.try_acquire_as(name, Mode::Exclusive)
    }

    /// [`SharedLocker::acquire_shared`] without boxing, and as cancel safe.
    ///
    /// # Errors
    ///
    /// [`LockError::NameRejected`].
    #[inline]
    pub fn acquire_shared(&self, name: &str) -> impl Future<Output = Result<LocalLease>> {
        self.acquire_as::<true>(name)
    }

    /// [`SharedLocker::try_acquire_shared`] without boxing. It is ready at its first poll.
    ///
    /// # Errors
    ///
    /// [`LockError::NameRejected`].
    #[inline]
    pub async fn try_acquire_shared(&self, name: &str) -> Result<Option<LocalLease>> {
        self.try_acquire_as(name, Mode::Shared)
    }

    /// The mode is a constant, so that an exclusive grant runs none of the readers' code.
    #[inline]
    async fn acquire_as<const SHARED: bool>(&self, name: &str) -> Result<LocalLease> {
        let mode = || {
            if SHARED {
                Mode::Shared
            } else {
                Mode::Exclusive
            }
        };
        check_name(name)?;
        let key = self.0.key(name);
        let mut waiter = match self.0.take(key, mode()) {
            Ok(grant) => return Ok(self.lease(key, mode(), grant, Duration::ZERO)),
            Err(waiter) => waiter,
        };
        let wait = Stopwatch::start();
        let grant = waiter.wait(EVENTS.waiting_once(name)).await;
        Ok(self.lease(waiter.key, mode(), grant, wait.elapsed()))
    }

    #[inline(always)]
    fn try_acquire_as(&self, name: &str, mode: Mode) -> Result<Option<LocalLease>> {
        check_name(name)?;
        let key = self.0.key(name);
        let lease = |grant| self.lease(key, mode, grant, Duration::ZERO);
        Ok(self.0.try_take(key, mode).map(lease))
    }

    #[inline(always)]
    fn lease(&self, key: Key, mode: Mode, grant: Grant, waited: Duration) -> LocalLease {
        let shard = self.0.shard(key);
        if Events::debug_wanted() {
            return LocalLease::announced(shard, key, mode, grant, waited);
        }
        LocalLease::new(shard, key, mode, grant)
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

#[async_trait]
impl SharedLocker for LocalLocker {
    async fn acquire_shared(&self, name: &str) -> Result<Box<dyn Lease>> {
        Ok(Box::new(self.acquire_shared(name).await?))
    }

    async fn try_acquire_shared(&self, name: &str) -> Result<Option<Box<dyn Lease>>> {
        let lease = self.try_acquire_shared(name).await?;
        Ok(lease.map(|lease| Box::new(lease) as _))
    }
}

#[async_trait]
impl MarkStore for LocalLocker {
    async fn read_mark(&self, lease: &dyn Lease) -> Result<Option<Mark>> {
        self.0.marks.read(lease)
    }

    async fn raise_mark(&self, lease: &dyn Lease, mark: Mark) -> Result<()> {
        self.0.marks.raise(lease, mark)
    }
}

#[async_trait]
impl Inspect for LocalLocker {
    async fn holders(&self, name: &str) -> Result<Vec<Holder>> {
        check_name(name)?;
        let key = self.0.key(name);
        Ok(inspect::holders(self.0.shard(key), key))
    }

    fn snapshot(&self) -> Vec<NameInUse> {
        self.0.iter().flat_map(inspect::leases).collect()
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
