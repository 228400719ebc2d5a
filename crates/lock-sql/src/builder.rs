use std::{fmt, time::Duration};

use futures_util::future::BoxFuture;
use lock_core::{LockError, Result};
use sqlx::{Database, Pool};

use crate::{
    locker::SqlLocker,
    options::{Isolation, Options},
};

/// Below this, a scheduling hiccup would end every lease.
const SHORTEST_TIMEOUT: Duration = Duration::from_millis(100);
/// PostgreSQL counts its timeouts in 31 bits of milliseconds.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(24 * 24 * 60 * 60);

/// The settings of a [`SqlLocker`], from the `builder` function of each database's locker.
#[must_use = "a builder does nothing until `connect`"]
pub struct Builder<DB: Database> {
    pub(crate) pool: Pool<DB>,
    pub(crate) options: Options,
    start: Start<DB>,
}

type Start<DB> = fn(Pool<DB>, Options) -> BoxFuture<'static, Result<SqlLocker<DB>>>;

impl<DB: Database> Builder<DB> {
    pub(crate) fn new(pool: Pool<DB>, start: Start<DB>) -> Self {
        Self {
            pool,
            options: Options::default(),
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

    /// The most locks that this locker holds at once, in leases and scopes together. Further
    /// callers wait their turn. The default is 512, since a full PostgreSQL lock table takes the
    /// whole server down, and 8 behind a transaction-mode pooler, where each pins a backend.
    pub fn max_held(mut self, locks: usize) -> Self {
        self.options.max_held = Some(locks);
        self
    }

    /// The most connections that this locker opens besides the pool's: 4 by default. One takes the
    /// free names, and each of the others waits in the server's queue for a name that is taken.
    /// Behind a transaction-mode pooler, each lease has one more. SQLite uses none.
    pub fn max_connections(mut self, connections: u32) -> Self {
        self.options.max_connections = connections;
        self
    }

    /// The level of transactions. By default it is [`Isolation::ReadCommitted`], unless the
    /// server's default is serializable or its binary log cannot record that level. SQLite's are
    /// always serializable.
    pub fn isolation(mut self, level: Isolation) -> Self {
        self.options.isolation = Some(level);
        self
    }

    /// Checks the database, creates the objects that are absent, and builds the locker.
    ///
    /// # Errors
    ///
    /// [`LockError::Misconfigured`] for a setting out of range; a standby, a read-only server or a
    /// cluster whose locks do not reach every writer; objects that could repeat a fence; and
    /// objects that this role can neither use nor create, with the SQL to run.
    /// [`LockError::BackendFailed`] if the database does not answer.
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
        let useless = |option| LockError::misconfigured(option, 0, "no lock could ever be granted");
        if self.options.max_held == Some(0) {
            return Err(useless("max_held"));
        }
        if self.options.max_connections == 0 {
            return Err(useless("max_connections"));
        }
        (self.start)(self.pool, self.options).await
    }
}

impl<DB: Database> fmt::Debug for Builder<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Builder").field(&self.options).finish()
    }
}
