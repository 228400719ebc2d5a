//! What scopes ask of a database.

use std::{fmt, time::Duration};

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use lock_core::{Fence, LockError, Loss, Mode, Result, backend::Events};
use sha2::{Digest, Sha256};
use sqlx::Database;
use tokio::time::Instant;

use super::borrowed::Borrowed;
use crate::{error::Error, rows::Rows};

/// How often a bounded wait looks again at a fence record that is locked.
pub(crate) const RECORD_POLL: Duration = Duration::from_millis(10);

/// Makes the [`Locks`] of each scope of one locker.
pub(crate) type Enter<DB> = Box<dyn Fn() -> Result<Box<dyn Locks<DB>>> + Send + Sync>;

/// One scope's named locks, and its settings on the connection.
#[async_trait]
pub(crate) trait Locks<DB: Database>: Send + Sync {
    fn dialect(&self) -> &dyn Dialect<DB>;

    fn events(&self) -> Events;

    /// Whether a lease of this scope's locker has `name`.
    fn is_leased(&self, name: &str) -> bool;

    /// Resolves if the server goes silent.
    fn silence(&self) -> BoxFuture<'static, LockError>;

    /// Goes before the first statement of a transaction that is whole, with no session around it,
    /// so that [`abandon`](Self::abandon) can find its connection.
    fn mark(&self) -> String {
        String::new()
    }

    /// If it `marks`, it stands in for [`mark`](Self::mark).
    fn begin(&self, marks: bool) -> String;

    /// Undoes the settings of [`begin`](Self::begin) after a rollback.
    fn after_rollback(&self, is_whole: bool) -> Option<String>;

    /// What begins and ends an outermost session.
    fn session(&self) -> Option<[String; 2]>;

    /// Takes a lock. A wait polls `stop`, and ends if that resolves.
    async fn lock(
        &mut self,
        conn: &mut DB::Connection,
        request: &LockRequest<'_>,
        stop: BoxFuture<'_, ()>,
    ) -> Result<Outcome, LockFailure>;

    /// Frees all of `names`. `Ok` means that they were all still held.
    async fn unlock(&mut self, conn: &mut DB::Connection, names: &[&str]) -> Result<()>;

    /// Checks that every lock is still held.
    async fn verify(&mut self, conn: &mut DB::Connection) -> Result<()>;

    /// Commits only if the transaction is whole and every lock is held, and then frees `own`.
    /// sqlx may still count the transaction as open.
    async fn commit(
        &mut self,
        conn: &mut DB::Connection,
        own: &[&str],
        is_whole: bool,
    ) -> Result<(), Error>;

    /// Disposes of a connection in an unknown state, so that its statement stops, its locks end
    /// and nobody gets it dirty.
    fn abandon(&mut self, conn: Borrowed<DB>, reason: Loss);
}

/// The SQL of scopes that has nothing to do with named locks. It uses no prepared statement, which
/// a pooler might not keep.
#[async_trait]
pub(crate) trait Dialect<DB: Database>: Send + Sync {
    fn query<'c>(
        &self,
        conn: &'c mut DB::Connection,
        sql: String,
    ) -> BoxFuture<'c, sqlx::Result<Rows>>;

    /// The clause that locks rows, where there is one.
    fn row_lock(&self, shared: bool) -> Option<&'static str>;

    fn resource(&self, name: &str) -> Resource {
        Resource::of(&[name.as_bytes()])
    }

    /// Outside a transaction: raises or creates the records, in the order given, and commits.
    fn commit_accesses(&self, accesses: &[Access]) -> String;

    /// Locks the records of `accesses`, which exist, and gives their fences in order of resource.
    fn lock_records(&self, accesses: &[Access]) -> String;

    /// Locks and raises a record, which it creates if need be, and gives the result.
    async fn check(
        &self,
        conn: &mut DB::Connection,
        access: Access,
        is_ours: bool,
    ) -> sqlx::Result<i64>;

    /// Raises a record that has been seen to exist. Unless it `waits`, one that is locked is busy.
    async fn raise(
        &self,
        conn: &mut DB::Connection,
        access: Access,
        waits: bool,
    ) -> sqlx::Result<Record>;

    /// What makes the open transaction's commit durable, where a setting can say otherwise.
    fn make_durable(&self) -> Option<String> {
        None
    }

    /// Whether a rollback to a savepoint lets others at the records that were raised since.
    fn savepoints_free_records(&self) -> bool;

    /// Makes sure that the caller's own transaction saves nothing.
    async fn doom(&self, conn: &mut DB::Connection) -> sqlx::Result<()>;
}

/// The id of a fence record: a SHA-256. It displays in hex.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Resource([u8; 32]);

/// A fence for a resource.
#[derive(Clone, Copy)]
pub(crate) struct Access {
    pub(crate) resource: Resource,
    pub(crate) fence: Fence,
}

/// What became of the fence record of a name that a scope has taken.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Record {
    Absent,
    Raised,
    /// It has yet to be raised, on the scope's own connection.
    Pending,
}

pub(crate) struct LockRequest<'a> {
    pub(crate) name: &'a str,
    pub(crate) mode: Mode,
    pub(crate) position: Position,
    /// `None` for one try.
    pub(crate) deadline: Option<Instant>,
}

/// Where in its scope a lock is asked for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Position {
    Session,
    /// A transaction that has done nothing yet, and so can be begun again.
    FreshTransaction,
    Transaction,
    Savepoint,
    /// The caller's own transaction, whose end the library does not see.
    #[cfg(feature = "postgres")]
    Callers,
}

pub(crate) enum Outcome {
    Granted(Fence, Record),
    TimedOut,
    Stopped,
}

pub(crate) enum LockFailure {
    /// The scope is as it was before the call.
    Refused(LockError),
    /// Nobody knows what the connection holds now.
    Broken(LockError),
}

impl From<LockError> for LockFailure {
    fn from(error: LockError) -> Self {
        Self::Refused(error)
    }
}

impl LockRequest<'_> {
    pub(crate) fn time_left(&self, now: Instant) -> Duration {
        self.deadline
            .map_or(Duration::ZERO, |deadline| deadline - now)
    }
}

impl Resource {
    pub(crate) fn of(parts: &[&[u8]]) -> Self {
        let hash = parts.iter().fold(Sha256::new(), Sha256::chain_update);
        Self(hash.finalize().into())
    }
}

impl fmt::Display for Resource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

/// Each of `items` in SQL, with commas between.
pub(crate) fn list<T>(items: impl IntoIterator<Item = T>, spell: impl Fn(T) -> String) -> String {
    let items: Vec<_> = items.into_iter().map(spell).collect();
    items.join(", ")
}
