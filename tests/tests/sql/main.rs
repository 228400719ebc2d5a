//! lock-sql on real servers and on SQLite. Each case is written once, over [`env::Env`].

/// Makes a test of each case, for each database: `on!(servers: a, b)` or `on!(all: a, b)`.
/// Neither includes `pgbouncer`, which is PostgreSQL behind a pooler in transaction mode.
macro_rules! on {
    (all: $($case:ident),+ $(,)?) => {
        mod all {
            use super::*;
            on!(servers: $($case),+);
            on!(sqlite: $($case),+);
        }
    };
    (servers: $($case:ident),+ $(,)?) => {
        on!(postgres: $($case),+);
        on!(mysql: $($case),+);
    };
    (mysql: $($case:ident),+ $(,)?) => {
        on!(mariadb: $($case),+);
        on!(@ #[ignore = "needs MySQL"] mysql, MySql, new(Some(lock_tests::Kind::MySql)), $($case),+);
    };
    (mariadb: $($case:ident),+ $(,)?) => {
        on!(@ #[ignore = "needs MariaDB"] mariadb, MySql, new(Some(lock_tests::Kind::MariaDb)), $($case),+);
    };
    (pgbouncer: $($case:ident),+ $(,)?) => {
        on!(@ #[ignore = "needs PgBouncer"] pgbouncer, Postgres, behind_pgbouncer(), $($case),+);
    };
    (postgres: $($case:ident),+ $(,)?) => {
        on!(@ #[ignore = "needs PostgreSQL"] postgres, Postgres, new(Some(lock_tests::Kind::Postgres)), $($case),+);
    };
    (sqlite: $($case:ident),+ $(,)?) => {
        on!(@ #[cfg(unix)] sqlite, Sqlite, new(None), $($case),+);
    };
    (@ #[$attr:meta] $module:ident, $db:ident, $new:ident $arguments:tt, $($case:ident),+) => {
        mod $module {
            $(
                #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
                #[$attr]
                async fn $case() {
                    let case = super::$case(crate::env::Env::<sqlx::$db>::$new $arguments.await);
                    tokio::time::timeout(3 * lock_tests::PATIENCE, case).await.expect("the case hangs");
                }
            )+
        }
    };
}

mod advisory;
mod cancellation;
mod closing;
mod connect;
mod contract;
mod env;
mod fences;
mod fencing;
mod get_lock;
mod holders;
mod leases;
mod losses;
mod maintenance;
mod once_per;
mod own_transactions;
mod pooler;
mod prepared;
mod queue;
mod room;
mod rows;
mod runtimes;
mod schemas;
mod sessions;
mod settings;
mod shared;
mod silence;
mod sqlite;
mod standstills;
mod transactions;
