//! The SQL lockers against the same jobs written by hand on sqlx.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use lock_core::{Lease, LockerExt};
use lock_sql::{Error, SqlLocker};
use lock_tests::{Database, Kind, sql::Db};
use sqlx::{MySql, Pool, Postgres};
use tokio::{runtime::Runtime, task::JoinSet, time::sleep};

use crate::{
    by_hand::{ByHand, Fencing},
    harness::{Cell, Job, Load, Role, median, ratio_table, row, runtime, table, time},
};

const SPAN: Duration = Duration::from_millis(250);
const ROUNDS: usize = 7;

pub(crate) fn run() {
    let runtime = runtime();
    for kind in [Kind::Postgres, Kind::MariaDb, Kind::MySql] {
        match kind {
            _ if !kind.is_shared() => {
                println!("\n{kind:?}: not measured; run under tests/with-servers")
            }
            Kind::Postgres => server::<Postgres>(&runtime, kind),
            Kind::MariaDb | Kind::MySql => server::<MySql>(&runtime, kind),
        }
    }
}

/// What one contender has to itself: a default pool, a locker on it, and a pool for fences.
struct Client<DB: Db> {
    pool: Pool<DB>,
    side: Pool<DB>,
    locks: SqlLocker<DB>,
}

impl<DB: Db> Client<DB> {
    async fn connect(database: &Database) -> Self {
        let pool = || Pool::connect_lazy(&database.url()).unwrap();
        let (pool, side) = (pool(), pool());
        let builder = DB::builder(pool.clone(), database.name()).max_held(1000);
        Self {
            locks: builder.connect().await.unwrap(),
            pool,
            side,
        }
    }
}

#[derive(Clone, Copy)]
enum Task {
    Lease,
    LockByHand,
    Transaction { lock: bool },
    TransactionByHand(Fencing),
    Session,
    Statement,
}

/// Each name is the id of its task's row.
impl<DB: ByHand> Job for (Client<DB>, Task) {
    async fn run(&self, name: &str) {
        let (Client { pool, side, locks }, id) = (&self.0, name.parse::<i32>().unwrap() % 64);
        match self.1 {
            Task::Lease => locks.acquire(name).await.unwrap().release().await.unwrap(),
            Task::LockByHand => DB::lock_and_unlock(pool, name).await.unwrap(),
            Task::TransactionByHand(fencing) => DB::transaction(pool, side, fencing, name, id)
                .await
                .unwrap(),
            Task::Transaction { lock } => {
                let transaction = locks.with_transaction(async |tx| {
                    if lock {
                        tx.lock(name).await?;
                    }
                    Ok::<_, Error>(DB::update(tx, id).await?)
                });
                transaction.await.unwrap();
            }
            Task::Session => {
                let session = locks
                    .with_session(async |session| Ok::<_, Error>(DB::update(session, id).await?));
                session.await.unwrap();
            }
            Task::Statement => DB::update(&mut pool.acquire().await.unwrap(), id)
                .await
                .unwrap(),
        }
    }
}

type Contenders = &'static [(Role, &'static str, Task)];

const CELLS: [(&str, Contenders); 4] = [
    (
        "Acquire and release",
        &[
            (Role::Ours, "", Task::Lease),
            (Role::Peer, "pooled", Task::LockByHand),
        ],
    ),
    (
        "Lock and update in a transaction",
        &[
            (Role::Ours, "", Task::Transaction { lock: true }),
            (
                Role::Peer,
                "fenced",
                Task::TransactionByHand(Fencing::Durable),
            ),
            (
                Role::Limit,
                "unfenced",
                Task::TransactionByHand(Fencing::LockOnly),
            ),
        ],
    ),
    (
        "A transaction with no lock",
        &[
            (Role::Ours, "", Task::Transaction { lock: false }),
            (Role::Peer, "sqlx", Task::TransactionByHand(Fencing::NoLock)),
        ],
    ),
    (
        "A session with no lock",
        &[
            (Role::Ours, "", Task::Session),
            (Role::Peer, "sqlx", Task::Statement),
        ],
    ),
];

fn server<DB: ByHand>(runtime: &Runtime, kind: Kind) {
    let _context = runtime.enter();
    let database = runtime.block_on(kind.database());
    let rows: Vec<_> = (0..64).map(|id| format!("({id}, 0)")).collect();
    let tables =
        "CREATE TABLE counters (id INT PRIMARY KEY, n BIGINT); INSERT INTO counters VALUES";
    runtime.block_on(database.execute(&format!("{tables} {}; {}", rows.join(","), DB::SCHEMA)));

    ratio_table(&format!("{kind:?}: time per job, distinct names"));
    for (label, contenders) in CELLS {
        for tasks in [1, 64] {
            let names = |task: usize| {
                (0..1000)
                    .map(|n| Arc::from((64 * n + task).to_string()))
                    .collect()
            };
            let load = Load::of((0..tasks).map(names), SPAN);
            let plural = if tasks == 1 { "" } else { "s" };
            let mut cell = Cell::new(format!("{label}, {tasks} task{plural}"), ROUNDS);
            for (role, name, task) in contenders {
                let client = runtime.block_on(Client::<DB>::connect(&database));
                cell = cell.with(*role, name, load.sampler(runtime, (client, *task)));
            }
            cell.report();
        }
    }

    table(
        &format!("{kind:?}: waits and round trips"),
        &["Measure", "Result"],
    );
    runtime.block_on(async {
        row(&[
            "Hand-off to another locker, median",
            &time(hand_off::<DB>(&database).await),
        ]);
        row(&[
            "A killed connection is noticed, longest of 10",
            &time(loss_noticed::<DB>(&database).await),
        ]);
        for (label, names) in [("one name", 1), ("1,000 names", 1000)] {
            let rate = idle_statements::<DB>(&database, names).await;
            row(&[
                &format!("Statements a second from 1,000 waiters on {label}"),
                &format!("{rate:.0}"),
            ]);
        }
        for (label, contenders) in CELLS {
            let mut trips = Vec::new();
            for (_, name, task) in contenders {
                trips.push(format!(
                    "{name} {:.1}",
                    round_trips::<DB>(&database, *task).await
                ));
            }
            row(&[
                &format!("Round trips: {}", label.to_lowercase()),
                trips.join(", ").trim(),
            ]);
        }
    });
}

/// From the start of a release until another locker's waiter has its lease. Lockers share nothing
/// but the server, so this is as between processes.
async fn hand_off<DB: Db>(database: &Database) -> f64 {
    let (a, b) = (
        Client::<DB>::connect(database).await,
        Client::<DB>::connect(database).await,
    );
    let (mut samples, mut random) = (Vec::new(), fastrand::Rng::with_seed(1));
    let mut held = a.locks.acquire("baton").await.unwrap();
    for next in [&b, &a].into_iter().cycle().take(31) {
        // From 1 ms to 2 s, evenly on a log scale.
        let hold = Duration::from_secs_f64(0.001 * 2000_f64.powf(random.f64()));
        let take = async { (next.locks.acquire("baton").await.unwrap(), Instant::now()) };
        let ((lease, taken), released) = tokio::join!(take, async {
            sleep(hold).await;
            let released = Instant::now();
            held.release().await.unwrap();
            released
        });
        samples.push((taken - released).as_nanos() as f64);
        held = lease;
    }
    median(samples)
}

async fn loss_noticed<DB: Db>(database: &Database) -> f64 {
    let (proxy, through) = database.proxied().await;
    let (client, mut longest) = (Client::<DB>::connect(&through).await, Duration::ZERO);
    for _ in 0..10 {
        let (lease, start) = (
            client.locks.acquire("doomed").await.unwrap(),
            Instant::now(),
        );
        proxy.cut();
        lease.lost().await;
        longest = longest.max(start.elapsed());
    }
    longest.as_nanos() as f64
}

async fn idle_statements<DB: Db>(database: &Database, names: usize) -> f64 {
    let (proxy, through) = database.proxied().await;
    let (holder, client) = (
        Client::<DB>::connect(database).await,
        Client::<DB>::connect(&through).await,
    );
    let name = |n: usize| format!("idle {}", n % names);
    let held = holder
        .locks
        .acquire_all((0..names).map(name))
        .await
        .unwrap();
    let mut waiters = JoinSet::new();
    for name in (0..1000).map(name) {
        let locks = client.locks.clone();
        waiters.spawn(async move { locks.acquire(&name).await.map(drop) });
    }
    sleep(Duration::from_secs(1)).await;
    let (before, start) = (proxy.round_trips(), Instant::now());
    sleep(Duration::from_secs(2)).await;
    let rate = (proxy.round_trips() - before) as f64 / start.elapsed().as_secs_f64();
    waiters.shutdown().await;
    held.release().await.unwrap();
    rate
}

/// The pool's own pings included.
async fn round_trips<DB: ByHand>(database: &Database, task: Task) -> f64 {
    let (proxy, through) = database.proxied().await;
    let job = (Client::<DB>::connect(&through).await, task);
    let mut before = 0;
    for n in 0..220 {
        if n == 20 {
            before = proxy.round_trips();
        }
        job.run(&n.to_string()).await;
    }
    (proxy.round_trips() - before) as f64 / 200.0
}
