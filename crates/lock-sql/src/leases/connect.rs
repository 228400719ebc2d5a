//! Opening connections of the locker's own.

use std::{pin::pin, time::Duration};

use sqlx::{ConnectOptions, Connection, Database, Pool};
use tokio::time::{sleep, timeout};

use super::fault::Fault;
use crate::options::PATIENCE;

/// sqlx tries again and again at a server that is out of connections, without saying so.
const MAKE_ROOM_AFTER: Duration = Duration::from_millis(300);

/// Opens a connection as `pool` would, `after_connect` included, without taking one of its places.
/// An `essential` one that is slow to come takes the place of the pool's idle ones on the server.
pub(crate) async fn open<DB: Database>(
    pool: &Pool<DB>,
    essential: bool,
) -> Result<DB::Connection, Fault> {
    if pool.is_closed() {
        return Err(sqlx::Error::PoolClosed.into());
    }
    let patience = PATIENCE.min(pool.options().get_acquire_timeout());
    let spare = (pool.options().clone())
        .max_connections(1)
        .min_connections(0)
        .max_lifetime(None)
        .idle_timeout(None)
        .acquire_timeout(patience)
        .connect_lazy_with(quiet_options(pool));
    let mut opening = pin!(spare.acquire());
    let opened = loop {
        tokio::select! {
            opened = &mut opening => break opened,
            () = sleep(MAKE_ROOM_AFTER), if essential => {
                drop(pool.try_acquire().map(|idle| idle.detach()));
            }
        }
    };
    match opened {
        Ok(conn) => Ok(conn.detach()),
        Err(sqlx::Error::PoolTimedOut) => Err(Fault::timed_out(format!(
            "the server is unreachable, or out of connections: it accepted none within {patience:?}"
        ))),
        Err(error) => Err(error.into()),
    }
}

/// One try at a connection, without the pool's `after_connect`.
pub(crate) async fn open_bare<DB: Database>(
    pool: &Pool<DB>,
) -> Option<sqlx::Result<DB::Connection>> {
    timeout(PATIENCE, quiet_options(pool).connect()).await.ok()
}

pub(crate) async fn answers<DB: Database>(pool: &Pool<DB>) -> bool {
    match open_bare(pool).await {
        Some(Ok(conn)) => timeout(PATIENCE, conn.close()).await.is_ok(),
        Some(Err(error)) => !matches!(error, sqlx::Error::Io(_)),
        None => false,
    }
}

/// sqlx would log every long wait as a slow statement.
fn quiet_options<DB: Database>(pool: &Pool<DB>) -> <DB::Connection as Connection>::Options {
    let options = pool.connect_options().as_ref().clone();
    options.disable_statement_logging()
}
