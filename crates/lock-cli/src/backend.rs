//! Opening the locker of a location.

use std::{future::pending, pin::Pin, sync::Arc, time::Duration};

use fenced_lock::{
    FileLocker, Inspect, MarkStore, SharedLocker,
    sql::{Builder, MySqlLocker, PgLocker, SqlLocker, SqliteLocker},
};
use sqlx::{
    ConnectOptions, Connection, Database, Pool, pool::PoolOptions, sqlite::SqliteConnectOptions,
};
use tokio::time::{sleep, timeout};

use crate::{failure::Failure, location::Location};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// When to find out why a connection has not come.
const ASK_WHY_AFTER: Duration = Duration::from_millis(500);
/// The pool is needed only at the start and the end, so a long job keeps one connection.
const POOL_IDLE_TIMEOUT: Duration = Duration::from_secs(1);
pub(crate) const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

type Close = Pin<Box<dyn Future<Output = ()>>>;

/// One locker, by each of its capabilities.
pub(crate) struct Backend {
    pub(crate) locks: Arc<dyn MarkStore>,
    pub(crate) inspect: Arc<dyn Inspect>,
    pub(crate) shared: Option<Arc<dyn SharedLocker>>,
    close: Option<Box<dyn FnOnce() -> Close + Send + Sync>>,
}

impl Backend {
    pub(crate) async fn open(
        location: Location,
        session_timeout: Option<Duration>,
    ) -> Result<Self, Failure> {
        Ok(match location {
            Location::Dir(dir) => Self::with_shared(FileLocker::open(dir).await?),
            Location::Sqlite(file) => {
                let options = SqliteConnectOptions::new().filename(&file);
                let pool = pool(options.create_if_missing(true), &format!("{file:?}")).await?;
                let locks = SqliteLocker::connect(pool.clone()).await?;
                Self::with_shared(locks.clone()).closing(locks, pool)
            }
            Location::Postgres {
                server,
                namespace,
                schema,
            } => {
                let pool = pool(*server, "PostgreSQL").await?;
                let mut builder = PgLocker::builder(pool.clone()).namespace(namespace);
                if let Some(schema) = schema {
                    builder = builder.schema(schema);
                }
                let locks = with_timeout(builder, session_timeout).connect().await?;
                Self::with_shared(locks.clone()).closing(locks, pool)
            }
            Location::MySql { server, namespace } => {
                let pool = pool(*server, "MySQL").await?;
                let builder = MySqlLocker::builder(pool.clone()).namespace(namespace);
                let locks = with_timeout(builder, session_timeout).connect().await?;
                Self::exclusive_only(Arc::new(locks.clone())).closing(locks, pool)
            }
        })
    }

    /// Takes leave of the server, which would otherwise log an aborted connection at every run.
    pub(crate) async fn close(self) {
        if let Some(close) = self.close {
            let _ = timeout(CLOSE_TIMEOUT, close()).await;
        }
    }

    fn closing<DB: Database>(mut self, locks: SqlLocker<DB>, pool: Pool<DB>) -> Self {
        self.close = Some(Box::new(|| {
            Box::pin(async move {
                locks.close().await;
                pool.close().await;
            })
        }));
        self
    }

    fn exclusive_only(locks: Arc<impl MarkStore + Inspect + 'static>) -> Self {
        Self {
            inspect: locks.clone(),
            locks,
            shared: None,
            close: None,
        }
    }

    fn with_shared(locks: impl MarkStore + Inspect + SharedLocker + 'static) -> Self {
        let locks = Arc::new(locks);
        Self {
            shared: Some(locks.clone()),
            ..Self::exclusive_only(locks)
        }
    }
}

fn with_timeout<DB: Database>(builder: Builder<DB>, timeout: Option<Duration>) -> Builder<DB> {
    match timeout {
        Some(timeout) => builder.session_timeout(timeout),
        None => builder,
    }
}

pub(crate) async fn pool<DB: Database>(
    options: <DB::Connection as Connection>::Options,
    what: &str,
) -> Result<Pool<DB>, Failure> {
    let pool = PoolOptions::new()
        .acquire_timeout(CONNECT_TIMEOUT)
        .idle_timeout(POOL_IDLE_TIMEOUT)
        .connect_with(options.clone());
    // A pool tries a server that refuses it until its timeout, and then does not say why.
    let refused = async {
        sleep(ASK_WHY_AFTER).await;
        match options.connect().await.err() {
            Some(error @ sqlx::Error::Io(_)) => error,
            _ => pending().await,
        }
    };
    let connected = tokio::select! {
        biased;
        connected = pool => connected,
        error = refused => Err(error),
    };
    connected.map_err(|error| {
        let cause = match error {
            sqlx::Error::PoolTimedOut => {
                format!(
                    "it is unreachable or full, and accepted no connection in {CONNECT_TIMEOUT:?}"
                )
            }
            sqlx::Error::Io(error) => error.to_string(),
            sqlx::Error::Database(error) => error.message().to_owned(),
            error => error.to_string(),
        };
        Failure::unavailable(format_args!("cannot connect to {what}: {cause}"))
    })
}
