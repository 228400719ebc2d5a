use std::{
    collections::VecDeque,
    ops::Range,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::runtime::Handle;

use super::{
    bell::Bell,
    blocking,
    directory::Directory,
    ledger::Ledger,
    lock_file::{LOCK_SUFFIX, LockFile, stem},
    retry_if_removed,
    sweep::Sweeper,
};
use crate::{
    failure::{Failure, Result},
    locked,
};

/// With the directory's, the ledger's and the bell's, a locker stays within 64 idle descriptors.
const MAX_IDLE: usize = 60;

/// All that a locker and its leases share.
pub(crate) struct Store {
    path: PathBuf,
    pub(super) poll_interval: Duration,
    pub(super) bell: Bell,
    sweeper: Sweeper,
    // The next two are locked only on the blocking pool.
    dir: Mutex<Arc<Directory>>,
    ledger: Mutex<Ledger>,
    /// Open, unlocked files, the last used at the back.
    idle: Mutex<VecDeque<Box<LockFile>>>,
}

impl Store {
    pub(crate) async fn open(path: &Path, poll_interval: Duration) -> Result<Arc<Self>> {
        let absolute = std::path::absolute(path).map_err(|error| Failure::new(path, error))?;
        let open = move || {
            let dir = Directory::open(&absolute, None)?;
            let ledger = Ledger::open(&dir, 0)?;
            dir.check_writable()?;
            Ok(Arc::new(Self {
                path: dir.opened.path.clone(),
                poll_interval,
                bell: Bell::default(),
                sweeper: Sweeper::start(&dir),
                dir: Mutex::new(Arc::new(dir)),
                ledger: Mutex::new(ledger),
                idle: Mutex::default(),
            }))
        };
        blocking(path, move || retry_if_removed(open)).await
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn lock_path(&self, name: &str) -> PathBuf {
        self.path.join(stem(name) + LOCK_SUFFIX)
    }

    /// The directory that the path leads to now. One that is new to us is checked as at `open`.
    fn dir(&self) -> Result<Arc<Directory>> {
        let mut dir = locked(&self.dir);
        if !dir.opened.in_place()? {
            let new = Directory::open(&self.path, Some(&dir))?;
            if new.opened.path != self.path {
                return Err(Failure::refused(
                    &self.path,
                    "it now leads through a symlink",
                ));
            }
            *dir = Arc::new(new);
            let stale = std::mem::take(&mut *locked(&self.idle));
            drop(stale);
        }
        Ok(Arc::clone(&dir))
    }

    pub(super) fn reserve(&self, wanted: u64) -> Result<Range<u64>> {
        locked(&self.ledger).reserve(|| self.dir(), wanted)
    }

    pub(super) fn open_file(self: &Arc<Self>, name: &Arc<str>) -> Result<Box<LockFile>> {
        let dir = self.dir()?;
        // Room is made early and on the side, so that neither this grant nor a release waits for it.
        if locked(&self.idle).len() >= MAX_IDLE - 4
            && let Ok(runtime) = Handle::try_current()
        {
            let store = Arc::clone(self);
            runtime.spawn_blocking(move || store.trim(MAX_IDLE / 2));
        }
        self.sweeper.count_file(&dir);
        LockFile::open(dir, name)
    }

    pub(super) fn unpark(&self, name: &str) -> Option<Box<LockFile>> {
        let mut idle = locked(&self.idle);
        let at = idle.iter().rposition(|file| *file.name == *name)?;
        idle.remove(at)
    }

    pub(super) fn park(&self, file: Box<LockFile>) {
        let mut idle = locked(&self.idle);
        idle.push_back(file);
        if idle.len() > MAX_IDLE {
            drop(idle);
            self.trim(MAX_IDLE);
        }
    }

    /// Closes and removes the files that have been idle for longest.
    fn trim(&self, keep: usize) {
        let oldest = || {
            let mut idle = locked(&self.idle);
            (idle.len() > keep).then(|| idle.pop_front())?
        };
        while let Some(file) = oldest() {
            file.remove_if_free();
        }
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        self.trim(0);
    }
}
