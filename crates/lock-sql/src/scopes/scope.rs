//! What all the levels of one scope share.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use lock_core::{Fence, LockError, Loss};
use sqlx::{Database, Pool};

use super::{borrowed::Borrowed, dialect::Locks, pool_share::PoolShare};
use crate::{clock::Clock, rows::Rows};

/// What all the scopes of one locker share.
pub(super) struct Context<DB: Database> {
    pub(super) pool: Pool<DB>,
    pub(super) share: Arc<PoolShare>,
    pub(super) clock: Clock,
}

pub(super) struct Scope<DB: Database> {
    pub(super) context: Arc<Context<DB>>,
    pub(super) conn: Borrowed<DB>,
    pub(super) locks: Box<dyn Locks<DB>>,
    pub(super) held: Vec<Held>,
    pub(super) state: State,
    /// Nothing has been done in the open transaction that beginning it again would undo.
    pub(super) is_fresh: bool,
    /// Why the open transaction must not commit.
    pub(super) veto: Option<LockError>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum State {
    /// The level at this depth may make a call. If an outer one tries, a callback was dropped.
    Ready(usize),
    /// If another call finds this, the first was dropped or gave up half-way.
    InCall,
    /// The connection has failed, or a lock was found missing.
    Lost,
}

pub(super) struct Held {
    pub(super) name: String,
    pub(super) fence: Fence,
    pub(super) record: Raised,
}

/// How the fence record of a held name was raised.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Raised {
    /// There was none.
    No,
    ForGood,
    /// In the open transaction, at this depth, so that a rollback undoes it.
    At(usize),
}

impl<DB: Database> Scope<DB> {
    /// The connection, for a statement that is part of the transaction's work.
    pub(super) fn used(&mut self) -> &mut DB::Connection {
        self.is_fresh = false;
        &mut self.conn
    }

    pub(super) fn counted(&self, error: LockError) -> LockError {
        self.locks.events().counted(error)
    }

    pub(super) fn query(&mut self, sql: String) -> BoxFuture<'_, sqlx::Result<Rows>> {
        self.locks.dialect().query(&mut self.conn, sql)
    }
}

impl<DB: Database> Drop for Scope<DB> {
    fn drop(&mut self) {
        let reason = match self.state {
            State::Ready(0) => return,
            State::Lost => Loss::ConnectionLost,
            State::Ready(_) | State::InCall => Loss::Released,
        };
        self.locks.abandon(self.conn.take(), reason);
    }
}
