use std::{
    io,
    ops::Range,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::Duration,
};

use lock_local::NameQueue;
use tokio::runtime::Handle;

use crate::{
    cleanup::{IdleFiles, Sweeper},
    failure::{Failure, Result, retry_if_removed},
    fences::Ledger,
    lock_file::LockFile,
    locked, marks,
    names::{self, EntryNames},
    os::{Dir, Watcher},
};

/// All that a locker and its leases share.
pub(crate) struct Store {
    path: PathBuf,
    pub(crate) poll_interval: Option<Duration>,
    pub(crate) watcher: Watcher,
    pub(crate) idle: IdleFiles,
    /// A name's turn here lasts as long as a step for it on the blocking pool, wanted or not.
    pub(crate) steps: NameQueue,
    sweeper: Sweeper,
    // The next two are locked only on the blocking pool.
    dir: Mutex<Arc<Dir>>,
    ledger: Mutex<Ledger>,
}

impl Store {
    pub(crate) async fn open(path: &Path, poll_interval: Option<Duration>) -> Result<Arc<Self>> {
        let absolute = std::path::absolute(path).map_err(|error| Failure::new(path, error))?;
        let open = move || {
            let dir = Dir::open(&absolute, None)?;
            let probe = dir.create_file(&names::draft());
            dir.remove(probe.map_err(|failure| failure.at(dir.path()))?);
            let ledger = Ledger::open(&dir, 0)?;
            marks::update_permissions(&dir)?;
            Ok(Arc::new(Self {
                path: dir.path().to_owned(),
                poll_interval,
                watcher: Watcher::default(),
                idle: IdleFiles::default(),
                steps: NameQueue::default(),
                sweeper: Sweeper::start(&dir),
                dir: Mutex::new(Arc::new(dir)),
                ledger: Mutex::new(ledger),
            }))
        };
        blocking(path, move || retry_if_removed(open)).await
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn lock_path(&self, name: &str) -> PathBuf {
        self.path.join(EntryNames::of(name).lock)
    }

    /// The directory that the path leads to now. One that is new to us is checked as at `open`.
    pub(crate) fn dir(&self) -> Result<Arc<Dir>> {
        let known = Arc::clone(&locked(&self.dir));
        if known.in_place()? {
            return Ok(known);
        }
        let mut dir = locked(&self.dir);
        if !dir.in_place()? {
            let new = Dir::open(&self.path, Some(&dir))?;
            if new.path() != self.path {
                return Err(Failure::refused(
                    &self.path,
                    "it now leads through a symlink",
                ));
            }
            *dir = Arc::new(new);
            self.idle.forget();
        }
        Ok(Arc::clone(&dir))
    }

    pub(crate) fn reserve(&self, wanted: u64) -> Result<Range<u64>> {
        locked(&self.ledger).reserve(|| self.dir(), wanted)
    }

    pub(crate) fn open_file(self: &Arc<Self>, name: &Arc<str>) -> Result<Box<LockFile>> {
        let dir = self.dir()?;
        // Room is made early and on the side, so that neither this grant nor a release waits for it.
        if self.idle.is_nearly_full()
            && let Ok(runtime) = Handle::try_current()
        {
            let store = Arc::clone(self);
            runtime.spawn_blocking(move || store.idle.make_room());
        }
        self.sweeper.count_file(&dir);
        LockFile::open(dir, name)
    }
}

/// Starts `work` at once on the blocking pool, where it finishes even if the future is dropped.
pub(crate) fn blocking<T: Send + 'static>(
    path: &Path,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> impl Future<Output = Result<T>> {
    let started = Handle::try_current().map(|runtime| runtime.spawn_blocking(work));
    async move {
        let done = started
            .map_err(|e| Failure::new(path, io::Error::other(e)))?
            .await;
        done.map_err(|error| Failure::new(path, error))?
    }
}
