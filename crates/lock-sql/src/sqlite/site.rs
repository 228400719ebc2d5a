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

use crate::{engine::ScopeLock, lock};

pub(super) struct Site {
    /// Unused where there are lock files.
    in_process: LocalLocker,
    /// For each name held by a scope that is waiting, the name that it waits for.
    blocked: Mutex<HashMap<String, Arc<str>>>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Address {
    Memory(PathBuf),
    Process(PathBuf),
    Files(PathBuf),
}

static SITES: Mutex<BTreeMap<Address, Weak<Site>>> = Mutex::new(BTreeMap::new());

impl Site {
    /// The site and the locks of a database that has no file.
    pub(super) fn in_memory(name: PathBuf) -> (Arc<Self>, Box<dyn Locker>) {
        Self::in_process(Address::Memory(name))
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
        let site = Self::at(address);
        let locker = Box::new(site.in_process.clone());
        (site, locker)
    }

    fn at(address: Address) -> Arc<Self> {
        let mut sites = lock(&SITES);
        if let Some(site) = sites.get(&address).and_then(Weak::upgrade) {
            return site;
        }
        let site = Arc::new(Self {
            in_process: LocalLocker::without_expiry(),
            blocked: Mutex::default(),
        });
        sites.retain(|_, site| site.strong_count() > 0);
        sites.insert(address, Arc::downgrade(&site));
        site
    }

    /// Records that the scope with `held` waits for `wanted`, unless that closes a cycle.
    pub(super) fn block<'a>(&'a self, held: &'a [ScopeLock], wanted: &str) -> Result<Blocked<'a>> {
        let mut blocked = lock(&self.blocked);
        let chain =
            std::iter::successors(Some(wanted), |name| blocked.get(*name).map(|next| &**next));
        if chain
            .take(blocked.len() + 1)
            .any(|name| held.iter().any(|lock| lock.name == name))
        {
            return Err(LockError::Deadlock {
                name: wanted.to_owned(),
                source: "its holder waits for a lock of this scope".into(),
            });
        }
        let wanted = Arc::from(wanted);
        blocked.extend(
            held.iter()
                .map(|lock| (lock.name.clone(), Arc::clone(&wanted))),
        );
        Ok(Blocked { site: self, held })
    }
}

pub(super) struct Blocked<'a> {
    site: &'a Site,
    held: &'a [ScopeLock],
}

impl Drop for Blocked<'_> {
    fn drop(&mut self) {
        let mut blocked = lock(&self.site.blocked);
        for lock in self.held {
            blocked.remove(&lock.name);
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
