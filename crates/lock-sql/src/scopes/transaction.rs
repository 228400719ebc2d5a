use std::{
    fmt,
    ops::{Deref, DerefMut},
    time::Duration,
};

use lock_core::{Fence, LockError, Mode, Result};
use sqlx::{AssertSqlSafe, Database, SqlSafeStr, SqlStr};

use super::{RowLock, level::Level};

/// A transaction, inside [`with_transaction`](crate::SqlLocker::with_transaction). Run queries on
/// `&mut **tx`.
///
/// Its named locks last until the outermost transaction has ended, even if the nested one that took
/// them rolls back. There is no `unlock`.
///
/// # Cancel safety
///
/// If a call on it is dropped, every later call fails, and the whole transaction rolls back. To
/// bound a wait and go on, use [`lock_timeout`](Self::lock_timeout).
///
/// It cannot outlive its callback:
///
/// ```compile_fail,E0521
/// # use lock_sql::{Error, SqlLocker};
/// # async fn escape<DB: sqlx::Database>(locks: SqlLocker<DB>) {
/// let mut escaped = None;
/// let _ = locks.with_transaction(async |tx| Ok::<_, Error>(escaped = Some(tx))).await;
/// # }
/// ```
pub struct Transaction<'a, DB: Database>(pub(super) Level<'a, DB>);

impl<DB: Database> Transaction<'_, DB> {
    /// Waits for `name`, and returns its fence. From then on the resource of that name refuses
    /// every earlier holder. A wait for a name that the caller holds as a lease never ends.
    ///
    /// # Errors
    ///
    /// [`LockError::NameRejected`]. [`LockError::Deadlock`] if this connection already holds the
    /// name, or its holder waits for this scope. [`LockError::AtCapacity`] if there is no room for
    /// the lock or the wait. [`LockError::Unsupported`] in a nested transaction or a session behind
    /// a transaction-mode pooler. [`LockError::Misconfigured`] on a read-only server or a standby.
    /// The transaction stays usable after those. [`LockError::BackendFailed`] if the database
    /// cannot answer.
    pub async fn lock(&mut self, name: &str) -> Result<Fence> {
        self.0.lock(name, Mode::Exclusive, Duration::MAX).await
    }

    /// Waits at most `wait` for `name`. Zero means one try.
    ///
    /// # Errors
    ///
    /// [`LockError::TimedOut`], which leaves the transaction usable, or as [`lock`](Self::lock).
    pub async fn lock_timeout(&mut self, name: &str, wait: Duration) -> Result<Fence> {
        self.0.lock(name, Mode::Exclusive, wait).await
    }

    /// Takes `name` if nobody holds it, this connection included.
    ///
    /// # Errors
    ///
    /// As [`lock`](Self::lock), but never a deadlock.
    pub async fn try_lock(&mut self, name: &str) -> Result<Option<Fence>> {
        self.0.try_lock(name, Mode::Exclusive).await
    }

    /// As [`lock`](Self::lock), for a lock that other readers can have at the same time.
    ///
    /// # Errors
    ///
    /// As [`lock`](Self::lock). [`LockError::Unsupported`] on MySQL, which has no such lock.
    pub async fn lock_shared(&mut self, name: &str) -> Result<Fence> {
        self.0.lock(name, Mode::Shared, Duration::MAX).await
    }

    /// Takes a shared lock on `name` unless a writer holds it or waits for it, or this connection
    /// holds it.
    ///
    /// # Errors
    ///
    /// As [`lock_shared`](Self::lock_shared), but never a deadlock.
    pub async fn try_lock_shared(&mut self, name: &str) -> Result<Option<Fence>> {
        self.0.try_lock(name, Mode::Shared).await
    }

    /// Records `fence`, which may be any backend's, as the highest that `resource` has seen. The
    /// record stays locked until the transaction ends, so it and the writes commit together. The
    /// same fence may pass many times.
    ///
    /// Check before reading as well as before writing. Where the lease is at hand,
    /// [`with_fenced_transaction`](crate::SqlLocker::with_fenced_transaction) does that.
    ///
    /// # Errors
    ///
    /// [`LockError::StaleFence`] if a higher one was recorded. [`LockError::NameRejected`] unless
    /// `resource` is a valid name. [`LockError::BackendFailed`]. After any of them the outermost
    /// transaction cannot commit.
    pub async fn check_fence(&mut self, resource: &str, fence: Fence) -> Result<()> {
        self.0.check_fence(resource, fence).await
    }

    /// Adds the clause that locks the rows of `select`, as this server spells it.
    ///
    /// # Errors
    ///
    /// [`LockError::Unsupported`] on SQLite.
    pub fn locking<const WAITS: bool>(
        &self,
        select: impl SqlSafeStr,
        lock: RowLock<WAITS>,
    ) -> Result<SqlStr> {
        let Some(clause) = self.0.scope.locks.dialect().row_lock(lock.shared) else {
            return Err(LockError::Unsupported {
                operation: "a row lock",
                source: format!("{} locks whole databases, not rows", DB::NAME).into(),
            });
        };
        let select = select.into_sql_str();
        let select = select.as_str().trim_end().trim_end_matches(';');
        // On a line of its own, where a trailing comment cannot swallow it.
        Ok(AssertSqlSafe(format!("{select}\n{clause}{}", lock.if_locked)).into_sql_str())
    }

    /// Runs `work` under a savepoint. Its error undoes its writes alone, and none of its locks.
    ///
    /// # Errors
    ///
    /// The work's error, or whatever kept the savepoint from being made or released.
    pub async fn with_transaction<T, E>(
        &mut self,
        work: impl AsyncFnOnce(&mut Transaction<'_, DB>) -> Result<T, E>,
    ) -> Result<T, E>
    where
        E: From<LockError> + From<sqlx::Error>,
    {
        self.0
            .savepoint(async |level| work(&mut Transaction(level)).await)
            .await
    }
}

impl<DB: Database> Deref for Transaction<'_, DB> {
    type Target = DB::Connection;

    fn deref(&self) -> &Self::Target {
        &self.0.scope.conn
    }
}

impl<DB: Database> DerefMut for Transaction<'_, DB> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        self.0.scope.used()
    }
}

impl<DB: Database> fmt::Debug for Transaction<'_, DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Transaction").field(&DB::NAME).finish()
    }
}
