use std::{
    os::{fd::OwnedFd, unix::fs::FileExt},
    path::PathBuf,
};

use rustix::{
    fs::{Stat, Timespec, Timestamps, UTIME_NOW, fstat, futimens, lstat},
    io::Errno,
};

use crate::{
    failure::{Failure, Result},
    os::OpenFile,
};

impl OpenFile {
    pub(crate) const READERS_CAN_WRITE: bool = true;

    pub(super) fn new(fd: OwnedFd, path: PathBuf) -> Result<Self> {
        let stat = fstat(&fd).map_err(|errno| Failure::new(&path, errno))?;
        let file = fd.into();
        Ok(Self { file, path, stat })
    }

    pub(super) fn is(&self, other: &Stat) -> bool {
        (other.st_dev, other.st_ino) == (self.stat.st_dev, self.stat.st_ino)
    }

    pub(super) fn stat_in_place(&self) -> Result<Option<Stat>> {
        match lstat(&self.path) {
            Ok(now) => Ok(self.is(&now).then_some(now)),
            Err(Errno::NOENT | Errno::NOTDIR) => Ok(None),
            Err(errno) => Err(self.failure(errno)),
        }
    }

    /// The file's size, if its path still leads to it.
    pub(crate) fn size_in_place(&self) -> Result<Option<u64>> {
        Ok(self.stat_in_place()?.map(|stat| stat.st_size as u64))
    }

    pub(crate) fn read_start(&self, bytes: &mut [u8]) -> Result<usize> {
        self.file.read_at(bytes, 0).map_err(|e| self.failure(e))
    }

    pub(crate) fn write_start(&self, bytes: &[u8]) -> Result<()> {
        (self.file.write_all_at(bytes, 0)).map_err(|e| self.failure(e))
    }

    /// Touches the file, since an unlock alone gives inotify nothing to report.
    pub(crate) fn wake_watchers(&self) {
        let now = Timespec {
            tv_sec: 0,
            tv_nsec: UTIME_NOW,
        };
        let times = Timestamps {
            last_access: now,
            last_modification: now,
        };
        let _ = futimens(&self.file, &times);
    }
}
