//! Sets a backend up, and does things to it and to its workers.

use std::{
    fs,
    path::PathBuf,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::future::join_all;
use lock_tests::{Kind, Proxy, Server};
use tempfile::TempDir;
use tokio::time::{Instant, sleep};

use crate::{
    Plan, SESSION_TIMEOUT, TTL,
    history::{Fault, FaultKind, History, Role, now},
    sql_bank,
    watcher::{Order, Watcher},
};

/// A run in which some role gets no lock for this long is stuck.
const STUCK: Duration = Duration::from_secs(20);

struct Stage {
    watchers: Vec<Watcher>,
    /// One for each worker.
    proxies: Vec<Proxy>,
    server: Option<Server>,
    _pooler: Option<Server>,
    /// The direct URL of the database that has the bank, if one does.
    bank: Option<String>,
    lock_dir: PathBuf,
    has_readers: bool,
    /// The faults that this backend can have, as often as each should come.
    faults: &'static [FaultKind],
    /// Up to twice as long as a lease can go unrenewed.
    longest_pause: Duration,
    _scratch: TempDir,
}

pub(crate) async fn run(plan: &Plan) -> History {
    let history = Arc::new(Mutex::new(History::default()));
    let mut stage = Stage::set_up(plan, &history).await;
    let mut random = fastrand::Rng::with_seed(plan.seed);
    let mut deck = Vec::new();
    // The faults are spread over the grants, with some progress before each and after the last.
    for fault in 0..=plan.faults {
        let due = plan.grants * (fault + 1) / (plan.faults + 1);
        if let Err(role) = progress(&history, due, stage.has_readers).await {
            let stuck = format!("{role:?}: the run got stuck");
            history.lock().unwrap().leftovers.push(stuck);
            break;
        }
        if fault == plan.faults {
            break;
        }
        if deck.is_empty() {
            deck = stage.faults.to_vec();
            random.shuffle(&mut deck);
        }
        let (kind, worker, began) = (deck.remove(0), random.usize(..stage.watchers.len()), now());
        stage.inflict(kind, worker, &mut random).await;
        let ended = now();
        history.lock().unwrap().faults.push(Fault {
            kind,
            worker,
            began,
            ended,
        });
    }

    join_all(
        stage
            .watchers
            .iter()
            .map(|watcher| watcher.order(Order::Say("stop"))),
    )
    .await;
    // One at a time, so that the first checks while the others' lockers could still hold a lock.
    for watcher in &stage.watchers {
        watcher.order(Order::Say("check")).await;
        if !history.lock().unwrap().leftovers.is_empty() {
            break;
        }
    }
    if !wait_until(|| {
        stage
            .proxies
            .iter()
            .all(|proxy| proxy.open_connections() == 0)
    })
    .await
    {
        history
            .lock()
            .unwrap()
            .leftovers
            .push("a connection is still open".to_owned());
    }
    let mut history = std::mem::take(&mut *history.lock().unwrap());
    history.books = match &stage.bank {
        Some(url) => sql_bank::books(url).await,
        None => std::mem::take(&mut history.bank).close(),
    };
    history
}

/// Waits for `due` grants in all, and for a new holder in every role, which must also have had its
/// share of them. Fails with a role that gets none.
async fn progress(history: &Mutex<History>, due: usize, has_readers: bool) -> Result<(), Role> {
    let grants = || history.lock().unwrap().holds.len();
    let confirmed = |role| {
        history
            .lock()
            .unwrap()
            .confirmed
            .get(&role)
            .copied()
            .unwrap_or(0)
    };
    let share = |role| due / if role == Role::Writer { 2 } else { 200 };
    let targets = Role::ALL.map(|role| (role, share(role).max(confirmed(role) + 1)));
    for (role, target) in targets {
        let is_due = || confirmed(role) < target || (role == Role::Writer && grants() < due);
        while is_due() && (has_readers || role != Role::Reader) {
            let before = confirmed(role);
            if !wait_until(|| confirmed(role) > before).await {
                return Err(role);
            }
        }
    }
    Ok(())
}

async fn wait_until(done: impl Fn() -> bool) -> bool {
    let start = Instant::now();
    while !done() && start.elapsed() < STUCK {
        sleep(Duration::from_millis(2)).await;
    }
    done()
}

impl Stage {
    async fn set_up(plan: &Plan, history: &Arc<Mutex<History>>) -> Self {
        use FaultKind::*;

        let scratch = TempDir::new().unwrap();
        let lock_dir = scratch.path().join("app.db-locks");
        let kinds = [Kind::Postgres, Kind::MariaDb, Kind::MySql];
        let (mut server, mut proxies, mut targets) = (None, Vec::new(), Vec::new());
        let mut longest_pause = 2 * TTL;
        let (mut pooler, mut bank) = (None, None);
        let kind = kinds.into_iter().find(|kind| kind.name() == plan.backend);
        let is_pooled = plan.backend == "pgbouncer";
        let faults: &[_] = if let Some(kind) = kind.or(is_pooled.then_some(Kind::Postgres)) {
            let mut database = server
                .insert(Server::start(kind, &[]).await)
                .database()
                .await;
            bank = Some(database.url());
            if is_pooled {
                // By default it would refuse clients for 15 s after a crash of the server.
                let (started, through) = database.pooled(&["server_login_retry=1"]).await;
                (pooler, database) = (Some(started), through);
            }
            for _ in 0..4 {
                let (proxy, through) = database.proxied().await;
                proxies.push(proxy);
                targets.push(through.url());
            }
            longest_pause = 2 * SESSION_TIMEOUT;
            &[Kill, Kill, Kill, Stop, Stop, Cut, Cut, Cut, Silence, Crash]
        } else if plan.backend == "local" {
            targets.push("local".to_owned());
            &[Kill, Stop, Stop, Stop]
        } else {
            let sqlite = format!("sqlite://{}/app.db?mode=rwc", scratch.path().display());
            bank = (plan.backend == "sqlite").then_some(sqlite);
            targets.extend((0..4).map(|worker| match (&bank, &*plan.flaw) {
                (Some(url), _) => url.clone(),
                (None, "split") => format!("{}{worker}", lock_dir.display()),
                (None, _) => lock_dir.display().to_string(),
            }));
            &[
                Kill,
                Kill,
                Stop,
                Stop,
                DeleteFiles,
                DeleteFiles,
                WipeDirectory,
            ]
        };
        history.lock().unwrap().erasing = match &*plan.backend {
            "local" => &[Kill],
            "file" => &[DeleteFiles, WipeDirectory],
            _ => &[],
        };
        if let Some(url) = &bank {
            sql_bank::create(url).await;
        }
        let watch = |(worker, target)| Watcher::start(worker, target, plan, history);
        Self {
            watchers: targets.into_iter().enumerate().map(watch).collect(),
            proxies,
            server,
            _pooler: pooler,
            bank,
            lock_dir,
            has_readers: !matches!(kind, Some(Kind::MariaDb | Kind::MySql)),
            faults,
            longest_pause,
            _scratch: scratch,
        }
    }

    async fn inflict(&mut self, kind: FaultKind, worker: usize, random: &mut fastrand::Rng) {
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
        }
    }
}
