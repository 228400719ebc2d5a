//! The SQL of a scope's named locks on one kind of server.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use lock_core::Fence;
use sqlx::Database;

use crate::{
    leases::{driver::Driver, fault::Fault, rules::Key},
    scopes::dialect::{Access, Dialect, LockFailure, LockRequest, Position, Record},
    token::Token,
};

#[async_trait]
pub(crate) trait LockSql<DB: Database>: Dialect<DB> {
    /// Makes the connection of a transaction that is a whole scope known by that scope's token.
    fn mark(&self, _: Token) -> String {
        String::new()
    }

    /// With a token, it does what [`mark`](Self::mark) does too.
    fn begin(&self, mark: Option<Token>) -> String;

    fn after_rollback(&self, scope: Option<Token>) -> Option<String>;

    fn session(&self, scope: Token) -> Option<[String; 2]>;

    /// Whether the locker must first find out, by reconnecting if need be, that no pooler has come.
    fn needs_fresh_look(&self, _: Position) -> bool {
        false
    }

    async fn try_lock(
        &self,
        conn: &mut DB::Connection,
        attempt: &Attempt<'_>,
    ) -> Result<Option<Stamp>, LockFailure>;

    /// Waits in the server's queue for at most `limit`, or until an interrupt of the token. Unless
    /// this fails, the connection's transaction and settings are as before.
    async fn wait(
        &self,
        conn: &mut DB::Connection,
        attempt: &Attempt<'_>,
        limit: Duration,
    ) -> sqlx::Result<Waited>;

    /// Whether a new wait leaves nothing of the last behind, so that an index build can get by.
    fn can_restart(&self, position: Position, holds_others: bool) -> bool;

    /// Resolves, with the reason, if the wait is in a cycle that the server cannot see.
    fn hidden_deadlock<'a>(
        &'a self,
        driver: &'a Arc<Driver>,
        attempt: &'a Attempt<'_>,
    ) -> BoxFuture<'a, &'static str>;

    /// Proves that the connection, and so its lock, has outlasted a draw on another. Says whether
    /// the name has a fence record, if this connection can tell.
    async fn confirm(
        &self,
        conn: &mut DB::Connection,
        attempt: &Attempt<'_>,
    ) -> Result<Option<bool>, Fault>;

    /// Raises a record on the locker's own connection, where no rollback of the scope undoes it.
    async fn raise_aside(&self, driver: &Arc<Driver>, access: Access) -> Result<Record, Fault>;

    /// Frees the keys, or only looks at them unless it is to `free`. Says whether each was held.
    async fn held(
        &self,
        conn: &mut DB::Connection,
        keys: &[Key],
        free: bool,
    ) -> sqlx::Result<Vec<bool>>;

    /// Statements that commit and free `own`, after which a `ROLLBACK` does nothing. They fail first
    /// if the transaction is not whole, or, naming the key, if one of either list is not held.
    fn commit(&self, outer: &[Key], own: &[Key], scope: Option<Token>) -> String;

    /// A key as it appears in such a failure.
    fn spell(&self, key: Key) -> String;

    /// Resolves once the server is done with a scope whose connection has been closed.
    async fn stop_abandoned(&self, driver: &Arc<Driver>, scope: Token);
}

pub(crate) struct Attempt<'a> {
    pub(crate) request: &'a LockRequest<'a>,
    pub(crate) key: Key,
    pub(crate) token: Token,
    /// See [`LockSql::can_restart`].
    pub(crate) can_restart: bool,
}

/// What came with a grant.
#[derive(Default)]
pub(crate) struct Stamp {
    /// A durable fence, and whether the name has a fence record.
    pub(crate) fence: Option<(Fence, bool)>,
    /// The locker should draw a fence soon, so that scopes can go on drawing their own.
    pub(crate) wants_refresh: bool,
    /// The locker's own connection may be waiting for a backend that scopes have pinned.
    pub(crate) is_pooled: bool,
}

pub(crate) enum Waited {
    Granted(Stamp),
    /// The limit has passed, or the wait was interrupted.
    Ended,
    Deadlock(sqlx::Error),
}

impl Position {
    /// Room is given back when a lock ends, which is not seen in the caller's own transaction.
    pub(crate) fn takes_room(self) -> bool {
        match self {
            #[cfg(feature = "postgres")]
            Self::Callers => false,
            _ => true,
        }
    }
}
