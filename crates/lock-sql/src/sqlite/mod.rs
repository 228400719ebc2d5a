//! SQLite has no named locks, so they are kept beside the database: in files, or in the process.

mod lease;
mod site;

use std::sync::Arc;

use async_trait::async_trait;
use futures_util::{TryFutureExt, future::BoxFuture};
use lease::SqliteLease;
use lock_core::{
    Lease, LockError, Locker, LockerExt, Result,
    backend::{Events, Stopwatch},
};
use site::Site;
use sqlx::{
    Connection, Executor, SqlSafeStr, SqlStr, Sqlite, SqliteConnection, SqlitePool,
    pool::PoolConnection, query_scalar,
};
use tokio::time::timeout;

use crate::{
    Builder, Error, Isolation, SqlLocker,
    builder::Options,
    engine::{Dialect, Engine, LockFailure, PATIENCE, ScopeLock, Slots, Want, foreign_format},
};

const SCHEMA: &str = include_str!("schema.sql");

/// Named locks for all who open one SQLite database on one machine. They are lock files in the
/// directory `<database>-locks`, or in the process for a database in memory, and never expire.
pub type SqliteLocker = SqlLocker<Sqlite>;

impl SqliteLocker {
    /// Builds a locker with the default settings.
    ///
    /// # Errors
    ///
    /// As [`Builder::connect`], and it is as cancel safe. Also [`LockError::Misconfigured`] where
    /// lock files cannot serve the database; see [`Builder::in_process_only`].
    pub async fn connect(pool: SqlitePool) -> Result<Self> {
        Self::builder(pool).connect().await
    }

    /// Starts on a locker with other settings.
    pub fn builder(pool: SqlitePool) -> Builder<Sqlite> {
        Builder::new(pool, |pool, options| Box::pin(start(pool, options)))
    }
}

impl Builder<Sqlite> {
    /// Keeps the locks in this process and makes no lock files. They then exclude only the lockers
    /// of this process that were built the same way.
    pub fn in_process_only(mut self) -> Self {
        self.options.in_process_only = true;
        self
    }
}

struct SqliteEngine {
    site: Arc<Site>,
    locker: Box<dyn Locker>,
    slots: Slots,
}

async fn start(pool: SqlitePool, options: Options) -> Result<Arc<dyn Engine<Sqlite>>> {
    if let Some(level) = options
        .isolation
        .filter(|level| *level != Isolation::Serializable)
    {
        let cause = "SQLite's transactions are always serializable";
        return Err(LockError::misconfigured("isolation", level, cause));
    }
    let given = pool.connect_options().get_filename().to_owned();
    let unfit = |why: String| LockError::misconfigured("the database", &given, why);
    let (file, format) = inspect(&pool).await.map_err(|cause| {
        match cause
            .as_database_error()
            .and_then(|error| error.code()?.parse::<u32>().ok())
        {
            Some(code) if code & 0xff == 8 => {
                unfit(format!("it is read-only; have an owner run:\n{SCHEMA}"))
            }
            _ => LockError::backend_failed("connect", None, cause),
        }
    })?;
    if let Some(why) = foreign_format(format) {
        return Err(unfit(why));
    }
    let (site, locker) = match file.as_str() {
        "" => Site::in_memory(given),
        file => Site::beside(file.into(), options.in_process_only).await?,
    };
    let slots = Slots::new(options.max_held);
    Ok(Arc::new(SqliteEngine {
        site,
        locker,
        slots,
    }))
}

/// Creates the tables if they are absent. Returns the database's path, if any, and their format.
async fn inspect(pool: &SqlitePool) -> sqlx::Result<(String, i64)> {
    let tables = "SELECT count(*) FROM sqlite_master WHERE name IN ('fenced_lock_state', 'fenced_lock_resource')";
    if query_scalar::<_, i64>(tables).fetch_one(pool).await? < 2 {
        let mut transaction = pool.begin_with("BEGIN IMMEDIATE").await?;
        transaction.execute(SCHEMA).await?;
        transaction.commit().await?;
    }
    let facts =
        "SELECT file, format FROM pragma_database_list, fenced_lock_state WHERE name = 'main'";
    sqlx::query_as(facts).fetch_one(pool).await
}

impl SqliteEngine {
    fn lease(&self, lease: Box<dyn Lease>) -> Result<Box<dyn Lease>> {
        let slot = self.slots.take();
        let slot =
            slot.map_err(|cause| LockError::backend_failed("acquire", lease.name(), cause))?;
        Ok(Box::new(SqliteLease::new(
            lease,
            slot,
            Arc::clone(&self.site),
        )))
    }
}

#[async_trait]
impl Locker for SqliteEngine {
    async fn acquire(&self, name: &str) -> Result<Box<dyn Lease>> {
        self.lease(self.locker.acquire(name).await?)
    }

    async fn try_acquire(&self, name: &str) -> Result<Option<Box<dyn Lease>>> {
        let lease = self.locker.try_acquire(name).await?;
        lease.map(|lease| self.lease(lease)).transpose()
    }
}

#[async_trait]
impl Engine<Sqlite> for SqliteEngine {
    fn events(&self) -> Events {
        Events("sqlite")
    }

    fn dialect(&self) -> &dyn Dialect<Sqlite> {
        self
    }

    async fn lock(
        &self,
        _: &mut SqliteConnection,
        want: Want<'_>,
    ) -> Result<Option<ScopeLock>, LockFailure> {
        let mut lease = self.try_acquire(want.name).await?;
        if lease.is_none() && !want.wait.is_zero() {
            let _blocked = self.site.block(want.held, want.name)?;
            lease = match self.acquire_timeout(want.name, want.wait).await {
                Err(LockError::TimedOut { .. }) => None,
                lease => Some(lease?),
            };
        }
        Ok(lease.map(|lease| ScopeLock {
            name: want.name.to_owned(),
            fence: lease.fence(),
            held: Stopwatch::start(),
            lease: Some(lease),
            _slot: None,
        }))
    }

    async fn unlock(&self, _: &mut SqliteConnection, locks: &[ScopeLock]) -> Result<()> {
        let mut outcome = Ok(());
        for lease in leases(locks) {
            outcome = outcome.and(lease.release().await);
        }
        outcome
    }

    async fn commit(
        &self,
        mut transaction: sqlx::Transaction<'_, Sqlite>,
        locks: &[ScopeLock],
        _: usize,
    ) -> Result<(), Error> {
        // After the ping, sqlx's count includes whatever the work left queued.
        transaction.ping().await?;
        for lease in leases(locks) {
            lease.extend().await?;
        }
        // sqlx's commit does nothing, and succeeds, once it has seen the transaction end.
        if !transaction.is_in_transaction() {
            let cause = "the transaction had already been rolled back";
            return Err(LockError::backend_failed("commit", None, cause).into());
        }
        Ok(transaction.commit().await?)
    }

    fn abandon(&self, mut conn: PoolConnection<Sqlite>, locks: Vec<ScopeLock>) {
        // Closing the last connection to a database in memory would lose it, so that comes last.
        // The locks stay until the worker thread has rolled back, or finished a commit.
        tokio::spawn(async move {
            let clean = timeout(PATIENCE, async {
                // This fails if no transaction is open, as is usual: its drop queued a rollback.
                let _ = conn.execute("ROLLBACK").await;
                conn.ping().await.is_ok() && !conn.is_in_transaction()
            });
            if clean.await != Ok(true) {
                let _ = conn.close().await;
            }
            drop(locks);
        });
    }
}

fn leases(locks: &[ScopeLock]) -> Vec<&dyn Lease> {
    locks
        .iter()
        .filter_map(|lock| lock.lease.as_deref())
        .collect()
}

#[async_trait]
impl Dialect<Sqlite> for SqliteEngine {
    fn run<'c>(
        &self,
        conn: &'c mut SqliteConnection,
        sql: SqlStr,
    ) -> BoxFuture<'c, sqlx::Result<()>> {
        Box::pin(conn.execute(sql).map_ok(drop))
    }

    fn begin(&self) -> SqlStr {
        // A deferred transaction that has read fails at its first write if another wrote meanwhile.
        "BEGIN IMMEDIATE".into_sql_str()
    }

    fn row_lock(&self, _: bool) -> Option<&'static str> {
        None
    }

    async fn raise_fence(
        &self,
        conn: &mut SqliteConnection,
        resource: &[u8],
        fence: i64,
    ) -> sqlx::Result<i64> {
        let sql = "INSERT INTO fenced_lock_resource VALUES (?1, ?2)
                   ON CONFLICT (id) DO UPDATE SET fence = max(fence, ?2) RETURNING fence";
        query_scalar(sql)
            .bind(resource)
            .bind(fence)
            .fetch_one(conn)
            .await
    }
}
