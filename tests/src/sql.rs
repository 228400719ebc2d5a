//! Lets one piece of test code drive every database.

use std::{sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use lock_sql::{Builder, MySqlLocker, PgLocker, SqliteLocker};
use sqlx::{AssertSqlSafe, Executor, MySql, Pool, Postgres, Row, Sqlite};

/// A database that lock-sql serves.
pub trait Db: sqlx::Database {
    /// Its locker's builder. `namespace` keeps tests apart where locks span the server.
    fn builder(pool: Pool<Self>, namespace: &str) -> Builder<Self>;

    /// Runs statements, and gives the first column of their rows. NULL is 0.
    fn run(conn: &mut Self::Connection, sql: String) -> BoxFuture<'_, sqlx::Result<Vec<i64>>>;
}

macro_rules! db {
    ($db:ty, |$pool:ident, $namespace:ident| $builder:expr) => {
        impl Db for $db {
            fn builder($pool: Pool<Self>, $namespace: &str) -> Builder<Self> {
                $builder
            }

            fn run(
                conn: &mut Self::Connection,
                sql: String,
            ) -> BoxFuture<'_, sqlx::Result<Vec<i64>>> {
                Box::pin(async {
                    let rows = conn.fetch_all(AssertSqlSafe(sql)).await?;
                    let first = |row: &Self::Row| row.try_get_unchecked::<Option<i64>, _>(0);
                    rows.iter()
                        .map(|row| Ok(first(row)?.unwrap_or(0)))
                        .collect()
                })
            }
        }
    };
}

db!(Postgres, |pool, _namespace| PgLocker::builder(pool));
db!(MySql, |pool, namespace| MySqlLocker::builder(pool)
    .namespace(namespace));
db!(Sqlite, |pool, _namespace| SqliteLocker::builder(pool));

/// A pool of at most `size` connections, which opens none until it is used.
pub fn pool<DB: Db>(url: &str, size: u32) -> Pool<DB> {
    let options = sqlx::pool::PoolOptions::new().max_connections(size);
    options
        .acquire_timeout(crate::PATIENCE)
        .connect_lazy(url)
        .unwrap()
}

/// A locker for whichever database `url` names.
///
/// # Errors
///
/// Those of `connect`.
pub async fn any_locker(
    url: &str,
    namespace: &str,
    timeout: Duration,
) -> lock_core::Result<Arc<dyn lock_core::MarkStore>> {
    async fn connect<DB: Db>(
        url: &str,
        namespace: &str,
        timeout: Duration,
    ) -> lock_core::Result<Arc<dyn lock_core::MarkStore>> {
        let builder = DB::builder(pool(url, 2), namespace).session_timeout(timeout);
        Ok(Arc::new(builder.connect().await?))
    }

    match url.split(':').next() {
        Some("postgres") => connect::<Postgres>(url, namespace, timeout).await,
        Some("mysql") => connect::<MySql>(url, namespace, timeout).await,
        _ => connect::<Sqlite>(url, namespace, timeout).await,
    }
}
