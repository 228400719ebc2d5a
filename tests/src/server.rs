//! The kinds of server, and private instances of them. The script `tests/server` does the work.

use std::{fs, path::PathBuf, time::Duration};

use tokio::process::Command;

use crate::{Database, child::Child};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/server");

/// A kind of database server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// PostgreSQL.
    Postgres,
    /// MariaDB.
    MariaDb,
    /// MySQL 8.
    MySql,
}

impl Kind {
    /// `postgres`, `mariadb` or `mysql`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Postgres => "postgres",
            Self::MariaDb => "mariadb",
            Self::MySql => "mysql",
        }
    }

    /// Whether the shared server of this kind is up, as it is under `tests/with-servers`.
    pub fn is_shared(self) -> bool {
        std::env::var_os(url_variable(self.name())).is_some()
    }

    /// A new, empty database on the shared server of this kind.
    ///
    /// The named locks of MySQL and MariaDB span the server, so tests that share one keep apart
    /// by using [`Database::name`] as their namespace.
    pub async fn database(self) -> Database {
        Database::create(self, shared_port(self.name())).await
    }

    /// The path of `psql`, `mariadb` or `mysql`.
    pub fn client_program(self) -> PathBuf {
        self.program("client")
    }

    /// The path of `pg_dump`, `mariadb-dump` or `mysqldump`.
    pub fn dump_program(self) -> PathBuf {
        self.program("dump")
    }

    fn program(self, role: &str) -> PathBuf {
        let found = std::process::Command::new(SCRIPT)
            .args(["program", self.name(), role])
            .output()
            .expect("the script runs");
        assert!(found.status.success(), "{self:?} has no {role} installed");
        String::from_utf8_lossy(&found.stdout).trim_end().into()
    }
}

/// A server of one test's own. It is removed on drop, or when the test's process dies.
#[derive(Debug)]
pub struct Server {
    kind: Kind,
    port: u16,
    script: Child,
}

impl Server {
    /// Creates and starts a server with `settings`, each of them `name=value`.
    pub async fn start(kind: Kind, settings: &[&str]) -> Self {
        Self::run(kind, kind.name(), settings).await
    }

    /// Starts PostgreSQL 18, whichever version the other tests use.
    pub async fn postgres18(settings: &[&str]) -> Self {
        Self::run(Kind::Postgres, "postgres18", settings).await
    }

    /// Starts a Galera cluster of two MariaDB nodes, both writable.
    pub async fn galera() -> [Self; 2] {
        let first = Self::run(Kind::MariaDb, "galera", &[]).await;
        let second = Self::run(Kind::MariaDb, &format!("galera:{}", first.port), &[]).await;
        [first, second]
    }

    /// Starts a streaming standby of a PostgreSQL server from [`start`](Self::start).
    /// `SELECT pg_promote()` promotes it.
    pub async fn standby(&self, settings: &[&str]) -> Self {
        assert_eq!(self.kind, Kind::Postgres);
        Self::run(self.kind, &format!("postgres:{}", self.port), settings).await
    }

    pub(crate) async fn pgbouncer(upstream: u16, settings: &[&str]) -> Self {
        let defaults = ["pool_mode=transaction", "default_pool_size=50"];
        let settings = [&defaults, settings].concat();
        Self::run(Kind::Postgres, &format!("pgbouncer:{upstream}"), &settings).await
    }

    async fn run(kind: Kind, what: &str, settings: &[&str]) -> Self {
        let mut command = Command::new(SCRIPT);
        // In a group of its own, the script outlives a killed test long enough to tidy up.
        command.args(["run", what]).args(settings).process_group(0);
        let script = Child::spawn(&mut command);
        // Built first, so that a cancelled start is tidied up too.
        let mut server = Self {
            kind,
            port: 0,
            script,
        };
        server.port = port_of(&server.reply().await);
        server
    }

    /// The loopback port, which a restart keeps.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// A new, empty database on this server.
    pub async fn database(&self) -> Database {
        Database::create(self.kind, self.port).await
    }

    /// Sends SIGKILL to every process of the server, and waits until they are gone.
    pub async fn kill(&mut self) {
        self.script.send("kill").await;
        self.reply().await;
    }

    /// Starts the server again after [`kill`](Self::kill), and waits until it has recovered.
    pub async fn restart(&mut self) {
        self.script.send("start").await;
        self.reply().await;
    }

    /// All that it has logged.
    pub fn log(&self) -> String {
        let log = fs::read(format!("{}/log", directory(self.port)));
        String::from_utf8_lossy(&log.expect("it has a log")).into_owned()
    }

    async fn reply(&mut self) -> String {
        let reply = self.script.next_line().await;
        reply.expect("the server works; the end of its log is above")
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.script.finish_blocking();
    }
}

/// Where `tests/server` keeps the files of the server on `port`.
fn directory(port: u16) -> String {
    format!("/tmp/fenced-lock-server-{port}")
}

/// The processor time of the server on `port`, with that of its children, to a hundredth of a second.
pub(crate) fn cpu_time(kind: Kind, port: u16) -> Duration {
    let read = |path: String| fs::read_to_string(path).unwrap_or_default();
    let file = if kind == Kind::Postgres {
        "data/postmaster.pid"
    } else {
        "pid"
    };
    let file = read(format!("{}/{file}", directory(port)));
    let pid = file.lines().next().expect("tests/server runs this server");
    let children = read(format!("/proc/{pid}/task/{pid}/children"));
    let ticks = |pid| -> u64 {
        // User and system time, its own and that of the children that have ended.
        let stat = read(format!("/proc/{pid}/stat"));
        stat.split(' ')
            .skip(13)
            .take(4)
            .flat_map(str::parse::<u64>)
            .sum()
    };
    Duration::from_millis(
        10 * children
            .split_whitespace()
            .chain([pid])
            .map(ticks)
            .sum::<u64>(),
    )
}

/// The port of one of the servers of `tests/with-servers`.
pub(crate) fn shared_port(name: &str) -> u16 {
    let variable = url_variable(name);
    match std::env::var(&variable) {
        Ok(url) => port_of(&url),
        Err(_) => panic!("{variable} is not set: use tests/run or tests/with-servers"),
    }
}

fn url_variable(name: &str) -> String {
    format!("FENCED_LOCK_{}_URL", name.to_uppercase())
}

fn port_of(url: &str) -> u16 {
    let port = url.rsplit([':', '/']).nth(1);
    port.and_then(|port| port.parse().ok())
        .unwrap_or_else(|| panic!("{url} does not end in a port and a database"))
}
