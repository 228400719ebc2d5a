//! One case's database, and ways to look at it from outside.

use std::{fmt::Debug, marker::PhantomData, time::Duration};

use lock_core::{Lease, LockError, LockerExt};
use lock_sql::{Builder, Error, SqlLocker};
pub(crate) use lock_tests::sql::Db;
use lock_tests::{Database, Kind, PATIENCE, Proxy, Server, child::Child, sql::pool};
use sqlx::{Connection, Pool, postgres::PgAdvisoryLock};
use tempfile::TempDir;
use tokio::process::Command;

pub(crate) struct Env<DB> {
    /// `None` on SQLite.
    pub(crate) database: Option<Database>,
    pub(crate) url: String,
    pub(crate) dir: TempDir,
    db: PhantomData<fn() -> DB>,
}

impl<DB: Db> Env<DB> {
    pub(crate) async fn new(kind: Option<Kind>) -> Self {
        match kind {
            Some(kind) => Self::at(Some(kind.database().await)),
            None => Self::at(None),
        }
    }

    pub(crate) fn at(database: Option<Database>) -> Self {
        let dir = TempDir::new().unwrap();
        let file = || format!("sqlite://{}/app.db?mode=rwc", dir.path().display());
        Self {
            url: database.as_ref().map_or_else(file, Database::url),
            database,
            dir,
            db: PhantomData,
        }
    }

    /// A server of the same kind for this case alone.
    pub(crate) async fn private(&self, settings: &[&str]) -> (Server, Self) {
        let server = Server::start(self.database().kind(), settings).await;
        let env = Self::at(Some(server.database().await));
        (server, env)
    }

    pub(crate) async fn proxied(&self) -> (Proxy, Self) {
        let (proxy, database) = self.database().proxied().await;
        (proxy, Self::at(Some(database)))
    }

    pub(crate) fn database(&self) -> &Database {
        self.database.as_ref().expect("a server")
    }

    pub(crate) fn is(&self, kind: Kind) -> bool {
        self.database
            .as_ref()
            .is_some_and(|database| database.kind() == kind)
    }

    /// One of two spellings.
    pub(crate) fn spell<T>(&self, postgres: T, others: T) -> T {
        if self.is(Kind::Postgres) {
            postgres
        } else {
            others
        }
    }

    pub(crate) fn namespace(&self) -> &str {
        self.database.as_ref().map_or("", Database::name)
    }

    pub(crate) fn pool(&self, size: u32) -> Pool<DB> {
        pool(&self.url, size)
    }

    pub(crate) fn builder(&self) -> Builder<DB> {
        DB::builder(self.pool(10), self.namespace())
    }

    pub(crate) async fn locker(&self) -> SqlLocker<DB> {
        self.builder().connect().await.unwrap()
    }

    pub(crate) async fn locker_timing_out(&self, seconds: u64) -> SqlLocker<DB> {
        self.builder()
            .session_timeout(Duration::from_secs(seconds))
            .connect()
            .await
            .unwrap()
    }

    pub(crate) async fn locker_on(&self, pool: &Pool<DB>) -> SqlLocker<DB> {
        DB::builder(pool.clone(), self.namespace())
            .connect()
            .await
            .unwrap()
    }

    /// A locker, another to compete with it, and the table `log` for them to write to.
    pub(crate) async fn pair(&self) -> (SqlLocker<DB>, SqlLocker<DB>) {
        self.run("CREATE TABLE log (n BIGINT PRIMARY KEY)").await;
        (self.locker().await, self.locker().await)
    }

    /// Runs `sql` on a new connection.
    pub(crate) async fn run(&self, sql: &str) -> Vec<i64> {
        let mut conn = DB::Connection::connect(&self.url).await.unwrap();
        let rows = DB::run(&mut conn, sql.to_owned()).await;
        conn.close().await.unwrap();
        rows.unwrap_or_else(|error| panic!("{sql}: {error}"))
    }

    /// Runs `sql` in the server's own client program, and gives what that prints.
    pub(crate) async fn client(&self, sql: &[u8]) -> String {
        let script = self.dir.path().join("script.sql");
        std::fs::write(&script, sql).unwrap();
        let mut client = self.database().client();
        let output = client
            .stdin(std::fs::File::open(script).unwrap())
            .output()
            .await
            .unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    /// What has been committed to `log`.
    pub(crate) async fn log(&self) -> Vec<i64> {
        self.run("SELECT n FROM log ORDER BY n").await
    }

    /// The server's key of `name`, in SQL.
    pub(crate) fn key(&self, name: &str) -> String {
        let advisory = PgAdvisoryLock::new(name).key().as_bigint().unwrap();
        let hash = format!(
            "SHA2(CONCAT('{}', CHAR(0), '{name}'), 256)",
            self.namespace()
        );
        self.spell(advisory.to_string(), hash)
    }

    /// The id of the connection that holds `name`, as the server sees it.
    pub(crate) async fn holder(&self, name: &str) -> Option<i64> {
        let key = self.key(name);
        let postgres = format!(
            "SELECT pid FROM {ADVISORY_LOCKS} AND granted AND (classid::int8 << 32 | objid::int8) = {key}"
        );
        let holders = self
            .run(&self.spell(postgres, format!("SELECT IS_USED_LOCK({key})")))
            .await;
        holders.into_iter().find(|id| *id != 0)
    }

    /// Has the server end the connection that holds `name`, and waits until that has freed it.
    pub(crate) async fn kill_holder(&self, name: &str) {
        let id = self.holder(name).await.expect("a holder");
        let postgres = format!("SELECT pg_terminate_backend({id})::int");
        self.run(&self.spell(postgres, format!("KILL {id}"))).await;
        eventually(async || self.holder(name).await != Some(id)).await;
    }

    /// How many scopes are queued on the server for a named lock.
    pub(crate) async fn waiters(&self) -> usize {
        let postgres = format!("SELECT pid FROM {ADVISORY_LOCKS} AND NOT granted");
        let mysql = "SELECT id FROM information_schema.processlist WHERE db = DATABASE() AND state = 'User lock'";
        self.run(self.spell(&postgres, mysql)).await.len()
    }

    pub(crate) async fn someone_waits(&self) {
        eventually(async || self.waiters().await > 0).await;
    }

    pub(crate) fn worker(&self, timeout: Duration) -> Child {
        let mut worker = Command::new(env!("CARGO_BIN_EXE_sql-worker"));
        Child::spawn(worker.args([
            &self.url,
            self.namespace(),
            &timeout.as_millis().to_string(),
        ]))
    }
}

/// The locks on names in this PostgreSQL database.
pub(crate) const ADVISORY_LOCKS: &str = "pg_locks WHERE locktype = 'advisory' AND objsubid = 1
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database())";

pub(crate) async fn run<DB: Db>(
    conn: &mut DB::Connection,
    sql: impl Into<String>,
) -> Result<Vec<i64>, Error> {
    Ok(DB::run(conn, sql.into()).await?)
}

pub(crate) async fn write<DB: Db>(conn: &mut DB::Connection, n: i64) -> Result<(), Error> {
    run::<DB>(conn, format!("INSERT INTO log VALUES ({n})"))
        .await
        .map(drop)
}

/// The error of a callback that gives up by itself.
pub(crate) fn give_up<T>() -> Result<T, Error> {
    Err(sqlx::Error::RowNotFound.into())
}

pub(crate) fn assert_gave_up(outcome: Result<(), Error>) {
    assert!(
        matches!(outcome, Err(Error::Sqlx(sqlx::Error::RowNotFound))),
        "{outcome:?}"
    );
}

/// Checks the error's code, and returns its message.
#[track_caller]
pub(crate) fn assert_code<T: Debug>(outcome: Result<T, impl Into<Error>>, code: &str) -> String {
    match outcome.map_err(Into::into) {
        Err(Error::Lock(error)) if error.code() == code => error.to_string(),
        outcome => panic!("expected {code}, got {outcome:?}"),
    }
}

#[track_caller]
pub(crate) fn assert_refused<T: Debug>(outcome: Result<T, LockError>, cause: &str) -> String {
    let message = assert_code(outcome, "LOCK_MISCONFIGURED");
    assert!(message.contains(cause), "{message}");
    message
}

pub(crate) async fn is_held<DB: Db>(rival: &SqlLocker<DB>, name: &str) -> bool {
    match rival.try_acquire(name).await.unwrap() {
        Some(lease) => lease.release().await.is_err(),
        None => true,
    }
}

/// For a lock whose end the caller could not await.
pub(crate) async fn assert_freed<DB: Db>(rival: &SqlLocker<DB>, name: &str) {
    let lease = rival.acquire_timeout(name, PATIENCE).await.unwrap();
    lease.release().await.unwrap();
}

pub(crate) async fn eventually(mut done: impl AsyncFnMut() -> bool) {
    let start = std::time::Instant::now();
    while !done().await {
        assert!(start.elapsed() < PATIENCE, "it never happened");
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}
