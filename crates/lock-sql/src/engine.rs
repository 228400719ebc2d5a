//! What lockers and scopes need from a database.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use lock_core::{
    Fence, Lease, LockError, Locker, Result,
    backend::{Events, Stopwatch},
};
use sqlx::{Database, SqlStr, pool::PoolConnection};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::Error;

/// The version of the SQL objects, and of the mapping from names to keys.
pub(crate) const FORMAT: i64 = 1;

/// How long a database may take over a step that has nothing to wait for.
pub(crate) const PATIENCE: Duration = Duration::from_secs(5);

/// Leases, as a [`Locker`], and the steps of a scope.
#[async_trait]
pub(crate) trait Engine<DB: Database>: Locker {
    fn events(&self) -> Events;

    fn dialect(&self) -> &dyn Dialect<DB>;

    /// Takes a lock for a scope, or gives `None` when the wait runs out.
    async fn lock(
        &self,
        conn: &mut DB::Connection,
        want: Want<'_>,
    ) -> Result<Option<ScopeLock>, LockFailure>;

    /// Frees all of `locks`. `Ok` means that they were all still held.
    async fn unlock(&self, conn: &mut DB::Connection, locks: &[ScopeLock]) -> Result<()>;

    /// Commits only if the transaction is whole and `locks` are held, and then frees
    /// `locks[first_own..]`. On an error, a rollback is queued on the connection.
    async fn commit(
        &self,
        transaction: sqlx::Transaction<'_, DB>,
        locks: &[ScopeLock],
        first_own: usize,
    ) -> Result<(), Error>;

    /// Disposes of a connection in an unknown state, so that its locks end and nobody gets it dirty.
    fn abandon(&self, conn: PoolConnection<DB>, locks: Vec<ScopeLock>);
}

/// The SQL of scopes that has nothing to do with named locks.
#[async_trait]
pub(crate) trait Dialect<DB: Database>: Send + Sync {
    /// Runs statements that have no parameters.
    fn run<'c>(&self, conn: &'c mut DB::Connection, sql: SqlStr)
    -> BoxFuture<'c, sqlx::Result<()>>;

    fn begin(&self) -> SqlStr;

    /// What undoes the settings of [`begin`](Self::begin) after a rollback.
    fn after_rollback(&self) -> Option<SqlStr> {
        None
    }

    /// The clause that locks rows, where there is one.
    fn row_lock(&self, shared: bool) -> Option<&'static str>;

    /// Locks the resource's row, raises its fence to `fence`, and returns the result.
    async fn raise_fence(
        &self,
        conn: &mut DB::Connection,
        resource: &[u8],
        fence: i64,
    ) -> sqlx::Result<i64>;
}

/// A scope's request for a lock.
pub(crate) struct Want<'a> {
    pub(crate) name: &'a str,
    pub(crate) wait: Duration,
    #[cfg_attr(not(feature = "sqlite"), expect(dead_code))]
    pub(crate) held: &'a [ScopeLock],
}

pub(crate) enum LockFailure {
    /// The scope is as it was before the call.
    Refused(LockError),
    /// Nobody knows what the connection holds now.
    #[cfg_attr(not(any(feature = "postgres", feature = "mysql")), expect(dead_code))]
    Broken(LockError),
}

impl From<LockError> for LockFailure {
    fn from(error: LockError) -> Self {
        Self::Refused(error)
    }
}

/// A named lock that a scope holds.
pub(crate) struct ScopeLock {
    pub(crate) name: String,
    pub(crate) fence: Fence,
    #[cfg_attr(not(any(feature = "postgres", feature = "mysql")), expect(dead_code))]
    pub(crate) held: Stopwatch,
    /// The lock itself, where it is not on the connection.
    #[cfg_attr(not(feature = "sqlite"), expect(dead_code))]
    pub(crate) lease: Option<Box<dyn Lease>>,
    pub(crate) _slot: Option<Slot>,
}

/// A locker's room for held locks.
pub(crate) struct Slots {
    free: Arc<Semaphore>,
    max_held: usize,
}

pub(crate) type Slot = OwnedSemaphorePermit;

impl Slots {
    pub(crate) fn new(max_held: usize) -> Self {
        let free = Arc::new(Semaphore::new(max_held.min(Semaphore::MAX_PERMITS)));
        Self { free, max_held }
    }

    /// Takes room for one lock, or says why there is none.
    pub(crate) fn take(&self) -> Result<Slot, String> {
        let slot = Arc::clone(&self.free).try_acquire_owned();
        slot.map_err(|_| {
            format!(
                "this locker already holds `max_held` = {} locks",
                self.max_held
            )
        })
    }
}

/// Why objects of another format are refused, if they are of one.
pub(crate) fn foreign_format(format: i64) -> Option<String> {
    (format != FORMAT).then(|| {
        format!("its fenced_lock objects have format {format}, and this version reads {FORMAT}")
    })
}
