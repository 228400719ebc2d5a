//! lock-sql on real servers and on SQLite. Each case is written once, over [`env::Env`].

/// Makes a test of each case, for each database: `on!(servers: a, b)` or `on!(all: a, b)`.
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
        on!(@ #[ignore = "needs MariaDB"] mariadb, MySql, Some(lock_tests::Kind::MariaDb), $($case),+);
        on!(@ #[ignore = "needs MySQL"] mysql, MySql, Some(lock_tests::Kind::MySql), $($case),+);
    };
    (postgres: $($case:ident),+ $(,)?) => {
        on!(@ #[ignore = "needs PostgreSQL"] postgres, Postgres, Some(lock_tests::Kind::Postgres), $($case),+);
    };
    (sqlite: $($case:ident),+ $(,)?) => {
        on!(@ #[cfg(unix)] sqlite, Sqlite, None, $($case),+);
    };
    (@ #[$attr:meta] $module:ident, $db:ident, $kind:expr, $($case:ident),+) => {
        mod $module {
            $(
                #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
                #[$attr]
                async fn $case() {
                    let case = super::$case(crate::env::Env::<sqlx::$db>::new($kind).await);
                    tokio::time::timeout(3 * lock_tests::PATIENCE, case).await.expect("the case hangs");
                }
            )+
        }
    };
}

mod advisory;
mod cancellation;
mod connect;
mod contract;
mod env;
mod fences;
mod fencing;
mod get_lock;
mod leases;
mod losses;
mod rows;
mod sessions;
mod sqlite;
mod transactions;
