use std::{fmt, sync::Arc};

use async_trait::async_trait;
use lock_core::{
    Fence, Holder, Inspect, Lease, Leases, LockError, Locker, Mark, MarkStore, Mode, NameInUse,
    Result,
};
use sqlx::Database;

use crate::{
    error::pool_closed,
    lease::SqlLease,
    leasing::Leasing,
    scopes::{Scopes, Session, Transaction},
};

/// Named locks in a database: `PgLocker`, `MySqlLocker` or `SqliteLocker`. Clones share everything.
///
/// Leases do not occupy the pool: on a server they are on a few connections of the locker's own,
/// which run on a thread of the library's. A *scope*, which is a transaction or a session, takes a
/// connection from the pool and holds its locks there.
pub struct SqlLocker<DB: Database> {
    pub(crate) leasing: Arc<dyn Leasing>,
    pub(crate) scopes: Arc<Scopes<DB>>,
}

impl<DB: Database> SqlLocker<DB> {
    /// [`Locker::acquire`], and as cancel safe.
    ///
    /// # Errors
    ///
    /// [`LockError::NameRejected`]. [`LockError::AtCapacity`] if the locker holds `max_held` locks
    /// and releases none for 5 s. [`LockError::BackendFailed`] if the database cannot answer or the
    /// locker is closed. [`LockError::Misconfigured`] if the server has become one that `connect`
    /// would refuse.
    pub async fn acquire(&self, name: &str) -> Result<SqlLease> {
        self.lease(name, Mode::Exclusive).await.map(SqlLease)
    }

    /// [`Locker::try_acquire`], and as cancel safe.
    ///
    /// # Errors
    ///
    /// As [`acquire`](Self::acquire), but [`LockError::AtCapacity`] comes at once.
    pub async fn try_acquire(&self, name: &str) -> Result<Option<SqlLease>> {
        Ok(self.try_lease(name, Mode::Exclusive).await?.map(SqlLease))
    }

    /// Runs `work` in a transaction, which commits if it gives `Ok` and otherwise rolls back. The
    /// locks that it takes end after that.
    ///
    /// # Errors
    ///
    /// The work's error, even if the rollback fails too, which is then logged. Otherwise whatever
    /// kept the transaction from beginning or committing, such as a stale fence or an earlier
    /// statement's failure that the work ignored. `Ok` means that it did commit, with its locks
    /// held. If the server goes silent, the work is dropped. If the connection fails during the
    /// commit itself, the error cannot say whether it happened.
    ///
    /// # Cancel safety
    ///
    /// A drop or a panic stops any running statement, rolls back unless the commit was already
    /// sent, and frees the locks. The pool never gets the connection back dirty.
    pub async fn with_transaction<T, E>(
        &self,
        work: impl AsyncFnOnce(&mut Transaction<'_, DB>) -> Result<T, E>,
    ) -> Result<T, E>
    where
        E: From<LockError> + From<sqlx::Error>,
    {
        self.scopes.transaction(&[], work).await
    }

    /// Runs `work` in a transaction that no earlier holder of the leases' names can disturb. Use it
    /// for reads as for writes: an update is lost unless both are fenced.
    ///
    /// `leases` is a lease or a set, of any backend. Before the work starts, each fence is recorded
    /// under its lock's name, and each lease is extended. A later holder's access waits until this
    /// transaction has ended, and after that access this holder is refused.
    ///
    /// ```no_run
    /// # use lock_core::Leases;
    /// # use lock_sql::{Error, SqlLocker};
    /// # async fn publish<DB: sqlx::Database>(locks: SqlLocker<DB>) -> Result<(), Error> {
    /// # async fn read<T>(_: &mut T) -> Result<i64, Error> { Ok(0) }
    /// # async fn decide(seen: i64) -> i64 { seen }
    /// # async fn write<T>(_: &mut T, _: i64) -> Result<(), Error> { Ok(()) }
    /// let lease = locks.acquire("report").await?;
    /// lease.run(async {
    ///     let seen = locks.with_fenced_transaction(&lease, async |tx| read(tx).await).await?;
    ///     let next = decide(seen).await;
    ///     locks.with_fenced_transaction(&lease, async |tx| write(tx, next).await).await
    /// }).await
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// Without running the work: [`LockError::StaleFence`] if a later holder has used one of the
    /// names, or else [`LockError::NotHeld`] if a lease is over. Then as
    /// [`with_transaction`](Self::with_transaction), and it is as cancel safe.
    pub async fn with_fenced_transaction<T, E>(
        &self,
        leases: &(impl Leases + ?Sized),
        work: impl AsyncFnOnce(&mut Transaction<'_, DB>) -> Result<T, E>,
    ) -> Result<T, E>
    where
        E: From<LockError> + From<sqlx::Error>,
    {
        let leases: Vec<&dyn Lease> = leases.leases().collect();
        self.scopes.transaction(&leases, work).await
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
        self.scopes.session(work).await
    }

    /// [`Transaction::check_fence`] in a transaction of your own, on this locker's database.
    ///
    /// # Errors
    ///
    /// As [`Transaction::check_fence`]. After [`LockError::StaleFence`], nothing that `tx` has
    /// written or goes on to write can be saved, so roll it back.
    ///
    /// # Cancel safety
    ///
    /// If it is dropped, the fence may not have been checked: drop `tx` too.
    pub async fn check_fence_in(
        &self,
        tx: &mut sqlx::Transaction<'_, DB>,
        resource: &str,
        fence: Fence,
    ) -> Result<()> {
        let checked = self.scopes.check_fence_in(tx, resource, fence).await;
        checked.map_err(|error| self.leasing.events().counted(error))
    }

    /// Checks that the database answers and takes writes, for a health probe. Cancel safe.
    ///
    /// # Errors
    ///
    /// [`LockError::BackendFailed`] or [`LockError::Misconfigured`], as for
    /// [`acquire`](Self::acquire). It fails from the moment that the pool is closed.
    pub async fn ping(&self) -> Result<()> {
        if self.scopes.pool().is_closed() {
            return Err(LockError::backend_failed("ping", None, pool_closed()));
        }
        self.leasing.ping().await
    }

    /// Ends the leases of this locker and its clones, tells their holders, and closes its own
    /// connections. Waiters and later calls fail. The pool stays open; closing that closes the
    /// locker too, once no lease or scope is left.
    ///
    /// The close begins at the call, and goes on if the future is dropped.
    pub fn close(&self) -> impl Future<Output = ()> + Send + '_ {
        self.leasing.close();
        self.leasing.closed()
    }

    pub(crate) async fn lease(&self, name: &str, mode: Mode) -> Result<Box<dyn Lease>> {
        let lease = self.leasing().acquire(name, mode).await;
        lease.map_err(|error| self.leasing.events().counted(error))
    }

    pub(crate) async fn try_lease(&self, name: &str, mode: Mode) -> Result<Option<Box<dyn Lease>>> {
        let lease = self.leasing().try_acquire(name, mode).await;
        lease.map_err(|error| self.leasing.events().counted(error))
    }

    /// A call that follows the pool's close must not get in ahead of the news.
    fn leasing(&self) -> &dyn Leasing {
        if self.scopes.pool().is_closed() {
            self.leasing.pool_closed();
        }
        &*self.leasing
    }
}

#[async_trait]
impl<DB: Database> Locker for SqlLocker<DB> {
    async fn acquire(&self, name: &str) -> Result<Box<dyn Lease>> {
        self.lease(name, Mode::Exclusive).await
    }

    async fn try_acquire(&self, name: &str) -> Result<Option<Box<dyn Lease>>> {
        self.try_lease(name, Mode::Exclusive).await
    }
}

/// `holders` takes no connection from the pool, and gives a server 5 s to answer. There is one holder
/// for each connection, or on SQLite as for the lock files.
///
/// On a server, a `snapshot` has leases and their waiters, but not the names of scopes, which the
/// server alone keeps. On SQLite it has those too.
#[async_trait]
impl<DB: Database> Inspect for SqlLocker<DB> {
    async fn holders(&self, name: &str) -> Result<Vec<Holder>> {
        self.leasing().holders(name).await
    }

    fn snapshot(&self) -> Vec<NameInUse> {
        self.leasing.snapshot()
    }
}

/// The marks are in `fenced_lock_resource`, and each call takes a connection from the pool.
#[async_trait]
impl<DB: Database> MarkStore for SqlLocker<DB> {
    async fn read_mark(&self, lease: &dyn Lease) -> Result<Option<Mark>> {
        self.scopes.raise_mark(lease, None).await
    }

    async fn raise_mark(&self, lease: &dyn Lease, mark: Mark) -> Result<()> {
        self.scopes.raise_mark(lease, Some(mark)).await.map(drop)
    }
}

impl<DB: Database> Clone for SqlLocker<DB> {
    fn clone(&self) -> Self {
        Self {
            leasing: Arc::clone(&self.leasing),
            scopes: Arc::clone(&self.scopes),
        }
    }
}

impl<DB: Database> fmt::Debug for SqlLocker<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SqlLocker").field(&DB::NAME).finish()
    }
}
