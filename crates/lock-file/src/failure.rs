use std::{
    io::{self, ErrorKind},
    path::PathBuf,
};

use lock_core::Cause;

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

    pub(crate) fn kind(&self) -> ErrorKind {
        self.source.kind()
    }

    /// Whether somebody has to change the set-up, as opposed to a resource having run out or failed.
    pub(crate) fn is_misconfiguration(&self) -> bool {
        matches!(
            self.kind(),
            ErrorKind::AlreadyExists
                | ErrorKind::InvalidData
                | ErrorKind::InvalidFilename
                | ErrorKind::InvalidInput
                | ErrorKind::NotADirectory
                | ErrorKind::NotFound
                | ErrorKind::PermissionDenied
                | ErrorKind::ReadOnlyFilesystem
        )
    }
}

impl From<Failure> for Cause {
    fn from(Failure { path, source }: Failure) -> Self {
        Self::from(source).context(format_args!("{path:?}"))
    }
}
