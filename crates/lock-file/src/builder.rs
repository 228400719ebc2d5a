use std::{path::PathBuf, time::Duration};

use lock_core::{LockError, Result, backend::FOREVER};

use crate::{FileLocker, sys::Store};

/// The settings of a [`FileLocker`], from [`FileLocker::builder`].
#[derive(Clone, Debug)]
#[must_use = "a builder does nothing until it is opened"]
pub struct FileLockerBuilder {
    dir: PathBuf,
    poll_interval: Duration,
}

impl FileLockerBuilder {
    pub(crate) fn new(dir: PathBuf) -> Self {
        Self {
            dir,
            poll_interval: Duration::from_millis(10),
        }
    }

    /// The longest that a waiter sleeps between looks at a lock that another process holds. The
    /// default is 10 ms. On Linux, a release also wakes the waiter that is next in line.
    pub fn poll_interval(mut self, interval: Duration) -> Self {
        self.poll_interval = interval;
        self
    }

    /// Opens the locker, and creates its directory for this user alone if there is none.
    /// A dropped future may still create the directory, and leaves nothing open.
    ///
    /// # Errors
    ///
    /// [`LockError::Misconfigured`] for a zero poll interval; a path that is not a writable
    /// directory; one where any account could replace the files; a network file system; a damaged
    /// or newer ledger; and on platforms other than Unix.
    /// [`LockError::BackendFailed`] if the disk or the descriptors have run out, or the disk fails.
    pub async fn open(self) -> Result<FileLocker> {
        let Self { dir, poll_interval } = self;
        if poll_interval.is_zero() {
            let cause = "a waiter must sleep between polls";
            let error = LockError::misconfigured("poll_interval", poll_interval, cause);
            return Err(error);
        }
        match Store::open(&dir, poll_interval.min(FOREVER)).await {
            Ok(store) => Ok(FileLocker::new(store)),
            Err(failure) if failure.is_misconfiguration() => {
                Err(LockError::misconfigured("directory", dir, failure))
            }
            Err(failure) => Err(LockError::backend_failed("open", None, failure)),
        }
    }
}
