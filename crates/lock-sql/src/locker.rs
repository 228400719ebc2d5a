use std::{fmt, sync::Arc};

use async_trait::async_trait;
use lock_core::{Deadliner, Fence, Lease, LockError, Locker, Result};
use sqlx::{Database, Pool};

use crate::{Session, Transaction, engine::Engine, scope::Borrowed};

/// Named locks in a database: `PgLocker`, `MySqlLocker` or `SqliteLocker`. Clones share everything.
///
/// Leases do not occupy the pool: on a server they share one connection of the locker's own. A
/// scope takes a connection from the pool, and keeps it while it waits for a lock.
pub struct SqlLocker<DB: Database> {
    pool: Pool<DB>,
    engine: Arc<dyn Engine<DB>>,
}

impl<DB: Database> SqlLocker<DB> {
    pub(crate) fn new(pool: Pool<DB>, engine: Arc<dyn Engine<DB>>) -> Self {
        Self { pool, engine }
    }

    /// [`Locker::acquire`], and as cancel safe.
    ///
    /// # Errors
    ///
    /// [`LockError::NameRejected`]. [`LockError::BackendFailed`] if the database cannot answer or
    /// `max_held` is reached. [`LockError::Misconfigured`] if a reconnect finds a server that
    /// `connect` would have refused.
    pub async fn acquire(&self, name: &str) -> Result<SqlLease> {
        self.engine.acquire(name).await.map(SqlLease)
    }

    /// [`Locker::try_acquire`], and as cancel safe.
    ///
    /// # Errors
    ///
    /// As [`acquire`](Self::acquire).
    pub async fn try_acquire(&self, name: &str) -> Result<Option<SqlLease>> {
        Ok(self.engine.try_acquire(name).await?.map(SqlLease))
    }

    /// Runs `work` in a transaction, which commits if it gives `Ok` and otherwise rolls back. The
    /// locks that it takes end after that.
    ///
    /// # Errors
    ///
    /// The work's error, even if the rollback fails too, which is then logged. Otherwise whatever
    /// kept the transaction from beginning or committing, such as an earlier statement's failure
    /// that the work ignored. `Ok` means that it did commit, with its locks held. If the connection
    /// fails during the commit itself, the error cannot say whether it happened.
    ///
    /// # Cancel safety
    ///
    /// A drop or a panic rolls back, unless the commit was already sent, and frees the locks once
    /// any running statement has ended. The pool never gets the connection back dirty.
    pub async fn with_transaction<T, E>(
        &self,
        work: impl AsyncFnOnce(&mut Transaction<'_, DB>) -> Result<T, E>,
    ) -> Result<T, E>
    where
        E: From<LockError> + From<sqlx::Error>,
    {
        let mut borrowed = Borrowed::from_pool(&self.pool, &self.engine).await?;
        borrowed.frame()?.transaction(work).await
    }

    /// Runs `work` on one connection, in no transaction, so that each step commits by itself. The
    /// locks that it takes end when it does. A session never reconnects.
    ///
    /// # Errors
    ///
    /// The work's error, even if the clean-up fails too, which is then logged. Otherwise
    /// [`LockError::NotHeld`] if a lock did not last to the end, or the connection's failure.
    ///
    /// # Cancel safety
    ///
    /// As [`with_transaction`](Self::with_transaction). Steps that had committed stay.
    pub async fn with_session<T, E>(
        &self,
        work: impl AsyncFnOnce(&mut Session<'_, DB>) -> Result<T, E>,
    ) -> Result<T, E>
    where
        E: From<LockError> + From<sqlx::Error>,
    {
        let mut borrowed = Borrowed::from_pool(&self.pool, &self.engine).await?;
        borrowed.frame()?.session(work).await
    }
}

#[async_trait]
impl<DB: Database> Locker for SqlLocker<DB> {
    async fn acquire(&self, name: &str) -> Result<Box<dyn Lease>> {
        Ok(self.acquire(name).await?.0)
    }

    async fn try_acquire(&self, name: &str) -> Result<Option<Box<dyn Lease>>> {
        Ok(self.try_acquire(name).await?.map(|lease| lease.0))
    }
}

impl<DB: Database> Clone for SqlLocker<DB> {
    fn clone(&self) -> Self {
        Self::new(self.pool.clone(), Arc::clone(&self.engine))
    }
}

impl<DB: Database> fmt::Debug for SqlLocker<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SqlLocker").field(&DB::NAME).finish()
    }
}

/// A lease from a [`SqlLocker`]. Its methods are those of [`Lease`].
///
/// On a server it lasts as long as the locker's connection, whose heartbeats keep moving its
/// deadline. Dropping it queues the unlock, which reaches the server a moment later.
#[derive(Debug)]
#[must_use = "dropping a lease releases its lock"]
pub struct SqlLease(Box<dyn Lease>);

#[async_trait]
impl Lease for SqlLease {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn fence(&self) -> Fence {
        self.0.fence()
    }

    fn deadliner(&self) -> Option<&dyn Deadliner> {
        self.0.deadliner()
    }

    async fn extend(&self) -> Result<()> {
        self.0.extend().await
    }

    async fn release(&self) -> Result<()> {
        self.0.release().await
    }

    async fn lost(&self) -> LockError {
        self.0.lost().await
    }
}
