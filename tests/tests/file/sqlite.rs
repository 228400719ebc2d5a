//! SQLite's named locks, which are lock files beside the database.

use lock_core::{Fence, Lease};
use lock_sql::SqliteLocker;
use lock_tests::{child::Child, sql::pool};
use tokio::process::Command;

use crate::support::*;

pub(crate) const SQL_WORKER: &str = env!("CARGO_BIN_EXE_sql-worker");

impl Sandbox {
    pub(crate) fn sqlite_url(&self) -> String {
        // Without the prefix of a canonical Windows path, whose `?` would start the query.
        let root = self.root.to_str().unwrap().trim_start_matches(r"\\?\");
        format!("sqlite:{root}/app.db?mode=rwc")
    }

    pub(crate) async fn sqlite_locker(&self) -> SqliteLocker {
        SqliteLocker::connect(pool(&self.sqlite_url(), 2))
            .await
            .unwrap()
    }
}

pub(crate) fn sql_worker(
    program: impl AsRef<std::ffi::OsStr>,
    url: &str,
    namespace: &str,
) -> Child {
    Child::spawn(Command::new(program).args([url, namespace, "60000"]))
}

#[tokio::test]
async fn processes_exclude_each_other_and_a_killed_holder_makes_way() {
    let mut sandbox = Sandbox::new();
    let (locks, mut last) = (sandbox.sqlite_locker().await, None);
    for name in ["job", "CON", "job"] {
        let mut holder = sql_worker(SQL_WORKER, &sandbox.sqlite_url(), "");
        let held: Fence = holder
            .ask(&format!("acquire {name}"))
            .await
            .parse()
            .unwrap();
        assert!(Some(held) > last);
        assert!(locks.try_acquire(name).await.unwrap().is_none());
        holder.kill().await;
        last = Some(soon(locks.acquire(name)).await.unwrap().fence());
        assert!(last > Some(held));
    }
    drop(locks);
    sandbox.dir = sandbox.root.join("app.db-locks");
    eventually(|| leftovers(&sandbox).is_empty()).await;
}

/// On Unix, the tests of lock-sql run the suite.
#[cfg(windows)]
mod contract {
    use super::*;

    struct Database(Sandbox);

    impl lock_testkit::Fixture for Database {
        const HAS_DEADLINE: bool = false;

        async fn create(_: std::time::Duration) -> Self {
            Self(Sandbox::new())
        }

        async fn locker(&self) -> impl lock_core::Locker + 'static {
            self.0.sqlite_locker().await
        }
    }

    impl lock_testkit::Inspects for Database {
        type Inspector = SqliteLocker;

        async fn inspector(&self) -> SqliteLocker {
            self.0.sqlite_locker().await
        }

        fn sees_everyone(&self) -> bool {
            false
        }
    }

    lock_testkit::suite! { mod file for Database: inspect, shared_inspect }
}
