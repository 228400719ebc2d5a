//! One case's database, and ways to look at it from outside.

use std::{collections::VecDeque, fmt::Debug, marker::PhantomData, time::Duration};

use lock_core::{Fence, Lease, LockerExt};
use lock_sql::{Builder, Error, SqlLocker};
pub(crate) use lock_tests::sql::Db;
use lock_tests::{Database, Kind, PATIENCE, Proxy, Server, child::Child, sql::pool};
use sqlx::{Connection, Pool, Postgres, postgres::PgAdvisoryLock};
use tempfile::TempDir;
use tokio::{
    process::Command,
    time::{sleep, timeout},
};

pub(crate) struct Env<DB> {
    /// `None` on SQLite.
    pub(crate) database: Option<Database>,
    pub(crate) url: String,
    pub(crate) dir: TempDir,
    /// The pooler in front of the database, and the way past it.
    pooler: Option<(Server, Database)>,
    db: PhantomData<fn() -> DB>,
}

impl Env<Postgres> {
    pub(crate) async fn behind_pgbouncer() -> Self {
        Self::new(Some(Kind::Postgres)).await.pooled(&[]).await
    }

    /// Changes a setting of a private server, on open connections too.
    pub(crate) async fn reconfigure(&self, setting: &str, value: &str) {
        self.run(&format!("ALTER SYSTEM SET {setting} = '{value}'"))
            .await;
        self.run("SELECT pg_reload_conf()::int").await;
        let changed = format!("SELECT (current_setting('{setting}') = '{value}')::int");
        eventually(async || self.run(&changed).await == [1]).await;
    }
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
            pooler: None,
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

    /// The same database through a PgBouncer of its own, in transaction mode.
    pub(crate) async fn pooled(&self, settings: &[&str]) -> Self {
        let (pooler, database) = self.database().pooled(settings).await;
        Self {
            pooler: Some((pooler, self.database().clone())),
            ..Self::at(Some(database))
        }
    }

    /// The same database with no pooler in between.
    pub(crate) fn direct(&self) -> Self {
        let behind = self.pooler.as_ref().map(|(_, database)| database);
        Self::at(Some(behind.unwrap_or(self.database()).clone()))
    }

    /// The same database for a new role with no rights, which is named as the database is.
    pub(crate) async fn role(&self) -> Self {
        let role = self.namespace();
        let postgres = format!("CREATE ROLE {role} LOGIN");
        self.run(&self.spell(postgres, format!("CREATE USER {role}@'127.0.0.1'")))
            .await;
        Self {
            url: self.database().url_as(role),
            ..Self::at(self.database.clone())
        }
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

    pub(crate) async fn connection(&self) -> DB::Connection {
        DB::Connection::connect(&self.url).await.unwrap()
    }

    /// Runs `sql` on a new connection.
    pub(crate) async fn run(&self, sql: &str) -> Vec<i64> {
        let mut conn = self.connection().await;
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

    /// The id under which the fence of the resource `a` is recorded, in SQL.
    pub(crate) fn id_of_a(&self) -> String {
        let id = "ca978112ca1bbdcafac231b39a23dc4da786eff8147c4e72b9807785afee48bb";
        self.spell(format!("'\\x{id}'"), format!("x'{id}'"))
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

    /// How many connections are queued on the server for a named lock.
    pub(crate) async fn waiters(&self) -> usize {
        let postgres = format!("SELECT pid FROM {ADVISORY_LOCKS} AND NOT granted");
        let mysql = "SELECT id FROM information_schema.processlist WHERE db = DATABASE() AND state = 'User lock'";
        self.run(self.spell(&postgres, mysql)).await.len()
    }

    pub(crate) async fn someone_waits(&self) {
        self.queued(1).await;
    }

    pub(crate) async fn queued(&self, waiters: usize) {
        eventually(async || self.waiters().await >= waiters).await;
    }

    /// Lists the other connections to this database.
    fn others(&self) -> &'static str {
        self.spell(
            "SELECT pid FROM pg_stat_activity WHERE datname = current_database()
                AND backend_type = 'client backend' AND pid <> pg_backend_pid()",
            "SELECT id FROM information_schema.processlist WHERE db = DATABASE() AND id <> CONNECTION_ID()",
        )
    }

    pub(crate) async fn connections(&self) -> usize {
        self.run(self.others()).await.len()
    }

    /// The most connections that the server has during `work`. It takes a moment to see one go, so
    /// a number counts only if it lasts.
    pub(crate) async fn most_connections(&self, work: impl Future<Output = ()>) -> usize {
        let mut conn = self.connection().await;
        let (mut recent, mut most) = (VecDeque::from([0; 5]), 0);
        let watch = async {
            loop {
                recent.pop_front();
                recent.push_back(run::<DB>(&mut conn, self.others()).await.unwrap().len());
                most = most.max(*recent.iter().min().unwrap());
                sleep(Duration::from_millis(20)).await;
            }
        };
        tokio::select! { () = work => {}, () = watch => {} }
        most
    }

    /// A statement that takes this long.
    pub(crate) fn slow(&self, seconds: u64) -> String {
        self.spell(
            format!("SELECT 0 FROM pg_sleep({seconds})"),
            format!("SELECT SLEEP({seconds})"),
        )
    }

    /// As if the clock had been set back by a century.
    pub(crate) async fn outrun_the_clock(&self) -> Fence {
        drop(self.locker().await);
        let postgres = format!("SELECT setval('fenced_lock_fence', {FAR_AHEAD})");
        let mysql = format!("UPDATE fenced_lock_state SET fence = {FAR_AHEAD}");
        self.run(&self.spell(postgres, mysql)).await;
        Fence::new(FAR_AHEAD).unwrap()
    }

    pub(crate) fn worker(&self, timeout: Duration) -> Child {
        Child::spawn(&mut self.worker_command(timeout))
    }

    pub(crate) fn worker_command(&self, timeout: Duration) -> Command {
        let mut worker = Command::new(env!("CARGO_BIN_EXE_sql-worker"));
        worker.args([
            &self.url,
            self.namespace(),
            &timeout.as_millis().to_string(),
        ]);
        worker
    }
}

/// A fence that the clock will not reach for a century.
pub(crate) const FAR_AHEAD: u64 = 5_000_000_000_000_000;

/// A `session_timeout` that no case lasts for.
pub(crate) const HOUR: Duration = Duration::from_secs(3600);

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
pub(crate) fn assert_refused<T: Debug>(
    outcome: Result<T, impl Into<Error>>,
    cause: &str,
) -> String {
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
        sleep(Duration::from_millis(5)).await;
    }
}

/// For what must end, and would otherwise hang or run into one of the server's long defaults.
pub(crate) async fn soon<T>(what: &str, future: impl Future<Output = T>) -> T {
    let outcome = timeout(PATIENCE / 2, future).await;
    outcome.unwrap_or_else(|_| panic!("{what} hangs"))
}

pub(crate) async fn assert_waits<T: Debug>(future: impl Future<Output = T>) {
    let outcome = timeout(Duration::from_millis(300), future).await;
    assert!(outcome.is_err(), "{outcome:?}");
}

/// Takes `name` and gives it back.
pub(crate) async fn grant<DB: Db>(locks: &SqlLocker<DB>, name: &str) -> lock_core::Result<Fence> {
    let lease = locks.acquire(name).await?;
    let _ = lease.release().await;
    Ok(lease.fence())
}

pub(crate) async fn grant_in_transaction<DB: Db>(
    locks: &SqlLocker<DB>,
    name: &str,
) -> Result<Fence, Error> {
    locks
        .with_transaction(async |tx| Ok(tx.lock(name).await?))
        .await
}

pub(crate) async fn grant_in_session<DB: Db>(
    locks: &SqlLocker<DB>,
    name: &str,
) -> Result<Fence, Error> {
    locks
        .with_session(async |session| Ok(session.lock(name).await?))
        .await
}

#[track_caller]
pub(crate) fn assert_rising(fences: &[Fence]) {
    assert!(fences.is_sorted_by(|a, b| a < b), "{fences:?}");
}

/// The `sql` block of `page` that starts with `marker`.
pub(crate) fn documented<'a>(page: &'a str, marker: &str) -> &'a str {
    let mut blocks = page
        .split("```")
        .filter_map(|block| block.strip_prefix("sql\n"));
    let block = blocks.find(|sql| sql.starts_with(marker));
    block.unwrap_or_else(|| panic!("the docs lack {marker}"))
}

/// A number from the kernel's account of a process.
pub(crate) fn process_status(process: &Child, field: &str) -> usize {
    let status = std::fs::read_to_string(format!("/proc/{}/status", process.id())).unwrap();
    let (_, rest) = status.split_once(&format!("\n{field}:")).unwrap();
    rest.split_whitespace().next().unwrap().parse().unwrap()
}
