//! PostgreSQL: session-level advisory locks.

mod fences;
mod setup;

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use futures_util::{TryFutureExt, future::BoxFuture};
use lock_core::{Result, backend::Events};
use sqlx::{
    AssertSqlSafe, Connection, Executor, PgConnection, PgPool, Postgres, Row, SqlSafeStr, SqlStr,
    postgres::PgAdvisoryLock, query_as, query_scalar,
};

use crate::{
    Builder, SqlLocker,
    builder::Options,
    engine::Dialect,
    error::has_code,
    server::{self, Batch, Fault, Server, Step, Waited, isolation_level, millis},
};

/// Named locks across one PostgreSQL database, version 14 or later. They and
/// `sqlx::postgres::PgAdvisoryLock::new(name)` exclude each other.
pub type PgLocker = SqlLocker<Postgres>;

impl PgLocker {
    /// Builds a locker with the default settings.
    ///
    /// # Errors
    ///
    /// As [`Builder::connect`], and it is as cancel safe.
    pub async fn connect(pool: PgPool) -> Result<Self> {
        Self::builder(pool).connect().await
    }

    /// Starts on a locker with other settings.
    pub fn builder(pool: PgPool) -> Builder<Postgres> {
        Builder::new(pool, server::start::<Pg>)
    }
}

struct Pg {
    begin: Arc<str>,
    /// Makes a waiting backend notice that its client has closed, where the platform can.
    watch_client: &'static str,
}

/// The backend at the other end of a link.
struct Backend {
    pid: i32,
    fences: fences::Fences,
}

/// The row of `won` exists before the fence is drawn. See [`fences`] for the shared lock.
const STEP: &str = "
    WITH tried AS MATERIALIZED (SELECT ARRAY(SELECT pg_try_advisory_lock(k) FROM unnest($1) k) won)
    SELECT pg_backend_pid(), won, ARRAY(SELECT pg_advisory_unlock(k) FROM unnest($2) k),
        'public.fenced_lock_fence'::regclass::oid::int8,
        CASE WHEN NOT ($3 OR true = ANY(won)) THEN NULL
             WHEN pg_advisory_xact_lock_shared(1717923427, 1) IS NOT NULL
             THEN nextval('public.fenced_lock_fence') END
    FROM tried";

/// Needs none of our objects, so that releases and heartbeats go on whatever happens to those.
async fn unlock(conn: &mut PgConnection, keys: &[i64]) -> sqlx::Result<(i32, Vec<bool>)> {
    let sql = "SELECT pg_backend_pid(), ARRAY(SELECT pg_advisory_unlock(k) FROM unnest($1) k)";
    query_as(sql).bind(keys).fetch_one(conn).await
}

#[async_trait]
impl Server for Pg {
    type Db = Postgres;
    type Key = i64;
    type Memory = Backend;

    const EVENTS: Events = Events("postgres");
    const DEADLOCK_REPORTS: u8 = 1;

    async fn inspect(
        conn: &mut PgConnection,
        pool: &PgPool,
        options: &Options,
    ) -> Result<Self, Fault> {
        setup::refuse_pooler(conn, pool).await?;
        let default = query_scalar("SHOW default_transaction_isolation");
        let default: String = default.fetch_one(&mut *conn).await?;
        let watch_client = "SET LOCAL client_connection_check_interval = 100;";
        let can_watch = conn
            .execute(AssertSqlSafe(format!("{watch_client} SELECT")))
            .await;
        Ok(Self {
            begin: format!(
                "BEGIN ISOLATION LEVEL {}",
                isolation_level(options, &default)
            )
            .into(),
            watch_client: can_watch.map_or("", |_| watch_client),
        })
    }

    fn key(&self, name: &str) -> i64 {
        // A lock made from a string always has a `bigint` key.
        PgAdvisoryLock::new(name)
            .key()
            .as_bigint()
            .unwrap_or_default()
    }

    async fn prepare(&self, conn: &mut PgConnection, timeout: Duration) -> Result<Backend, Fault> {
        setup::check_and_create(conn).await?;
        let fences = fences::Fences::lift(conn, 0).await?;
        let (idle, lock) = (millis(timeout), millis(timeout / 4));
        // Only the ceiling has to be durable, and a stuck statement must not outlast the deadline.
        let settings = format!(
            "SET idle_session_timeout = {idle}; SET statement_timeout = {idle}; SET lock_timeout = {lock};
             SET synchronous_commit = off; SET plan_cache_mode = force_generic_plan"
        );
        conn.execute(AssertSqlSafe(settings)).await?;
        let (pid, _) = unlock(conn, &[]).await?;
        Ok(Backend { pid, fences })
    }

    async fn step(
        conn: &mut PgConnection,
        backend: &mut Backend,
        batch: &Batch<i64>,
    ) -> Result<Step, Fault> {
        let (pid, won, freed, sequence, drawn) = if batch.take.is_empty() && !batch.draw {
            let (pid, freed) = unlock(conn, &batch.free).await?;
            (pid, Vec::new(), freed, 0, None)
        } else {
            let step = query_as(STEP)
                .bind(&batch.take)
                .bind(&batch.free)
                .bind(batch.draw);
            step.fetch_one(&mut *conn).await?
        };
        if pid != backend.pid {
            return Err(Fault::moved());
        }
        let fence = match drawn {
            Some(drawn) => Some(backend.fences.vouch(conn, sequence, drawn).await?),
            None => None,
        };
        Ok(Step { won, freed, fence })
    }

    async fn try_lock(conn: &mut PgConnection, key: i64) -> sqlx::Result<bool> {
        query_scalar("SELECT pg_try_advisory_lock($1)")
            .bind(key)
            .fetch_one(conn)
            .await
    }

    async fn wait(
        &self,
        conn: &mut PgConnection,
        key: i64,
        wait: Duration,
    ) -> sqlx::Result<Waited> {
        // sqlx does not know of a `BEGIN` that was sent as plain SQL.
        let began_earlier = "SELECT now() <> statement_timestamp()";
        let in_transaction =
            conn.is_in_transaction() || conn.fetch_one(began_earlier).await?.try_get(0)?;
        let (begin, undo) = match in_transaction {
            true => (
                "SAVEPOINT fenced_lock",
                "ROLLBACK TO fenced_lock; RELEASE fenced_lock",
            ),
            false => ("BEGIN", "ROLLBACK"),
        };
        // A timeout can race with the grant. Waiting for a transaction lock settles that, since the
        // undo frees it either way, along with the settings; only the session lock stays.
        let (wait, watch_client) = (millis(wait), self.watch_client);
        let sql = format!(
            "{begin}; SET LOCAL statement_timeout = 0; SET LOCAL lock_timeout = {wait}; {watch_client}
             SELECT pg_advisory_xact_lock('{key}'::int8); SELECT pg_advisory_lock('{key}'::int8); {undo}"
        );
        let waited = match conn.execute(AssertSqlSafe(sql)).await {
            Ok(_) => return Ok(Waited::Granted),
            Err(error) if has_code(&error, "55P03") => Waited::TimedOut,
            Err(error) if has_code(&error, "40P01") => Waited::Deadlock(error),
            Err(error) => return Err(error),
        };
        conn.execute(undo).await?;
        Ok(waited)
    }

    async fn unlock(conn: &mut PgConnection, keys: &[i64]) -> sqlx::Result<Vec<bool>> {
        Ok(unlock(conn, keys).await?.1)
    }

    fn commit(&self, outer: &[i64], own: &[i64]) -> String {
        // Only an unlock tells whether a lock is held, so a transaction lock covers it until the
        // commit. The cast fails if it was not held.
        let check = |key| {
            format!(
                "SELECT (CASE WHEN NOT pg_try_advisory_xact_lock('{key}'::int8) THEN 'lost {key}'
                 WHEN pg_advisory_unlock('{key}'::int8) THEN '1' ELSE 'lost {key}' END)::int;"
            )
        };
        let keep = |key| format!("{} SELECT pg_advisory_lock('{key}'::int8);", check(key));
        match outer
            .iter()
            .map(keep)
            .chain(own.iter().map(check))
            .collect::<String>()
        {
            // In an aborted transaction every statement fails but the commit.
            checks if checks.is_empty() => {
                "SET CONSTRAINTS ALL IMMEDIATE; COMMIT AND CHAIN".to_owned()
            }
            checks => checks + "COMMIT AND CHAIN",
        }
    }
}

#[async_trait]
impl Dialect<Postgres> for Pg {
    fn run<'c>(&self, conn: &'c mut PgConnection, sql: SqlStr) -> BoxFuture<'c, sqlx::Result<()>> {
        Box::pin(conn.execute(sql).map_ok(drop))
    }

    fn begin(&self) -> SqlStr {
        AssertSqlSafe(Arc::clone(&self.begin)).into_sql_str()
    }

    fn row_lock(&self, shared: bool) -> Option<&'static str> {
        Some(if shared { "FOR SHARE" } else { "FOR UPDATE" })
    }

    async fn raise_fence(
        &self,
        conn: &mut PgConnection,
        resource: &[u8],
        fence: i64,
    ) -> sqlx::Result<i64> {
        let sql = "INSERT INTO public.fenced_lock_resource AS seen VALUES ($1, $2)
                   ON CONFLICT (id) DO UPDATE SET fence = greatest(seen.fence, $2) RETURNING fence";
        query_scalar(sql)
            .bind(resource)
            .bind(fence)
            .fetch_one(conn)
            .await
    }
}

/// Whether the server cannot lock the rows of such a query, as with DISTINCT or GROUP BY.
pub(crate) fn refuses_row_lock(error: &sqlx::Error) -> bool {
    // The clause is in the message in every language.
    let names = |clause: &&str| error.to_string().contains(clause);
    has_code(error, "0A000") && ["FOR UPDATE", "FOR SHARE"].iter().any(names)
}
