use std::{fs, path::PathBuf, time::Duration};

use lock_core::Locker;
use lock_file::FileLocker;
use lock_testkit::{Counts, Fails, Fixture, Loses, suite};

use crate::support::{Site, entries};

struct Files {
    paths: FileLocker,
    site: Site,
}

impl Files {
    fn path(&self, name: &str) -> PathBuf {
        self.paths.lock_path(name).unwrap()
    }
}

impl Fixture for Files {
    const HAS_DEADLINE: bool = false;

    async fn create(_: Duration) -> Self {
        let site = Site::new();
        let paths = site.locker().await;
        Self { paths, site }
    }

    async fn locker(&self) -> impl Locker + 'static {
        self.site.locker().await
    }
}

impl Loses for Files {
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

impl Counts for Files {
    const IDLE_ENTRIES: usize = 2 * 64;

    async fn entries(&self) -> usize {
        entries(&self.site.dir).len()
    }
}

suite! { mod files for Files: loss, failure, leftovers }
