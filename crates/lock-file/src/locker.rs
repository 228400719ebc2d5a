use std::{fmt, path::PathBuf, sync::Arc};

use async_trait::async_trait;
use lock_core::{
    Holder, Inspect, Lease, LockError, Locker, Mark, MarkStore, NameInUse, Result, SharedLocker,
    backend::{Stopwatch, check_name},
};
use lock_local::NameQueue;

use crate::{
    EVENTS, FileLease, acquire, failed,
    failure::retry_if_removed,
    holders,
    marks::{self, Access},
    os::Mode,
    readers::Readers,
    store::{Store, blocking},
};

/// Named locks for all the processes that open one directory. Clones share their queues and files.
///
/// A lease never expires. The kernel frees it when its process dies, and a holder that hangs keeps
/// its waiters waiting. The runtimes that use a locker need their timers enabled.
#[derive(Clone)]
pub struct FileLocker {
    queue: NameQueue,
    readers: Arc<Readers>,
    store: Arc<Store>,
}

impl FileLocker {
    pub(crate) fn new(store: Arc<Store>) -> Self {
        Self {
            queue: NameQueue::default(),
            readers: Arc::default(),
            store,
        }
    }

    /// [`Locker::acquire`] without boxing, and as cancel safe.
    ///
    /// # Errors
    ///
    /// [`LockError::NameRejected`], or [`LockError::BackendFailed`] with the path and the cause.
    pub async fn acquire(&self, name: &str) -> Result<FileLease> {
        let wait = Stopwatch::start();
        let mut waiting = EVENTS.waiting_once(name);
        let turn = self.queue.enter(name, &mut waiting).await?;
        match acquire::wait_for(&self.store, name, Mode::Exclusive, waiting).await {
            Ok(grant) => Ok(FileLease::exclusive(grant, turn, wait.elapsed())),
            Err(failure) => Err(failed("acquire", name, failure)),
        }
    }

    /// [`Locker::try_acquire`] without boxing, and as cancel safe. If the lock is free but other
    /// processes wait for it, they get to take it first, and up to a second if they are stopped.
    ///
    /// # Errors
    ///
    /// As [`acquire`](Self::acquire).
    pub async fn try_acquire(&self, name: &str) -> Result<Option<FileLease>> {
        let wait = Stopwatch::start();
        let Some(turn) = self.queue.try_enter(name)? else {
            return self.busy(name).await;
        };
        match acquire::try_for(&self.store, name, Mode::Exclusive).await {
            Ok(grant) => Ok(grant.map(|grant| FileLease::exclusive(grant, turn, wait.elapsed()))),
            Err(failure) => Err(failed("try_acquire", name, failure)),
        }
    }

    /// [`SharedLocker::acquire_shared`] without boxing, and as cancel safe.
    ///
    /// # Errors
    ///
    /// As [`acquire`](Self::acquire).
    pub async fn acquire_shared(&self, name: &str) -> Result<FileLease> {
        let wait = Stopwatch::start();
        let mut waiting = EVENTS.waiting_once(name);
        let turn = self
            .queue
            .enter_as(name, Mode::Shared, &mut waiting)
            .await?;
        match self.readers.wait_for(&self.store, name, waiting).await {
            Ok(shared) => Ok(FileLease::shared(shared, turn, wait.elapsed())),
            Err(failure) => Err(failed("acquire_shared", name, failure)),
        }
    }

    /// [`SharedLocker::try_acquire_shared`] without boxing, and as cancel safe. It allows for
    /// waiting writers as [`try_acquire`](Self::try_acquire) does.
    ///
    /// # Errors
    ///
    /// As [`acquire`](Self::acquire).
    pub async fn try_acquire_shared(&self, name: &str) -> Result<Option<FileLease>> {
        let wait = Stopwatch::start();
        let Some(turn) = self.queue.try_enter_as(name, Mode::Shared)? else {
            return self.busy(name).await;
        };
        match self.readers.try_for(&self.store, name).await {
            Ok(shared) => Ok(shared.map(|shared| FileLease::shared(shared, turn, wait.elapsed()))),
            Err(failure) => Err(failed("try_acquire_shared", name, failure)),
        }
    }

    /// The answer to a try that finds another task of this locker in its way.
    async fn busy(&self, name: &str) -> Result<Option<FileLease>> {
        // That task may itself be asking a file system that cannot answer.
        drop(self.store.steps.enter(name, || ()).await?);
        Ok(None)
    }

    async fn access_mark(
        &self,
        operation: &'static str,
        lease: &dyn Lease,
        raise: Option<Mark>,
    ) -> Result<Option<Mark>> {
        lease.extend().await?;
        let (store, name, fence) = (Arc::clone(&self.store), lease.name(), lease.fence());
        let owned = name.to_owned();
        let access = move || marks::access(&*store.dir()?, &owned, fence, raise);
        match blocking(self.store.path(), move || retry_if_removed(access)).await {
            Ok(Access::Allowed(mark)) => Ok(mark),
            Ok(Access::Stale { highest }) => Err(LockError::StaleFence {
                resource: Some(name.to_owned()),
                fence,
                highest,
            }),
            Err(failure) => Err(failed(operation, name, failure)),
        }
    }

    /// The absolute path of the file that is locked for `name`, for programs such as `flock(1)`.
    ///
    /// Unused lock files are removed. So a program that has locked this file must check that the
    /// path still leads to it, and start again if not.
    ///
    /// # Errors
    ///
    /// [`LockError::NameRejected`].
    pub fn lock_path(&self, name: &str) -> Result<PathBuf> {
        check_name(name)?;
        Ok(self.store.lock_path(name))
    }
}

#[async_trait]
impl Locker for FileLocker {
    async fn acquire(&self, name: &str) -> Result<Box<dyn Lease>> {
        Ok(Box::new(self.acquire(name).await?))
    }

    async fn try_acquire(&self, name: &str) -> Result<Option<Box<dyn Lease>>> {
        let lease = self.try_acquire(name).await?;
        Ok(lease.map(|lease| Box::new(lease) as _))
    }
}

#[async_trait]
impl SharedLocker for FileLocker {
    async fn acquire_shared(&self, name: &str) -> Result<Box<dyn Lease>> {
        Ok(Box::new(self.acquire_shared(name).await?))
    }

    async fn try_acquire_shared(&self, name: &str) -> Result<Option<Box<dyn Lease>>> {
        let lease = self.try_acquire_shared(name).await?;
        Ok(lease.map(|lease| Box::new(lease) as _))
    }
}

/// There is one holder for each process. Only Linux shows other lockers' leases, and a container
/// shows only its own processes'. Where a name has a lock file whose holder could be hidden, and none
/// is seen, `holders` gives [`LockError::Unsupported`].
#[async_trait]
impl Inspect for FileLocker {
    async fn holders(&self, name: &str) -> Result<Vec<Holder>> {
        let found = holders::find(self.store.path(), name).await;
        let pid = Some(std::process::id());
        let own = || (self.snapshot().into_iter()).find(|it| it.name == name && it.fence.is_some());
        match found {
            Ok(mut holders) => {
                if let Some(holder) = holders.iter_mut().find(|holder| holder.pid == pid) {
                    holder.fence = own().and_then(|own| own.fence);
                }
                Ok(holders)
            }
            Err(hidden @ LockError::Unsupported { .. }) => {
                let own = own().ok_or(hidden)?;
                let mut holder = Holder::default();
                (holder.mode, holder.fence, holder.pid) = (own.mode, own.fence, pid);
                Ok(vec![holder])
            }
            failed => failed,
        }
    }

    fn snapshot(&self) -> Vec<NameInUse> {
        self.queue.snapshot()
    }
}

#[async_trait]
impl MarkStore for FileLocker {
    async fn read_mark(&self, lease: &dyn Lease) -> Result<Option<Mark>> {
        self.access_mark("read_mark", lease, None).await
    }

    async fn raise_mark(&self, lease: &dyn Lease, mark: Mark) -> Result<()> {
        (self.access_mark("raise_mark", lease, Some(mark)).await).map(drop)
    }
}

impl fmt::Debug for FileLocker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FileLocker")
            .field("dir", &self.store.path())
            .finish_non_exhaustive()
    }
}
