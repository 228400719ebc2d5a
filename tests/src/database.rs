//! One test's database, and the ways to reach it.

use std::{
    hash::{BuildHasher, RandomState},
    time::Duration,
};

use sqlx::{AssertSqlSafe, Connection, MySqlConnection, PgConnection, raw_sql};
use tokio::process::Command;

use crate::{
    Kind, Proxy, Server,
    server::{cpu_time, shared_port},
};

/// The address of a database, which lasts as long as its server.
#[derive(Clone, Debug)]
pub struct Database {
    kind: Kind,
    port: u16,
    name: String,
}

/// How long PgBouncer lends a server connection to one client.
#[derive(Clone, Copy, Debug)]
pub enum PoolMode {
    /// Until the client disconnects.
    Session,
    /// For one transaction.
    Transaction,
}

impl Database {
    pub(crate) async fn create(kind: Kind, port: u16) -> Self {
        let at = |name| Self { kind, port, name };
        let existing = match kind {
            Kind::Postgres => "postgres",
            Kind::MariaDb | Kind::MySql => "test",
        };
        // Not the thread's generator, which a test may have seeded.
        let name = format!("db_{:016x}", RandomState::new().hash_one(()));
        let create = format!("CREATE DATABASE {name}");
        at(existing.to_owned()).execute(&create).await;
        at(name)
    }

    /// The kind of its server.
    pub fn kind(&self) -> Kind {
        self.kind
    }

    /// Its name: a plain SQL identifier that no other database has.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The loopback port at which it is reached.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// The URL for the superuser, who needs no password.
    pub fn url(&self) -> String {
        self.url_as(match self.kind {
            Kind::Postgres => "postgres",
            Kind::MariaDb | Kind::MySql => "root",
        })
    }

    /// The URL for `login`, which is `user` or `user:password`.
    pub fn url_as(&self, login: &str) -> String {
        let scheme = match self.kind {
            Kind::Postgres => "postgres",
            Kind::MariaDb | Kind::MySql => "mysql",
        };
        format!("{scheme}://{login}@127.0.0.1:{}/{}", self.port, self.name)
    }

    /// The same database at another loopback port, such as a standby's.
    pub fn at_port(&self, port: u16) -> Self {
        Self {
            port,
            ..self.clone()
        }
    }

    /// A new proxy, and the same database through it.
    pub async fn proxied(&self) -> (Proxy, Self) {
        let proxy = Proxy::start(self.port).await;
        let through = self.at_port(proxy.port());
        (proxy, through)
    }

    /// A new PgBouncer in transaction mode, and the same PostgreSQL database through it. Each of
    /// `settings` is `name=value`. Every client of it is the superuser.
    pub async fn pooled(&self, settings: &[&str]) -> (Server, Self) {
        assert_eq!(self.kind, Kind::Postgres);
        let pooler = Server::pgbouncer(self.port, settings).await;
        let through = self.at_port(pooler.port());
        (pooler, through)
    }

    /// The same database through the shared PgBouncer. It must be on the shared PostgreSQL server.
    pub fn through_pgbouncer(&self, mode: PoolMode) -> Self {
        assert_eq!(self.port, shared_port(Kind::Postgres.name()));
        self.at_port(shared_port(&format!("pgbouncer_{mode:?}")))
    }

    /// The processor time that its server has used, for all of its databases.
    pub fn server_cpu_time(&self) -> Duration {
        cpu_time(self.kind, self.port)
    }

    /// Runs `sql` as the superuser, on a connection of its own.
    pub async fn execute(&self, sql: &str) {
        let (url, statements) = (self.url(), raw_sql(AssertSqlSafe(sql)));
        let executed = async {
            if self.kind == Kind::Postgres {
                let mut connection = PgConnection::connect(&url).await?;
                statements.execute(&mut connection).await?;
                connection.close().await
            } else {
                let mut connection = MySqlConnection::connect(&url).await?;
                statements.execute(&mut connection).await?;
                connection.close().await
            }
        };
        executed
            .await
            .unwrap_or_else(|error| panic!("{sql}: {error}"));
    }

    /// The server's own client, set to run the SQL on its input and print bare rows.
    pub fn client(&self) -> Command {
        let mut client = self.connected(Command::new(self.kind.client_program()));
        match self.kind {
            Kind::Postgres => client.args(["-XqAt", "--set=ON_ERROR_STOP=1"]),
            Kind::MariaDb | Kind::MySql => client.args(["--batch", "--skip-column-names"]),
        };
        client
    }

    /// The server's own dump program, set to print this database as SQL.
    pub fn dump(&self) -> Command {
        self.connected(Command::new(self.kind.dump_program()))
    }

    fn connected(&self, mut program: Command) -> Command {
        match self.kind {
            Kind::Postgres => program.args(["--dbname", &self.url()]),
            Kind::MariaDb | Kind::MySql => program
                .args(["--no-defaults", "--host=127.0.0.1", "--user=root"])
                .args([&format!("--port={}", self.port), &self.name]),
        };
        program
    }
}
