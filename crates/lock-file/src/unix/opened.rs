use std::{
    fs::File,
    io::{self, ErrorKind},
    os::fd::OwnedFd,
    path::PathBuf,
};

use rustix::{
    fs::{Stat, fstat, lstat},
    io::Errno,
};

use crate::failure::{Failure, Result};

/// An open file or directory, and the absolute path that once led to it.
pub(super) struct Opened {
    pub(super) file: File,
    pub(super) path: PathBuf,
    /// As it was when opened. The descriptor keeps its inode number from being reused.
    pub(super) stat: Stat,
}

impl Opened {
    pub(super) fn new(fd: OwnedFd, path: PathBuf) -> Result<Self> {
        let stat = fstat(&fd).map_err(|errno| Failure::new(&path, errno))?;
        let file = fd.into();
        Ok(Self { file, path, stat })
    }

    pub(super) fn failure(&self, cause: impl Into<io::Error>) -> Failure {
        Failure::new(&self.path, cause)
    }

    /// The failure that makes `retry_if_removed` start again.
    pub(super) fn removed(&self) -> Failure {
        self.failure(io::Error::new(ErrorKind::NotFound, "removed while in use"))
    }

    /// The file's size, if its path still leads to it.
    pub(super) fn size_in_place(&self) -> Result<Option<i64>> {
        match lstat(&self.path) {
            Ok(now) => {
                let same = (now.st_dev, now.st_ino) == (self.stat.st_dev, self.stat.st_ino);
                Ok(same.then_some(now.st_size))
            }
            Err(Errno::NOENT | Errno::NOTDIR) => Ok(None),
            Err(errno) => Err(self.failure(errno)),
        }
    }

    pub(super) fn in_place(&self) -> Result<bool> {
        Ok(self.size_in_place()?.is_some())
    }

    /// Takes the `flock`, unless another descriptor has it.
    pub(super) fn try_lock(&self) -> Result<bool> {
        match fs2::FileExt::try_lock_exclusive(&self.file) {
            Ok(()) => Ok(true),
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(false),
            Err(error) => Err(self.failure(error)),
        }
    }

    /// Closing is not enough: a child shares the descriptor between its `fork` and its `exec`.
    pub(super) fn unlock(&self) -> Result<()> {
        fs2::FileExt::unlock(&self.file).map_err(|error| self.failure(error))
    }

    pub(super) fn sync(&self) -> Result<()> {
        self.file.sync_all().map_err(|error| self.failure(error))
    }
}
