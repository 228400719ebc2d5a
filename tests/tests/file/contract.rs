use std::{fs, path::PathBuf, time::Duration};

use lock_core::{Locker, MarkStore, SharedLocker};
use lock_file::FileLocker;
use lock_testkit::{Counts, Fails, Fixture, Inspects, KeepsMarks, Shares, suite};

use crate::support::{Sandbox, entries, sees_every_lock};

struct Files {
    paths: FileLocker,
    sandbox: Sandbox,
}

impl Files {
    fn path(&self, name: &str) -> PathBuf {
        self.paths.lock_path(name).unwrap()
    }
}

impl Fixture for Files {
    const HAS_DEADLINE: bool = false;

    async fn create(_: Duration) -> Self {
        let sandbox = Sandbox::new();
        let paths = sandbox.locker().await;
        Self { paths, sandbox }
    }

    async fn locker(&self) -> impl Locker + 'static {
        self.sandbox.locker().await
    }
}

#[cfg(unix)]
impl lock_testkit::Loses for Files {
    async fn lose(&self, name: &str) {
        fs::remove_file(self.path(name)).unwrap();
    }
}

impl Fails for Files {
    async fn fail(&self, name: &str) {
        fs::create_dir(self.path(name)).unwrap();
    }

    async fn recover(&self, name: &str) {
        fs::remove_dir(self.path(name)).unwrap();
    }
}

impl Shares for Files {
    async fn shared_locker(&self) -> impl SharedLocker + 'static {
        self.sandbox.locker().await
    }
}

impl KeepsMarks for Files {
    async fn mark_store(&self) -> impl MarkStore + 'static {
        self.sandbox.locker().await
    }
}

impl Inspects for Files {
    type Inspector = FileLocker;

    async fn inspector(&self) -> FileLocker {
        self.sandbox.locker().await
    }

    fn sees_everyone(&self) -> bool {
        sees_every_lock()
    }
}

impl Counts for Files {
    const IDLE_ENTRIES: usize = 2 * 64;

    async fn entries(&self) -> usize {
        entries(&self.sandbox.dir).len()
    }
}

#[cfg(unix)]
suite! {
    mod files for Files:
    loss, failure, leftovers, shared, shared_loss, marks, marks_loss, inspect, shared_inspect
}
// Windows lets nobody take a lock file from its holder.
#[cfg(windows)]
suite! { mod files for Files: failure, leftovers, shared, marks, inspect, shared_inspect }
