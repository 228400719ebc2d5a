use std::{
    fmt,
    ops::{Deref, DerefMut},
    time::Duration,
};

use lock_core::{Fence, LockError, Mode, Result};
use sqlx::Database;

use super::{Transaction, level::Level};

/// One connection, inside [`with_session`](crate::SqlLocker::with_session). Run queries on
/// `&mut **session`; each commits by itself.
///
/// Its locks outlast the transactions inside it, and end with its callback or by
/// [`unlock`](Self::unlock).
///
/// # Cancel safety
///
/// If a call on it is dropped, every later call fails, and so does the session; do not go on to run
/// queries on it. To bound a wait and go on, use [`lock_timeout`](Self::lock_timeout).
///
/// It cannot outlive its callback:
///
/// ```compile_fail,E0521
/// # use lock_sql::{Error, SqlLocker};
/// # async fn escape<DB: sqlx::Database>(locks: SqlLocker<DB>) {
/// let mut escaped = None;
/// let _ = locks.with_session(async |session| Ok::<_, Error>(escaped = Some(session))).await;
/// # }
/// ```
///
/// Nor can it lock rows, which would be free again at once:
///
/// ```compile_fail,E0599
/// # fn rows<DB: sqlx::Database>(session: &mut lock_sql::Session<'_, DB>) {
/// session.locking("SELECT 1", lock_sql::RowLock::for_update());
/// # }
/// ```
pub struct Session<'a, DB: Database>(pub(super) Level<'a, DB>);

impl<DB: Database> Session<'_, DB> {
    /// Waits for `name`, and returns its fence.
    ///
    /// # Errors
    ///
    /// As [`Transaction::lock`].
    pub async fn lock(&mut self, name: &str) -> Result<Fence> {
        self.0.lock(name, Mode::Exclusive, Duration::MAX).await
    }

    /// Waits at most `wait` for `name`. Zero means one try.
    ///
    /// # Errors
    ///
    /// As [`Transaction::lock_timeout`].
    pub async fn lock_timeout(&mut self, name: &str, wait: Duration) -> Result<Fence> {
        self.0.lock(name, Mode::Exclusive, wait).await
    }

    /// Takes `name` if nobody holds it, this connection included.
    ///
    /// # Errors
    ///
    /// As [`Transaction::try_lock`].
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

    /// Frees `name` if this session took it, and otherwise does nothing. So it can be repeated,
    /// and leaves an outer session's lock alone.
    ///
    /// # Errors
    ///
    /// [`LockError::NotHeld`] if the lock was lost, which fails the whole session.
    /// [`LockError::NameRejected`] or [`LockError::BackendFailed`].
    pub async fn unlock(&mut self, name: &str) -> Result<()> {
        self.0.unlock(name).await
    }

    /// Runs `work` in a transaction on this connection. The locks that it takes end with it.
    ///
    /// # Errors
    ///
    /// As [`SqlLocker::with_transaction`](crate::SqlLocker::with_transaction).
    pub async fn with_transaction<T, E>(
        &mut self,
        work: impl AsyncFnOnce(&mut Transaction<'_, DB>) -> Result<T, E>,
    ) -> Result<T, E>
    where
        E: From<LockError> + From<sqlx::Error>,
    {
        self.0
            .transaction(&[], async |level| work(&mut Transaction(level)).await)
            .await
    }

    /// Runs `work` in a nested session on this connection, which frees only its own locks.
    ///
    /// # Errors
    ///
    /// As [`SqlLocker::with_session`](crate::SqlLocker::with_session).
    pub async fn with_session<T, E>(
        &mut self,
        work: impl AsyncFnOnce(&mut Session<'_, DB>) -> Result<T, E>,
    ) -> Result<T, E>
    where
        E: From<LockError> + From<sqlx::Error>,
    {
        self.0
            .session(async |level| work(&mut Session(level)).await)
            .await
    }
}

impl<DB: Database> Deref for Session<'_, DB> {
    type Target = DB::Connection;

    fn deref(&self) -> &Self::Target {
        &self.0.scope.conn
    }
}

impl<DB: Database> DerefMut for Session<'_, DB> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0.scope.conn
    }
}

impl<DB: Database> fmt::Debug for Session<'_, DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Session").field(&DB::NAME).finish()
    }
}
