//! PostgreSQL: advisory locks.

mod fences;
mod holders;
mod leases;
mod objects;
mod pooled;
mod prepared;
mod scopes;
mod server;
mod setup;
mod sql;

use async_trait::async_trait;
use lock_core::{Fence, Holder, Lease, LockError, Mode, Result, SharedLocker};
use sqlx::{PgPool, PgTransaction, Postgres};

use crate::{builder::Builder, locker::SqlLocker};

/// Named locks across one PostgreSQL database, version 14 or later, directly or through a pooler.
/// Without a namespace, they and `sqlx::postgres::PgAdvisoryLock::new(name)` exclude each other.
pub type PgLocker = SqlLocker<Postgres>;

impl PgLocker {
    /// Builds a locker with the default settings.
    ///
    /// # Errors
    ///
    /// As [`Builder::connect`], and it is as cancel safe.
    pub async fn connect(pool: PgPool) -> Result<Self> {
        Self::builder(pool).connect().await
    }

    /// Starts on a locker with other settings.
    pub fn builder(pool: PgPool) -> Builder<Postgres> {
        Builder::new(pool, |pool, options| {
            Box::pin(crate::server::start::<_, server::Pg>(pool, options))
        })
    }

    /// Waits for `name` in a transaction of your own, and returns its fence. The lock lasts until
    /// `tx` ends, or rolls back to a savepoint from before it. It excludes leases and scopes, and
    /// counts as a later holder as [`Transaction::lock`](crate::Transaction::lock) does. A
    /// transaction that has the name gets it again.
    ///
    /// # Errors
    ///
    /// [`LockError::Unsupported`] at REPEATABLE READ, whose snapshot would hide the last holder's
    /// writes. [`LockError::NameRejected`], [`LockError::Deadlock`], or
    /// [`LockError::Misconfigured`] on a read-only server. `tx` stays usable after those.
    /// [`LockError::BackendFailed`].
    ///
    /// # Cancel safety
    ///
    /// Dropping the future ends the wait on the server. If the grant came first, `tx` has the lock
    /// until it ends.
    pub async fn lock_in(&self, tx: &mut PgTransaction<'_>, name: &str) -> Result<Fence> {
        let timed_out = || LockError::timed_out(name, lock_core::backend::FOREVER);
        let fence = self.scopes.lock_in(tx, name, true).await;
        let fence = fence.and_then(|fence| fence.ok_or_else(timed_out));
        fence.map_err(|error| self.leasing.events().counted(error))
    }

    /// As [`lock_in`](Self::lock_in), but gives `None` if `name` is held elsewhere.
    ///
    /// # Errors
    ///
    /// As [`lock_in`](Self::lock_in), and it is as cancel safe.
    pub async fn try_lock_in(
        &self,
        tx: &mut PgTransaction<'_>,
        name: &str,
    ) -> Result<Option<Fence>> {
        let fence = self.scopes.lock_in(tx, name, false).await;
        fence.map_err(|error| self.leasing.events().counted(error))
    }
}

#[async_trait]
impl SharedLocker for PgLocker {
    async fn acquire_shared(&self, name: &str) -> Result<Box<dyn Lease>> {
        self.lease(name, Mode::Shared).await
    }

    async fn try_acquire_shared(&self, name: &str) -> Result<Option<Box<dyn Lease>>> {
        self.try_lease(name, Mode::Shared).await
    }
}

impl Builder<Postgres> {
    /// Separates applications in one database: only lockers with the same namespace exclude each
    /// other and share fence records. It is empty by default, and may be any text without NUL.
    pub fn namespace(mut self, namespace: impl Into<String>) -> Self {
        self.options.namespace = namespace.into();
        self
    }

    /// Where the locker's objects are, or are to be made. By default they are used wherever in the
    /// database they exist, and otherwise made in `public` or, failing that, the role's current
    /// schema. `connect` refuses a schema that would give one namespace two counters.
    pub fn schema(mut self, schema: impl Into<String>) -> Self {
        self.options.schema = Some(schema.into());
        self
    }

    /// Says whether the pool leads to a pooler in transaction mode, such as PgBouncer, so that the
    /// locker need not find out. `true` is safe everywhere. A wrong `false` can strand locks.
    pub fn pooled(mut self, pooled: bool) -> Self {
        self.options.pooled = Some(pooled);
        self
    }

    /// [`Inspect::holders`](lock_core::Inspect::holders) without a locker, for a tool that only
    /// looks. It uses a connection of the pool, creates nothing, and needs no rights. Cancel safe.
    ///
    /// # Errors
    ///
    /// [`NameRejected`](lock_core::LockError::NameRejected).
    /// [`BackendFailed`](lock_core::LockError::BackendFailed) on a standby, or after 5 s without an answer.
    pub async fn holders(&self, name: &str) -> Result<Vec<Holder>> {
        let key = sql::key(&self.options.namespace, name, Mode::Exclusive);
        let query = |sql| async { Ok(sql::query(&mut *self.pool.acquire().await?, sql).await?) };
        let is_primary = "SELECT WHERE NOT pg_is_in_recovery()".to_owned();
        crate::leases::holders::look(name, is_primary, holders::queries(key), query).await
    }
}
