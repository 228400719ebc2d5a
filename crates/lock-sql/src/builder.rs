use std::{fmt, sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use lock_core::{LockError, Result};
use sqlx::{Database, Pool};

use crate::{SqlLocker, engine::Engine};

/// Below this, a scheduling hiccup would end every lease.
const SHORTEST_TIMEOUT: Duration = Duration::from_millis(100);
/// PostgreSQL counts its timeouts in 31 bits of milliseconds.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(24 * 24 * 60 * 60);

/// The settings of a [`SqlLocker`], from the `builder` function of each database's locker.
#[must_use = "a builder does nothing until `connect`"]
pub struct Builder<DB: Database> {
    pool: Pool<DB>,
    pub(crate) options: Options,
    start: Start<DB>,
}

type Start<DB> = fn(Pool<DB>, Options) -> BoxFuture<'static, Result<Arc<dyn Engine<DB>>>>;

#[derive(Debug)]
pub(crate) struct Options {
    pub(crate) session_timeout: Duration,
    pub(crate) max_held: usize,
    pub(crate) isolation: Option<Isolation>,
    #[cfg(feature = "mysql")]
    pub(crate) namespace: String,
    #[cfg(feature = "sqlite")]
    pub(crate) in_process_only: bool,
}

/// The isolation level of a locker's transactions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Isolation {
    /// Each statement sees all that was committed before it, and so the last holder's writes.
    ReadCommitted,
    /// A snapshot taken before a wait for a lock hides the last holder's writes.
    RepeatableRead,
    /// The server fails a transaction that it cannot put in order; retry it.
    Serializable,
}

impl<DB: Database> Builder<DB> {
    pub(crate) fn new(pool: Pool<DB>, start: Start<DB>) -> Self {
        let options = Options {
            session_timeout: Duration::from_secs(30),
            max_held: 512,
            isolation: None,
            #[cfg(feature = "mysql")]
            namespace: String::new(),
            #[cfg(feature = "sqlite")]
            in_process_only: false,
        };
        Self {
            pool,
            options,
            start,
        }
    }

    /// How long a server keeps the leases of a client that has gone silent: 30 s by default, and
    /// from 100 ms to 24 days. The client gives them up after four fifths of that. MySQL rounds it
    /// up to whole seconds. SQLite has no such silence, and its leases never expire.
    pub fn session_timeout(mut self, timeout: Duration) -> Self {
        self.options.session_timeout = timeout;
        self
    }

    /// The most locks that this locker holds at once, in leases and scopes together: 512 by
    /// default. A full PostgreSQL lock table takes the whole server down.
    pub fn max_held(mut self, locks: usize) -> Self {
        self.options.max_held = locks;
        self
    }

    /// The level of transactions. By default it is [`Isolation::ReadCommitted`], unless the
    /// server's default is serializable. SQLite's are always serializable.
    pub fn isolation(mut self, level: Isolation) -> Self {
        self.options.isolation = Some(level);
        self
    }

    /// Checks the database, creates the objects that are absent, and builds the locker.
    ///
    /// # Errors
    ///
    /// [`LockError::Misconfigured`] for a setting out of range; a standby, a read-only server or a
    /// transaction-mode pooler; objects that could repeat a fence; and objects that this role can
    /// neither use nor create, with the SQL to run. [`LockError::BackendFailed`] if the database
    /// does not answer.
    ///
    /// # Cancel safety
    ///
    /// It can be dropped at any point, and called again.
    pub async fn connect(self) -> Result<SqlLocker<DB>> {
        let timeout = self.options.session_timeout;
        if !(SHORTEST_TIMEOUT..=LONGEST_TIMEOUT).contains(&timeout) {
            let cause = "it must be from 100 ms to 24 days";
            return Err(LockError::misconfigured("session_timeout", timeout, cause));
        }
        if self.options.max_held == 0 {
            let cause = "no lock could ever be granted";
            return Err(LockError::misconfigured("max_held", 0, cause));
        }
        let engine = (self.start)(self.pool.clone(), self.options).await?;
        Ok(SqlLocker::new(self.pool, engine))
    }
}

impl<DB: Database> fmt::Debug for Builder<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Builder").field(&self.options).finish()
    }
}
