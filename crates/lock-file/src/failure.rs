use std::{
    io::{self, ErrorKind},
    path::{Path, PathBuf},
};

use lock_core::{Cause, LockError};

pub(crate) type Result<T> = std::result::Result<T, Failure>;

/// What went wrong, and at which path.
#[derive(Debug)]
pub(crate) struct Failure {
    path: PathBuf,
    source: io::Error,
}

impl Failure {
    #[cold]
    pub(crate) fn new(path: impl Into<PathBuf>, source: impl Into<io::Error>) -> Self {
        Self {
            path: path.into(),
            source: source.into(),
        }
    }

    /// What is at `path` can be reached, but must not be used.
    pub(crate) fn refused(path: impl Into<PathBuf>, why: impl Into<String>) -> Self {
        Self::new(path, io::Error::new(ErrorKind::InvalidData, why.into()))
    }

    /// The failure that makes [`retry_if_removed`] start again.
    pub(crate) fn removed(path: impl Into<PathBuf>) -> Self {
        Self::new(
            path,
            io::Error::new(ErrorKind::NotFound, "removed while in use"),
        )
    }

    /// Blames `path` instead, where the user would learn nothing from the name of a draft.
    pub(crate) fn at(self, path: impl Into<PathBuf>) -> Self {
        Self::new(path, self.source)
    }

    pub(crate) fn kind(&self) -> ErrorKind {
        self.source.kind()
    }

    /// Whether somebody has to change the set-up, as opposed to a resource having run out or failed.
    fn is_permanent(&self) -> bool {
        matches!(
            self.kind(),
            ErrorKind::AlreadyExists
                | ErrorKind::InvalidData
                | ErrorKind::InvalidFilename
                | ErrorKind::InvalidInput
                | ErrorKind::NotADirectory
                | ErrorKind::PermissionDenied
                | ErrorKind::ReadOnlyFilesystem
        )
    }

    /// The error of opening a locker on `dir`.
    pub(crate) fn into_open_error(self, dir: &Path) -> LockError {
        if !self.is_permanent() && self.kind() != ErrorKind::NotFound {
            return LockError::backend_failed("open", None, self);
        }
        let option = if self.path.ends_with(dir) {
            "directory"
        } else {
            "path"
        };
        LockError::misconfigured(option, self.path, self.source)
    }
}

impl From<Failure> for Cause {
    fn from(failure: Failure) -> Self {
        let permanent = failure.is_permanent();
        let cause = Self::from(failure.source).context(format_args!("{:?}", failure.path));
        if permanent { cause.permanent() } else { cause }
    }
}

/// Starts `work` again when a file vanishes under it, as clean-ups and wipes make them do.
pub(crate) fn retry_if_removed<T>(mut work: impl FnMut() -> Result<T>) -> Result<T> {
    for _ in 0..100 {
        match work() {
            Err(failure) if failure.kind() == ErrorKind::NotFound => {}
            done => return done,
        }
    }
    work()
}
