//! Where the locks of one SQLite database are, and what a process's lockers on it share.

use std::{
    collections::BTreeMap,
    io,
    path::PathBuf,
    sync::{Arc, Mutex, Weak},
};

use lock_core::{Inspect, LockError, Result, SharedLocker};
use lock_file::FileLocker;
use lock_local::LocalLocker;

use super::deadlocks::Waits;
use crate::sync::lock;

/// The file or local locker that has a database's locks.
pub(super) trait Backing: SharedLocker + Inspect {}

impl<L: SharedLocker + Inspect> Backing for L {}

pub(super) struct Location {
    /// Unused where there are lock files.
    in_process: LocalLocker,
    pub(super) waits: Waits,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Address {
    /// The number that the database itself has stored.
    Memory(i64),
    Process(PathBuf),
    Files(PathBuf),
}

static LOCATIONS: Mutex<BTreeMap<Address, Weak<Location>>> = Mutex::new(BTreeMap::new());

impl Location {
    /// The location and the locks of a database that has no file.
    pub(super) fn in_memory(id: i64) -> (Arc<Self>, Box<dyn Backing>) {
        Self::in_process(Address::Memory(id))
    }

    pub(super) async fn beside(
        file: PathBuf,
        in_process_only: bool,
    ) -> Result<(Arc<Self>, Box<dyn Backing>)> {
        let resolving = file.clone();
        let resolved = tokio::task::spawn_blocking(|| only_path(resolving)).await;
        let resolved = resolved.unwrap_or_else(|cause| Err(cause.into()));
        let file =
            resolved.map_err(|cause| LockError::misconfigured("the database", file, cause))?;
        if in_process_only {
            return Ok(Self::in_process(Address::Process(file)));
        }
        let mut directory = file.clone().into_os_string();
        directory.push("-locks");
        let locker = FileLocker::open(directory).await?;
        Ok((Self::at(Address::Files(file)), Box::new(locker)))
    }

    fn in_process(address: Address) -> (Arc<Self>, Box<dyn Backing>) {
        let location = Self::at(address);
        let locker = Box::new(location.in_process.clone());
        (location, locker)
    }

    fn at(address: Address) -> Arc<Self> {
        let mut locations = lock(&LOCATIONS);
        if let Some(location) = locations.get(&address).and_then(Weak::upgrade) {
            return location;
        }
        let location = Arc::new(Self {
            in_process: LocalLocker::without_expiry(),
            waits: Waits::default(),
        });
        locations.retain(|_, location| location.strong_count() > 0);
        locations.insert(address, Arc::downgrade(&location));
        location
    }
}

/// The one path of a database file. It never opens the file: closing any descriptor of it would
/// drop the locks that SQLite has on it.
fn only_path(file: PathBuf) -> io::Result<PathBuf> {
    let file = file.canonicalize()?;
    #[cfg(unix)]
    if std::os::unix::fs::MetadataExt::nlink(&file.metadata()?) > 1 {
        return Err(io::Error::other(
            "it has hard links, and each would have locks of its own",
        ));
    }
    Ok(file)
}
