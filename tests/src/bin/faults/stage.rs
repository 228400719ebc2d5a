//! A backend with its workers, and the faults that can be done to them.

use std::{
    fs,
    path::PathBuf,
    sync::{Arc, Mutex},
    time::Duration,
};

use lock_tests::{Database, Kind, Proxy, Server};
use tempfile::TempDir;
use tokio::time::sleep;

use crate::{
    SESSION_TIMEOUT, TTL,
    bank::Books,
    history::{FaultKind, History},
    plan::Plan,
    sql_bank,
    watcher::{Order, Watcher},
};

/// For a primary and its standby alike, since each standby is the next primary.
const REPLICATED: &[&str] = &[
    "synchronous_standby_names=twin",
    "cluster_name=twin",
    // So that the standby can go on after a crash of the primary, and does so at once.
    "wal_keep_size=64MB",
    "wal_retrieve_retry_interval=100ms",
];
/// Every lease takes a backend. By default the pooler would refuse clients for 15 s after a crash.
const POOLER: &[&str] = &[
    "default_pool_size=140",
    "max_client_conn=300",
    "server_login_retry=1",
    "log_connections=0",
    "log_disconnections=0",
];

pub(crate) struct Stage {
    pub(crate) watchers: Vec<Watcher>,
    /// One for each worker.
    pub(crate) proxies: Vec<Proxy>,
    pub(crate) has_readers: bool,
    /// The faults that leave the server up, as often as each should come.
    pub(crate) faults: &'static [FaultKind],
    standby: Option<Server>,
    server: Option<Server>,
    pooler: Option<Server>,
    /// Those of the primaries that are gone.
    old_logs: String,
    /// Where the bank is, if it is on a server or in a SQLite file.
    database: Option<Database>,
    sqlite: Option<String>,
    lock_dir: PathBuf,
    /// Up to twice as long as a lease can go unrenewed.
    longest_pause: Duration,
    _scratch: TempDir,
}

impl Stage {
    pub(crate) async fn set_up(plan: &Plan, history: &Arc<Mutex<History>>) -> Self {
        use FaultKind::*;

        let scratch = TempDir::new().unwrap();
        let sqlite = format!("sqlite://{}/app.db?mode=rwc", scratch.path().display());
        let mut stage = Self {
            watchers: Vec::new(),
            proxies: Vec::new(),
            has_readers: !matches!(&*plan.backend, "mariadb" | "mysql"),
            faults: match &*plan.backend {
                "local" => &[Kill, Stop, Stop, Stop],
                "file" | "sqlite" => &[
                    Kill,
                    Kill,
                    Stop,
                    Stop,
                    DeleteFiles,
                    DeleteFiles,
                    WipeDirectory,
                ],
                _ => &[Kill, Kill, Kill, Stop, Stop, Cut, Cut, Cut, Silence],
            },
            standby: None,
            server: None,
            pooler: None,
            old_logs: String::new(),
            database: None,
            sqlite: (plan.backend == "sqlite").then(|| sqlite.clone()),
            lock_dir: scratch.path().join("app.db-locks"),
            longest_pause: 2 * TTL,
            _scratch: scratch,
        };
        let dir = stage.lock_dir.display().to_string();
        let targets = match &*plan.backend {
            "local" => vec!["local".to_owned()],
            "file" if plan.flaw == "split" => (0..4).map(|n| format!("{dir}{n}")).collect(),
            "file" => vec![dir; 4],
            "sqlite" => vec![sqlite; 4],
            "mariadb" => stage.start_servers(Kind::MariaDb, plan).await,
            "mysql" => stage.start_servers(Kind::MySql, plan).await,
            _ => stage.start_servers(Kind::Postgres, plan).await,
        };
        history.lock().unwrap().erasing = match &*plan.backend {
            "local" => &[Kill],
            "file" => &[DeleteFiles, WipeDirectory],
            _ => &[],
        };
        if let Some(url) = stage.bank_url() {
            sql_bank::create(&url).await;
        }
        let watch = |(worker, target)| Watcher::start(worker, target, plan, history);
        stage.watchers = targets.into_iter().enumerate().map(watch).collect();
        stage
    }

    /// Gives each worker's URL.
    async fn start_servers(&mut self, kind: Kind, plan: &Plan) -> Vec<String> {
        let settings = match plan.failovers {
            0 if plan.is_pooled() => &["max_connections=200"],
            0 => &[][..],
            _ => REPLICATED,
        };
        let server = self.server.insert(Server::start(kind, settings).await);
        if plan.failovers > 0 {
            self.standby = Some(server.standby(REPLICATED).await);
        }
        let mut database = self.database.insert(server.database().await).clone();
        if plan.is_pooled() {
            let (pooler, through) = database.pooled(POOLER).await;
            (self.pooler, database) = (Some(pooler), through);
        }
        self.longest_pause = 2 * SESSION_TIMEOUT;
        let mut urls = Vec::new();
        for _ in 0..4 {
            let (proxy, through) = database.proxied().await;
            self.proxies.push(proxy);
            urls.push(through.url());
        }
        urls
    }

    fn bank_url(&self) -> Option<String> {
        (self.database.as_ref().map(Database::url)).or(self.sqlite.clone())
    }

    /// Those of the database, if the bank is in one.
    pub(crate) async fn books(&self) -> Option<Books> {
        Some(sql_bank::books(&self.bank_url()?).await)
    }

    pub(crate) fn logs(&self) -> String {
        let servers = [&self.server, &self.standby, &self.pooler];
        self.old_logs.clone() + &String::from_iter(servers.into_iter().flatten().map(Server::log))
    }

    pub(crate) async fn inflict(
        &mut self,
        kind: FaultKind,
        worker: usize,
        random: &mut fastrand::Rng,
    ) {
        let (watcher, pause) = (
            &self.watchers[worker],
            self.longest_pause.mul_f64(random.f64()),
        );
        match kind {
            FaultKind::Kill => watcher.order(Order::Kill).await,
            FaultKind::Stop => {
                watcher.order(Order::Stop).await;
                sleep(pause).await;
                watcher.order(Order::Resume).await;
            }
            // Workers make and remove files meanwhile, so either of these can fail half-way.
            FaultKind::DeleteFiles => {
                for entry in fs::read_dir(&self.lock_dir).into_iter().flatten().flatten() {
                    let _ = fs::remove_file(entry.path());
                }
            }
            FaultKind::WipeDirectory => drop(fs::remove_dir_all(&self.lock_dir)),
            FaultKind::Cut => {
                self.proxies[worker].cut();
                // The proxy's tasks close the sockets.
                sleep(Duration::from_millis(100)).await;
            }
            FaultKind::Silence => {
                self.proxies[worker].silence();
                sleep(pause).await;
                self.proxies[worker].resume();
            }
            FaultKind::Crash => {
                let server = self.server.as_mut().unwrap();
                server.kill().await;
                server.restart().await;
            }
            FaultKind::Failover => self.fail_over().await,
        }
    }

    /// Clients meet a new primary whose commits wait for the next standby.
    async fn fail_over(&mut self) {
        let (mut old, new) = (self.server.take().unwrap(), self.standby.take().unwrap());
        old.kill().await;
        let database = self.database.as_mut().unwrap();
        *database = database.at_port(new.port());
        database.execute("SELECT pg_promote()").await;
        for proxy in &self.proxies {
            proxy.redirect(new.port());
        }
        self.standby = Some(new.standby(REPLICATED).await);
        self.server = Some(new);
        self.old_logs += &old.log();
    }
}
