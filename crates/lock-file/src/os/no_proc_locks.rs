//! Other systems show a file's lock only to one who tries it, which would get in others' way.

use std::{
    io::{self, ErrorKind},
    path::Path,
};

use lock_core::Holder;

/// The error is `Unsupported` if there is a file, which somebody may have locked.
pub(crate) fn holders(path: &Path) -> io::Result<Vec<Holder>> {
    match path.symlink_metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        Err(error) => Err(error),
        Ok(_) => Err(io::Error::new(
            ErrorKind::Unsupported,
            "only Linux shows who has locked a file",
        )),
    }
}
