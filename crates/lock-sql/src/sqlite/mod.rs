//! SQLite has no named locks, so they are kept beside the database: in files, or in the process.

mod codes;
mod deadlocks;
mod leases;
mod location;
mod scopes;
mod setup;

use async_trait::async_trait;
use lock_core::{Lease, Mode, Result, SharedLocker};
use sqlx::{Sqlite, SqlitePool};

use crate::{builder::Builder, locker::SqlLocker};

/// Named locks for all who open one SQLite database on one machine. They are lock files in the
/// directory `<database>-locks`, or in the process for a database in memory, and never expire.
pub type SqliteLocker = SqlLocker<Sqlite>;

impl SqliteLocker {
    /// Builds a locker with the default settings.
    ///
    /// # Errors
    ///
    /// As [`Builder::connect`], and it is as cancel safe. Also [`Misconfigured`](lock_core::LockError::Misconfigured) where
    /// lock files cannot serve the database; see [`Builder::in_process_only`].
    pub async fn connect(pool: SqlitePool) -> Result<Self> {
        Self::builder(pool).connect().await
    }

    /// Starts on a locker with other settings.
    pub fn builder(pool: SqlitePool) -> Builder<Sqlite> {
        Builder::new(pool, |pool, options| Box::pin(setup::start(pool, options)))
    }
}

#[async_trait]
impl SharedLocker for SqliteLocker {
    async fn acquire_shared(&self, name: &str) -> Result<Box<dyn Lease>> {
        self.lease(name, Mode::Shared).await
    }

    async fn try_acquire_shared(&self, name: &str) -> Result<Option<Box<dyn Lease>>> {
        self.try_lease(name, Mode::Shared).await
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
