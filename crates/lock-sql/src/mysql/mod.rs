//! MySQL and MariaDB: `GET_LOCK`.

mod leases;
mod records;
mod scopes;
mod server;
mod setup;
mod sql;

use lock_core::{Holder, Mode, Result};
use sqlx::{MySql, MySqlPool};

use crate::{builder::Builder, locker::SqlLocker};

/// Named locks across one MySQL 8 or MariaDB server, whichever of its databases each locker uses.
pub type MySqlLocker = SqlLocker<MySql>;

impl MySqlLocker {
    /// Builds a locker with the default settings.
    ///
    /// # Errors
    ///
    /// As [`Builder::connect`], and it is as cancel safe.
    pub async fn connect(pool: MySqlPool) -> Result<Self> {
        Self::builder(pool).connect().await
    }

    /// Starts on a locker with other settings.
    pub fn builder(pool: MySqlPool) -> Builder<MySql> {
        Builder::new(pool, |pool, options| {
            Box::pin(crate::server::start::<_, server::My>(pool, options))
        })
    }
}

impl Builder<MySql> {
    /// Separates applications on one server: only lockers with the same namespace exclude each
    /// other. It is empty by default, and may be any text without NUL.
    pub fn namespace(mut self, namespace: impl Into<String>) -> Self {
        self.options.namespace = namespace.into();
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
        let is_primary = format!(
            "SELECT 1 FROM DUAL WHERE NOT ({}) LIMIT 1",
            sql::IS_READ_ONLY
        );
        crate::leases::holders::look(name, is_primary, sql::holders(key), query).await
    }
}
