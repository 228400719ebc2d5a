use std::{fs::File, io, path::PathBuf};

use fs2::FileExt;

use crate::failure::{Failure, Result};

pub(crate) use lock_core::Mode;

/// An open file, and the absolute path that once led to it.
pub(crate) struct OpenFile {
    pub(super) file: File,
    pub(crate) path: PathBuf,
    /// As it was when opened. The descriptor keeps its inode number from being reused.
    #[cfg(unix)]
    pub(super) stat: rustix::fs::Stat,
}

impl OpenFile {
    /// The size of a lock file or marker that is locked only to be removed.
    pub(crate) const BEING_REMOVED: u64 = 1;

    pub(super) fn failure(&self, cause: impl Into<io::Error>) -> Failure {
        Failure::new(&self.path, cause)
    }

    /// Whether the path still leads to this file.
    pub(crate) fn in_place(&self) -> Result<bool> {
        Ok(self.size_in_place()?.is_some())
    }

    /// Takes the lock, unless another descriptor has it. This one must not: Windows would refuse.
    pub(crate) fn try_lock(&self) -> Result<bool> {
        self.try_lock_as(Mode::Exclusive)
    }

    pub(crate) fn try_lock_as(&self, mode: Mode) -> Result<bool> {
        self.was_free(match mode {
            Mode::Exclusive => FileExt::try_lock_exclusive(&self.file),
            Mode::Shared => FileExt::try_lock_shared(&self.file),
        })
    }

    /// Whether another descriptor has the lock. Those who ask at once do not mislead each other.
    pub(crate) fn is_locked(&self) -> Result<bool> {
        let free = self.try_lock_as(Mode::Shared)?;
        if free {
            self.unlock()?;
        }
        Ok(!free)
    }

    fn was_free(&self, locked: io::Result<()>) -> Result<bool> {
        match locked {
            Ok(()) => Ok(true),
            Err(error) if error.raw_os_error() == fs2::lock_contended_error().raw_os_error() => {
                Ok(false)
            }
            Err(error) => Err(self.failure(error)),
        }
    }

    /// Closing is not enough: a child shares the descriptor between its `fork` and its `exec`, and
    /// Windows frees the locks of a closed file when it gets to it.
    pub(crate) fn unlock(&self) -> Result<()> {
        FileExt::unlock(&self.file).map_err(|error| self.failure(error))
    }

    pub(crate) fn truncate(&self) -> Result<()> {
        self.file.set_len(0).map_err(|error| self.failure(error))
    }

    pub(crate) fn sync(&self) -> Result<()> {
        self.file.sync_all().map_err(|error| self.failure(error))
    }
}
