use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use lock_core::{Holder, LockError, Result, backend::FOREVER};

use crate::{FileLocker, holders, store::Store};

/// The settings of a [`FileLocker`], from [`FileLocker::builder`].
#[derive(Clone, Debug)]
#[must_use = "a builder does nothing until it is opened"]
pub struct FileLockerBuilder {
    dir: PathBuf,
    poll_interval: Option<Duration>,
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
        FileLockerBuilder {
            dir: dir.as_ref().to_owned(),
            poll_interval: None,
        }
    }
}

impl FileLockerBuilder {
    /// The longest that a waiter sleeps between looks at a lock that another process holds. On
    /// Linux, where a release wakes the next waiter, the default is 500 ms. Elsewhere it is 4 ms.
    pub fn poll_interval(mut self, interval: Duration) -> Self {
        self.poll_interval = Some(interval);
        self
    }

    /// Opens the locker, and creates its directory for this user alone if there is none.
    /// A dropped future may still create the directory, and leaves nothing open.
    ///
    /// # Errors
    ///
    /// [`LockError::Misconfigured`] for a zero poll interval; a path that is not a writable
    /// directory; `/tmp` itself or its like, or a directory that a stranger made there; a network
    /// file system; and a damaged or newer ledger.
    /// [`LockError::BackendFailed`] if the disk or the descriptors have run out, or the disk fails.
    pub async fn open(self) -> Result<FileLocker> {
        let Self { dir, poll_interval } = self;
        if let Some(zero) = poll_interval.filter(Duration::is_zero) {
            let cause = "a waiter must sleep between polls";
            return Err(LockError::misconfigured("poll_interval", zero, cause));
        }
        match Store::open(&dir, poll_interval.map(|longest| longest.min(FOREVER))).await {
            Ok(store) => Ok(FileLocker::new(store)),
            Err(failure) => Err(failure.into_open_error(&dir)),
        }
    }

    /// [`Inspect::holders`](lock_core::Inspect::holders) without a locker, for a tool that only
    /// looks. It creates nothing, and needs no right to write. Cancel safe.
    ///
    /// # Errors
    ///
    /// [`LockError::NameRejected`]. [`LockError::Unsupported`] where a holder could be hidden, and
    /// none is seen. [`LockError::BackendFailed`] if the directory cannot be searched.
    pub async fn holders(&self, name: &str) -> Result<Vec<Holder>> {
        holders::find(&self.dir, name).await
    }
}
