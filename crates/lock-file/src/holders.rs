//! Who holds a name in a lock directory.

use std::{io::ErrorKind, path::Path};

use lock_core::{Holder, LockError, Result, backend::check_name};

use crate::{failure::Failure, names::EntryNames, os, store::blocking};

pub(crate) async fn find(dir: &Path, name: &str) -> Result<Vec<Holder>> {
    check_name(name)?;
    let path = dir.join(EntryNames::of(name).lock);
    let look = move || os::holders(&path).map_err(|error| Failure::new(&path, error));
    blocking(dir, look)
        .await
        .map_err(|failure| match failure.kind() {
            ErrorKind::Unsupported => LockError::Unsupported {
                operation: "holders",
                source: failure.into(),
            },
            _ => LockError::backend_failed("holders", name, failure),
        })
}
