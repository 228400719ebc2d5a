//! Where the locks of one SQLite database are, and what a process's lockers on it share.

use std::{
    collections::{BTreeMap, HashMap},
    io,
    path::PathBuf,
    sync::{Arc, Mutex, Weak},
};

use lock_core::{LockError, Locker, Result};
use lock_file::FileLocker;
use lock_local::LocalLocker;

use crate::sync::lock;

pub(super) struct Location {
    /// Unused where there are lock files.
    in_process: LocalLocker,
    /// For each name held by a scope that is waiting, the name that it waits for.
    blocked: Mutex<HashMap<String, Arc<str>>>,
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
    pub(super) fn in_memory(id: i64) -> (Arc<Self>, Box<dyn Locker>) {
        Self::in_process(Address::Memory(id))
    }

    pub(super) async fn beside(
        file: PathBuf,
        in_process_only: bool,
    ) -> Result<(Arc<Self>, Box<dyn Locker>)> {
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

    fn in_process(address: Address) -> (Arc<Self>, Box<dyn Locker>) {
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
            blocked: Mutex::default(),
        });
        locations.retain(|_, location| location.strong_count() > 0);
        locations.insert(address, Arc::downgrade(&location));
        location
    }

    /// Records that the scope with `held` waits for `wanted`, unless that closes a cycle.
    pub(super) fn block<'a>(&'a self, held: Vec<String>, wanted: &str) -> Result<Blocked<'a>> {
        let mut blocked = lock(&self.blocked);
        let chain =
            std::iter::successors(Some(wanted), |name| blocked.get(*name).map(|next| &**next));
        if chain
            .take(blocked.len() + 1)
            .any(|name| held.iter().any(|lock| lock == name))
        {
            return Err(LockError::Deadlock {
                name: wanted.to_owned(),
                source: "its holder waits for a lock of this scope".into(),
            });
        }
        let wanted = Arc::from(wanted);
        blocked.extend(held.iter().map(|lock| (lock.clone(), Arc::clone(&wanted))));
        Ok(Blocked {
            location: self,
            held,
        })
    }
}

pub(super) struct Blocked<'a> {
    location: &'a Location,
    held: Vec<String>,
}

impl Drop for Blocked<'_> {
    fn drop(&mut self) {
        let mut blocked = lock(&self.location.blocked);
        for lock in &self.held {
            blocked.remove(lock);
        }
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
