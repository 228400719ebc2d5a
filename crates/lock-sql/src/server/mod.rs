//! What PostgreSQL and MySQL share: starting a locker, and the course of a scope's locks.

pub(crate) mod dialect;
mod locks;
mod waiting;

use std::{sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use lock_core::{LockError, Result};
use sqlx::{Database, Pool};
use tokio::time::timeout;

use crate::{
    leases::{
        dialect::Server,
        driver::Driver,
        fault::Fault,
        locker::ServerLocker,
        rules::{Limits, SETUP_LIMIT},
        runtime::Runtime,
    },
    leasing::Leasing,
    locker::SqlLocker,
    options::{Isolation, MAX_HELD, Options},
    scopes::Scopes,
};
use dialect::LockSql;
use locks::ServerLocks;

/// Behind a transaction-mode pooler each lease pins a backend, and PgBouncer has 20 by default.
const MAX_HELD_POOLED: usize = 8;

/// A server that has been checked, with what the first look at it has found.
pub(crate) trait Inspected<DB: Database>: Server + Sized {
    /// The longest that one wait lasts before it starts afresh, at the back of the queue.
    const LONGEST_WAIT: Duration;

    /// The connection that it uses is the one that [`Server::open`] first gives.
    fn inspect(pool: Pool<DB>, options: Options) -> BoxFuture<'static, Result<Self, Fault>>;

    fn is_pooled(&self) -> bool;

    /// The SQL for a scope that begins now.
    fn scope_sql(&self) -> Arc<dyn LockSql<DB>>;
}

pub(crate) async fn start<DB: Database, S: Inspected<DB>>(
    pool: Pool<DB>,
    options: Options,
) -> Result<SqlLocker<DB>> {
    if options.namespace.contains('\0') {
        let cause = "it contains NUL";
        return Err(LockError::misconfigured(
            "namespace",
            options.namespace,
            cause,
        ));
    }
    let runtime = Runtime::shared();
    let runtime = runtime.map_err(|cause| LockError::backend_failed("connect", None, cause))?;
    let inspect = S::inspect(pool.clone(), options.clone());
    let inspect = async {
        timeout(SETUP_LIMIT, inspect)
            .await
            .map_err(|_| Fault::silent())?
    };
    let server = runtime.run(Box::pin(inspect)).await;
    let server = Arc::new(server.map_err(|fault| fault.into_error("connect", None))?);

    let pooled = server.is_pooled();
    let limits = Limits {
        session_timeout: options.session_timeout,
        max_connections: options.max_connections as usize,
        max_held: (options.max_held).unwrap_or(if pooled { MAX_HELD_POOLED } else { MAX_HELD }),
        longest_wait: S::LONGEST_WAIT,
        pooled,
    };
    let driver = Driver::start(server.clone(), limits, runtime, pool.close_event());
    let leasing: Arc<dyn Leasing> = Arc::new(ServerLocker::new(Arc::clone(&driver)));
    driver
        .ping()
        .await
        .map_err(|fault| fault.into_error("connect", None))?;

    let (room, clock) = (Arc::clone(&driver.room), driver.clock.clone());
    let enter = move || ServerLocks::enter(&driver, server.scope_sql(), S::LONGEST_WAIT);
    let scopes = Scopes::new(pool, &room, clock, options.namespace, Box::new(enter));
    Ok(SqlLocker { leasing, scopes })
}

/// The level of transactions, where they have to be serializable by default or do not.
pub(crate) fn isolation(options: &Options, serializable: bool) -> Isolation {
    options.isolation.unwrap_or(match serializable {
        true => Isolation::Serializable,
        false => Isolation::ReadCommitted,
    })
}

impl Isolation {
    pub(crate) fn sql(self) -> &'static str {
        match self {
            Self::ReadCommitted => "READ COMMITTED",
            Self::RepeatableRead => "REPEATABLE READ",
            Self::Serializable => "SERIALIZABLE",
        }
    }
}

/// Whole milliseconds, rounded up: to a server, zero means no limit.
pub(crate) fn millis(span: Duration) -> u128 {
    span.as_nanos().div_ceil(1_000_000).max(1)
}
