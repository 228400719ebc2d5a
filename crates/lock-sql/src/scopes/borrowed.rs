//! A scope's connection.

use std::{
    mem,
    ops::{Deref, DerefMut},
};

use sqlx::{Connection, Database, Pool, pool::PoolConnection};
use tokio::{runtime::Handle, time::timeout};

use super::pool_share::Permit;
use crate::options::PATIENCE;

/// Dropped, it goes back to the pool, or is closed if it has left that.
pub(crate) struct Borrowed<DB: Database> {
    place: Place<DB>,
    pub(super) permit: Option<Permit>,
    /// The runtime that the connection was taken on. sqlx needs one to give it back.
    pub(crate) runtime: Handle,
}

enum Place<DB: Database> {
    InPool(PoolConnection<DB>),
    OutOfPool(DB::Connection, Pool<DB>),
    /// Only in a value that is being dropped or has been emptied for that.
    Gone,
}

impl<DB: Database> Borrowed<DB> {
    pub(super) fn new(conn: PoolConnection<DB>, permit: Permit, runtime: Handle) -> Self {
        Self {
            place: Place::InPool(conn),
            permit: Some(permit),
            runtime,
        }
    }

    pub(super) fn is_in_pool(&self) -> bool {
        matches!(self.place, Place::InPool(_))
    }

    /// Lets `pool` open another connection in its place, if there is room outside.
    pub(super) fn leave_pool(&mut self, pool: &Pool<DB>) {
        if self.is_in_pool()
            && self.permit.as_mut().is_some_and(Permit::leave_pool)
            && let Place::InPool(conn) = mem::replace(&mut self.place, Place::Gone)
        {
            self.place = Place::OutOfPool(conn.detach(), pool.clone());
        }
    }

    /// Moves the connection out of a scope that is being dropped.
    pub(super) fn take(&mut self) -> Self {
        Self {
            place: mem::replace(&mut self.place, Place::Gone),
            permit: self.permit.take(),
            runtime: self.runtime.clone(),
        }
    }

    /// Closes the connection without a word. It counts against the pool's scopes until `self` is
    /// dropped.
    #[cfg(any(feature = "postgres", feature = "mysql"))]
    pub(crate) fn sever(&mut self) {
        let _runtime = Handle::try_current().is_err().then(|| self.runtime.enter());
        if let Place::InPool(conn) = mem::replace(&mut self.place, Place::Gone) {
            drop(conn.detach());
        }
    }

    /// Closes the connection, and waits until it has.
    #[cfg(feature = "sqlite")]
    pub(crate) async fn close(mut self) {
        let _ = match mem::replace(&mut self.place, Place::Gone) {
            Place::InPool(conn) => conn.close().await,
            Place::OutOfPool(conn, _) => conn.close().await,
            Place::Gone => Ok(()),
        };
    }
}

impl<DB: Database> Deref for Borrowed<DB> {
    type Target = DB::Connection;

    fn deref(&self) -> &DB::Connection {
        match &self.place {
            Place::InPool(conn) => conn,
            Place::OutOfPool(conn, _) => conn,
            Place::Gone => unreachable!("a scope has its connection until it is dropped"),
        }
    }
}

impl<DB: Database> DerefMut for Borrowed<DB> {
    fn deref_mut(&mut self) -> &mut DB::Connection {
        match &mut self.place {
            Place::InPool(conn) => conn,
            Place::OutOfPool(conn, _) => conn,
            Place::Gone => unreachable!("a scope has its connection until it is dropped"),
        }
    }
}

impl<DB: Database> Drop for Borrowed<DB> {
    fn drop(&mut self) {
        match mem::replace(&mut self.place, Place::Gone) {
            Place::InPool(conn) => {
                let _runtime = Handle::try_current().is_err().then(|| self.runtime.enter());
                drop(conn);
            }
            Place::OutOfPool(conn, pool) => {
                let permit = self.permit.take();
                self.runtime.spawn(async move {
                    // A database in memory lasts only while it has a connection.
                    if pool.size() == 0 {
                        drop(pool.acquire().await);
                    }
                    let _ = timeout(PATIENCE, conn.close()).await;
                    drop(permit);
                });
            }
            Place::Gone => {}
        }
    }
}
