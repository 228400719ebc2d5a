use std::{
    fmt,
    path::{Path, PathBuf},
    sync::Arc,
};

use async_trait::async_trait;
use lock_core::{
    Lease, LockError, Locker, Result,
    backend::{Stopwatch, check_name},
};
use lock_local::NameQueue;

use crate::{EVENTS, FileLease, FileLockerBuilder, acquire, store::Store};

/// Named locks for all the processes that open one directory. Clones share their queues and files.
///
/// A lease never expires. The kernel frees it when its process dies, and a holder that hangs keeps
/// its waiters waiting. The runtimes that use a locker need their timers enabled.
#[derive(Clone)]
pub struct FileLocker {
    queue: NameQueue,
    store: Arc<Store>,
}

impl FileLocker {
    /// Opens a locker on `dir` with the default settings.
    ///
    /// # Errors
    ///
    /// As [`FileLockerBuilder::open`], and as cancel safe.
    pub async fn open(dir: impl AsRef<Path>) -> Result<Self> {
        Self::builder(dir).open().await
    }

    /// Starts on a locker with other settings.
    pub fn builder(dir: impl AsRef<Path>) -> FileLockerBuilder {
        FileLockerBuilder::new(dir.as_ref().to_owned())
    }

    pub(crate) fn new(store: Arc<Store>) -> Self {
        let queue = NameQueue::default();
        Self { queue, store }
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
        match acquire::wait_for(&self.store, name, waiting).await {
            Ok(grant) => Ok(FileLease::new(grant, turn, wait.elapsed())),
            Err(failure) => Err(LockError::backend_failed("acquire", name, failure)),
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
            // Whoever has the turn may itself be asking a file system that cannot answer.
            drop(self.store.steps.enter(name, || ()).await?);
            return Ok(None);
        };
        match acquire::try_for(&self.store, name).await {
            Ok(grant) => Ok(grant.map(|grant| FileLease::new(grant, turn, wait.elapsed()))),
            Err(failure) => Err(LockError::backend_failed("try_acquire", name, failure)),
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

impl fmt::Debug for FileLocker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FileLocker")
            .field("dir", &self.store.path())
            .finish_non_exhaustive()
    }
}
