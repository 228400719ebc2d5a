//! MySQL and MariaDB: `GET_LOCK`.

mod setup;

use std::{fmt, sync::Arc, time::Duration};

use async_trait::async_trait;
use futures_util::{TryFutureExt, future::BoxFuture};
use lock_core::{Fence, LockError, Result, backend::Events};
use sha2::{Digest, Sha256};
use sqlx::{
    AssertSqlSafe, Executor, MySql, MySqlConnection, MySqlPool, Row, SqlSafeStr, SqlStr,
    mysql::{MySqlDatabaseError, MySqlRow},
    query, query_scalar,
};

use crate::{
    Builder, SqlLocker,
    builder::Options,
    engine::Dialect,
    server::{self, Batch, Fault, Server, Step, Waited, isolation_level, millis},
};

/// Named locks across one MySQL 8 or MariaDB server, whichever of its databases each locker uses.
pub type MySqlLocker = SqlLocker<MySql>;

impl MySqlLocker {
    /// Builds a locker with the default settings.
    ///
    /// # Errors
    ///
    /// As [`Builder::connect`], and it is as cancel safe.
    pub async fn connect(pool: MySqlPool) -> Result<Self> {
        Self::builder(pool).connect().await
    }

    /// Starts on a locker with other settings.
    pub fn builder(pool: MySqlPool) -> Builder<MySql> {
        Builder::new(pool, |pool, options| {
            if options.namespace.contains('\0') {
                let error =
                    LockError::misconfigured("namespace", options.namespace, "it contains NUL");
                return Box::pin(async { Err(error) });
            }
            server::start::<My>(pool, options)
        })
    }
}

impl Builder<MySql> {
    /// Separates applications on one server: only lockers with the same namespace exclude each
    /// other. It is empty by default, and may be any text without NUL.
    pub fn namespace(mut self, namespace: impl Into<String>) -> Self {
        self.options.namespace = namespace.into();
        self
    }
}

struct My {
    /// The namespace and a NUL, hashed so far.
    prefix: Sha256,
    mariadb: bool,
    begin: Arc<str>,
    /// Undoes the settings of `begin`, after a rollback.
    reset: Arc<str>,
    /// As the pool has it.
    autocommit: bool,
    serializable: bool,
}

/// A hash, in hex: the servers cut, fold and refuse names in different ways.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Key([u8; 32]);

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

#[async_trait]
impl Server for My {
    type Db = MySql;
    type Key = Key;
    /// The connection's id.
    type Memory = u64;

    const EVENTS: Events = Events("mysql");
    /// Two waits that start together can both be refused. Random pauses leave one victim.
    const DEADLOCK_REPORTS: u8 = 3;

    async fn inspect(
        conn: &mut MySqlConnection,
        _: &MySqlPool,
        options: &Options,
    ) -> Result<Self, Fault> {
        let server = select(conn, "SELECT VERSION() LIKE '%MariaDB%', @@autocommit").await?;
        let (mariadb, autocommit) = (server.try_get(0)?, server.try_get(1)?);
        let prefix = variable_prefix(mariadb);
        let default = select(conn, AssertSqlSafe(format!("SELECT @@{prefix}_isolation"))).await?;
        let level = isolation_level(options, default.try_get_unchecked(0)?);
        // If a deadlock ends the transaction, what follows must not commit piecemeal, and the
        // savepoint's absence shows at the end. If a drop ends it, later writes must fail.
        let begin = format!(
            "SET SESSION autocommit = 0, {prefix}_read_only = 1; SET TRANSACTION ISOLATION LEVEL {level};
             START TRANSACTION READ WRITE; SAVEPOINT fenced_lock_whole"
        );
        // sqlx queues no rollback if it has lost count, and the `SET` would then commit.
        let reset =
            format!("ROLLBACK; SET SESSION {prefix}_read_only = 0, autocommit = {autocommit}");
        Ok(Self {
            prefix: Sha256::new()
                .chain_update(&options.namespace)
                .chain_update([0]),
            mariadb,
            begin: begin.into(),
            reset: reset.into(),
            autocommit,
            serializable: level == "SERIALIZABLE",
        })
    }

    fn key(&self, name: &str) -> Key {
        Key(self.prefix.clone().chain_update(name).finalize().into())
    }

    async fn prepare(&self, conn: &mut MySqlConnection, timeout: Duration) -> Result<u64, Fault> {
        conn.execute("SET autocommit = 1").await?;
        let id = select(conn, "SELECT CONNECTION_ID()")
            .await?
            .try_get_unchecked(0)?;
        setup::check_and_create(conn, id, self.mariadb).await?;
        // A stuck draw must not outlast the deadline.
        let (idle, lock) = (seconds(timeout), seconds(timeout / 4));
        let settings = format!(
            "SET SESSION wait_timeout = {idle}, innodb_lock_wait_timeout = {lock}, lock_wait_timeout = {lock}"
        );
        conn.execute(AssertSqlSafe(settings)).await?;
        Ok(id)
    }

    async fn step(
        conn: &mut MySqlConnection,
        id: &mut u64,
        batch: &Batch<Key>,
    ) -> Result<Step, Fault> {
        if batch.draw && batch.take.is_empty() && batch.free.is_empty() {
            let (won, freed, fence) = (Vec::new(), Vec::new(), Some(draw(conn, *id).await?));
            return Ok(Step { won, freed, fence });
        }
        let calls = calls(&batch.take, &batch.free);
        let row = select(
            conn,
            AssertSqlSafe(format!(
                "SELECT {calls} AS done, CONNECTION_ID(), @@read_only"
            )),
        )
        .await?;
        if row.try_get_unchecked::<u64, _>(1)? != *id {
            return Err(Fault::moved());
        }
        // As a primary does when it is demoted; its successor knows nothing of these locks.
        if row
            .try_get_unchecked::<&str, _>(2)
            .is_ok_and(|flag| !matches!(flag, "0" | "OFF"))
        {
            return Err(Fault::broken("the server has become read-only"));
        }
        let mut won = outcomes(&row)?;
        let freed = won.split_off(batch.take.len().min(won.len()));
        let mut fence = None;
        if batch.draw || won.contains(&true) {
            fence = Some(draw(conn, *id).await?);
        }
        Ok(Step { won, freed, fence })
    }

    async fn try_lock(conn: &mut MySqlConnection, key: Key) -> sqlx::Result<bool> {
        let row = select(
            conn,
            AssertSqlSafe(format!("SELECT {} AS done", calls(&[key], &[]))),
        )
        .await?;
        Ok(outcomes(&row)? == [true])
    }

    async fn wait(
        &self,
        conn: &mut MySqlConnection,
        key: Key,
        wait: Duration,
    ) -> sqlx::Result<Waited> {
        // MySQL rounds the wait to seconds, so the statement's own limit ends it.
        let (millis, seconds) = (millis(wait), seconds(wait));
        let sql = match self.mariadb {
            true => format!(
                "SET STATEMENT max_statement_time = 0 FOR SELECT GET_LOCK('{key}', {millis} / 1000)"
            ),
            false => {
                format!("SELECT /*+ MAX_EXECUTION_TIME({millis}) */ GET_LOCK('{key}', {seconds})")
            }
        };
        match select(conn, AssertSqlSafe(sql)).await {
            Ok(row) => match row.try_get(0)? {
                Some(true) => Ok(Waited::Granted),
                Some(false) => Ok(Waited::TimedOut),
                None => Err(interrupted()),
            },
            Err(error) => match error_number(&error) {
                // The limit can strike just after the grant.
                Some(3024) => Self::unlock(conn, &[key]).await.map(|_| Waited::TimedOut),
                Some(3058 | 1213) => {
                    conn.execute("DO SLEEP(RAND() / 50)").await?;
                    Ok(Waited::Deadlock(error))
                }
                _ => Err(error),
            },
        }
    }

    async fn unlock(conn: &mut MySqlConnection, keys: &[Key]) -> sqlx::Result<Vec<bool>> {
        outcomes(
            &select(
                conn,
                AssertSqlSafe(format!("SELECT {} AS done", calls(&[], keys))),
            )
            .await?,
        )
    }

    fn commit(&self, outer: &[Key], own: &[Key]) -> String {
        // A key is no value for the variable, so the first lock that is not held fails the `SET`.
        let lost =
            |key| format!("IF(NOT IS_USED_LOCK('{key}') <=> CONNECTION_ID(), '{key}', NULL), ");
        let lost: String = outer.iter().chain(own).map(lost).collect();
        let prefix = variable_prefix(self.mariadb);
        // Turning `autocommit` on commits, in one statement fewer.
        let commit = if self.autocommit {
            ", autocommit = 1"
        } else {
            "; COMMIT"
        };
        let free = if own.is_empty() {
            String::new()
        } else {
            format!("; DO {}", calls(&[], own))
        };
        format!(
            "RELEASE SAVEPOINT fenced_lock_whole; SET SESSION {prefix}_read_only = COALESCE({lost}'OFF'){commit}{free}"
        )
    }
}

#[async_trait]
impl Dialect<MySql> for My {
    fn run<'c>(
        &self,
        conn: &'c mut MySqlConnection,
        sql: SqlStr,
    ) -> BoxFuture<'c, sqlx::Result<()>> {
        Box::pin(conn.execute(sql).map_ok(drop))
    }

    fn begin(&self) -> SqlStr {
        AssertSqlSafe(Arc::clone(&self.begin)).into_sql_str()
    }

    fn after_rollback(&self) -> Option<SqlStr> {
        Some(AssertSqlSafe(Arc::clone(&self.reset)).into_sql_str())
    }

    fn row_lock(&self, shared: bool) -> Option<&'static str> {
        Some(match (shared, self.mariadb) {
            (false, _) => "FOR UPDATE",
            (true, false) => "FOR SHARE",
            (true, true) => "LOCK IN SHARE MODE",
        })
    }

    async fn raise_fence(
        &self,
        conn: &mut MySqlConnection,
        resource: &[u8],
        fence: i64,
    ) -> sqlx::Result<i64> {
        let exists = query("SELECT 1 FROM fenced_lock_resource WHERE id = ?").bind(resource);
        // When serializable, that read takes a shared lock, and two upgrades of it deadlock.
        if !self.serializable && exists.fetch_all(&mut *conn).await?.is_empty() {
            // Two that wait for another's new row deadlock if it rolls back. The gate admits one.
            let id = hex::encode(resource);
            let gate = format!("'fenced_lock_resource {:.40}'", id);
            let insert = format!(
                "DO GET_LOCK({gate}, @@innodb_lock_wait_timeout);
                 INSERT INTO fenced_lock_resource VALUES (x'{id}', {fence}) ON DUPLICATE KEY UPDATE id = id"
            );
            let inserted = conn.execute(AssertSqlSafe(insert)).await;
            conn.execute(AssertSqlSafe(format!("DO RELEASE_LOCK({gate})")))
                .await?;
            inserted?;
        }
        let raise = "INSERT INTO fenced_lock_resource VALUES (?, ?)
            ON DUPLICATE KEY UPDATE fence = GREATEST(fence, ?)";
        query(raise)
            .bind(resource)
            .bind(fence)
            .bind(fence)
            .execute(&mut *conn)
            .await?;
        let highest =
            query_scalar("SELECT fence FROM fenced_lock_resource WHERE id = ? FOR UPDATE");
        let highest = highest.bind(resource).fetch_all(conn).await?.pop();
        highest.ok_or(sqlx::Error::RowNotFound)
    }
}

/// Raises the counter, which the commit makes durable. The server's clock is its floor, so that
/// lockers in different databases, which share locks but not counters, share an order.
async fn draw(conn: &mut MySqlConnection, id: u64) -> Result<Fence, Fault> {
    let draw = "UPDATE fenced_lock_state SET fence = LAST_INSERT_ID(GREATEST(fence + 1,
            TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))))
        WHERE id = 1 AND CONNECTION_ID() = ? AND CONCAT(@@read_only) IN ('0', 'OFF')";
    let drawn = query(draw).bind(id).execute(conn).await?;
    let fence = Fence::new(drawn.last_insert_id()).filter(|_| drawn.rows_affected() == 1);
    let why =
        "no fence was drawn: the server is read-only, or the session or its state row is gone";
    fence.ok_or_else(|| Fault::broken(why))
}

/// An expression that tries and frees locks, and gives a character for each.
fn calls(take: &[Key], free: &[Key]) -> String {
    let take = take
        .iter()
        .map(|key| format!(", IFNULL(GET_LOCK('{key}', 0), 2)"));
    let free = free
        .iter()
        .map(|key| format!(", IFNULL(RELEASE_LOCK('{key}'), 0)"));
    format!("CONCAT(''{})", take.chain(free).collect::<String>())
}

/// Reads the result of [`calls`].
fn outcomes(row: &MySqlRow) -> sqlx::Result<Vec<bool>> {
    let outcome = |digit| match digit {
        b'0' => Ok(false),
        b'1' => Ok(true),
        _ => Err(interrupted()),
    };
    row.try_get_unchecked::<&str, _>(0)?
        .bytes()
        .map(outcome)
        .collect()
}

fn interrupted() -> sqlx::Error {
    sqlx::Error::Protocol("GET_LOCK was interrupted".to_owned())
}

/// The last row of some statements. sqlx's `fetch_one` would not wait for an error that follows it.
async fn select(conn: &mut MySqlConnection, sql: impl SqlSafeStr) -> sqlx::Result<MySqlRow> {
    let row = conn.fetch_all(sql.into_sql_str()).await?.pop();
    row.ok_or(sqlx::Error::RowNotFound)
}

/// How the names of the variables about transactions begin.
fn variable_prefix(mariadb: bool) -> &'static str {
    if mariadb { "tx" } else { "transaction" }
}

fn seconds(span: Duration) -> u128 {
    millis(span).div_ceil(1000)
}

pub(crate) fn error_number(error: &sqlx::Error) -> Option<u16> {
    let error = error
        .as_database_error()?
        .try_downcast_ref::<MySqlDatabaseError>()?;
    Some(error.number())
}
