//! The SQL lockers against the same jobs written by hand on sqlx.
//!
//! `-- sql --server=postgres --cells=hand-off,leases` measures only those. See [`GROUPS`].

use std::{
    fmt::Debug,
    sync::Arc,
    time::{Duration, Instant},
};

use lock_core::{Lease, LockerExt, SharedLocker};
use lock_sql::{Error, SqlLocker};
use lock_tests::{Database, Delay, Kind, Server, sql::Db};
use rustix::time::{ClockId, clock_gettime};
use sqlx::{Connection, MySql, Pool, Postgres};
use tokio::{runtime::Runtime, task::JoinSet, time::sleep};

use crate::{
    by_hand::{ByHand, Fencing, lock_and_unlock_pooled, share_and_unlock},
    harness::{Cell, Job, Load, Role, job, median, ratio_table, row, runtime, table, time},
};

const SPAN: Duration = Duration::from_millis(250);
const ROUNDS: usize = 7;
const DISTANCE: Duration = Duration::from_micros(500);

const KINDS: [Kind; 3] = [Kind::Postgres, Kind::MariaDb, Kind::MySql];
const GROUPS: [&str; 12] = [
    "leases",
    "readers",
    "distance",
    "hand-off",
    "scopes",
    "fenced",
    "lock-in",
    "pooler",
    "round-trips",
    "loss",
    "waiters",
    "sets",
];

pub(crate) fn run() {
    let (servers, groups) = (
        chosen("--server=", &KINDS.map(Kind::name)),
        chosen("--cells=", &GROUPS),
    );
    let runtime = runtime();
    let _context = runtime.enter();
    for kind in KINDS
        .into_iter()
        .filter(|kind| servers.contains(&kind.name()))
    {
        match kind {
            _ if !kind.is_shared() => {
                println!("\n{kind:?}: not measured; run under tests/with-servers")
            }
            Kind::Postgres => server::<Postgres>(&runtime, kind, &groups),
            Kind::MariaDb | Kind::MySql => server::<MySql>(&runtime, kind, &groups),
        }
    }
}

/// Those of `all` that the argument `flag` lists, or all of them if there is no such argument.
fn chosen(flag: &str, all: &[&'static str]) -> Vec<&'static str> {
    let Some(list) = std::env::args().find_map(|arg| Some(arg.strip_prefix(flag)?.to_owned()))
    else {
        return all.to_vec();
    };
    let known = |name| {
        *all.iter().find(|known| **known == name).unwrap_or_else(|| {
            eprintln!("there is no {flag}{name}; choose from {all:?}");
            std::process::exit(2)
        })
    };
    list.split(',').map(known).collect()
}

fn server<DB: ByHand>(runtime: &Runtime, kind: Kind, groups: &[&str]) {
    let database = &runtime.block_on(kind.database());
    let rows: Vec<_> = (0..64).map(|id| format!("({id}, 0)")).collect();
    let tables =
        "CREATE TABLE counters (id INT PRIMARY KEY, n BIGINT); INSERT INTO counters VALUES";
    runtime.block_on(database.execute(&format!("{tables} {}; {}", rows.join(","), DB::SCHEMA)));

    for &group in groups {
        let title = &format!("{kind:?}: {group}");
        match group {
            "leases" => jobs::<DB>(runtime, database, title, &LEASES, &[1, 64]),
            "scopes" => jobs::<DB>(runtime, database, title, &SCOPES, &[1, 64]),
            "fenced" => jobs::<DB>(runtime, database, title, &FENCED, &[1, 64]),
            "distance" => at_a_distance::<DB>(runtime, database, title),
            "hand-off" => hand_offs::<DB>(runtime, database, title),
            "lock-in" | "pooler" | "readers" if kind != Kind::Postgres => {}
            "readers" => readers(runtime, database, title),
            "lock-in" => lock_in(runtime, database, title),
            "pooler" => through_a_pooler(runtime, database, title),
            "round-trips" => runtime.block_on(all_round_trips::<DB>(database, title)),
            "loss" => runtime.block_on(loss::<DB>(database, title)),
            "waiters" => runtime.block_on(waiters::<DB>(database, title)),
            "sets" => runtime.block_on(sets::<DB>(kind, title)),
            _ => unreachable!("{group} is not in GROUPS"),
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
    Transaction {
        lock: bool,
    },
    TransactionByHand(Fencing),
    /// A lease, and an update under its fence.
    Fenced {
        check_by_hand: bool,
        new_resource: bool,
    },
    Session,
    Statement,
}

/// Each task's names give the id of a row of its own.
fn row_of(name: &str) -> i32 {
    name.parse::<i32>().unwrap() % 64
}

impl<DB: ByHand> Job for (Client<DB>, Task) {
    async fn run(&self, name: &str) {
        let (Client { pool, side, locks }, id) = (&self.0, row_of(name));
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
            Task::Fenced {
                check_by_hand,
                new_resource,
            } => {
                let name = if new_resource {
                    fastrand::u64(..).to_string()
                } else {
                    id.to_string()
                };
                let lease = locks.acquire(&name).await.unwrap();
                if check_by_hand {
                    let transaction = locks.with_transaction(async |tx| {
                        tx.check_fence(&name, lease.fence()).await?;
                        Ok::<_, Error>(DB::update(tx, id).await?)
                    });
                    transaction.await.unwrap();
                } else {
                    let transaction = locks.with_fenced_transaction(&lease, async |tx| {
                        Ok::<_, Error>(DB::update(tx, id).await?)
                    });
                    transaction.await.unwrap();
                }
                lease.release().await.unwrap();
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

const LEASES: [(&str, Contenders); 1] = [(
    "Acquire and release",
    &[
        (Role::Ours, "", Task::Lease),
        (Role::Peer, "pooled", Task::LockByHand),
    ],
)];

const SCOPES: [(&str, Contenders); 3] = [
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

const FENCED: [(&str, Contenders); 2] = [
    ("A lease and a fenced update", &fenced(false)),
    (
        "A lease and a fenced update of a new resource",
        &fenced(true),
    ),
];

const fn fenced(new_resource: bool) -> [(Role, &'static str, Task); 2] {
    [
        (
            Role::Ours,
            "",
            Task::Fenced {
                check_by_hand: false,
                new_resource,
            },
        ),
        (
            Role::Peer,
            "check_fence",
            Task::Fenced {
                check_by_hand: true,
                new_resource,
            },
        ),
    ]
}

/// A cell and its load, in which each task has names of its own.
fn distinct_names<'a>(label: &str, tasks: usize) -> (Cell<'a>, Load) {
    let names = |task: usize| {
        (0..1000)
            .map(|n| Arc::from((64 * n + task).to_string()))
            .collect()
    };
    let plural = if tasks == 1 { "" } else { "s" };
    let cell = Cell::new(format!("{label}, {tasks} task{plural}"), ROUNDS);
    (cell, Load::of((0..tasks).map(names), SPAN))
}

fn jobs<DB: ByHand>(
    runtime: &Runtime,
    database: &Database,
    title: &str,
    cells: &[(&str, Contenders)],
    loads: &[usize],
) {
    ratio_table(&format!("{title}, time per job on distinct names"));
    for (label, contenders) in cells {
        for &tasks in loads {
            let (mut cell, load) = distinct_names(label, tasks);
            for (role, name, task) in *contenders {
                let client = runtime.block_on(Client::<DB>::connect(database));
                cell = cell.with(*role, name, load.sampler(runtime, (client, *task)));
            }
            cell.report();
        }
    }
}

fn at_a_distance<DB: ByHand>(runtime: &Runtime, database: &Database, title: &str) {
    let ping = async |database: &Database| {
        let mut conn = DB::Connection::connect(&database.url()).await.unwrap();
        let mut samples = Vec::new();
        for _ in 0..501 {
            samples.push(timed(conn.ping()).await.1);
        }
        median(samples)
    };
    let delay = Delay::start(database.port(), DISTANCE);
    let far = database.at_port(delay.port());
    let added = runtime.block_on(ping(&far)) - runtime.block_on(ping(database));
    jobs::<DB>(
        runtime,
        &far,
        &format!("{title} of {} as measured", time(added)),
        &LEASES,
        &[1],
    );
}

fn readers(runtime: &Runtime, database: &Database, title: &str) {
    ratio_table(&format!("{title}, time per shared acquire and release"));
    let connect = || runtime.block_on(Client::<Postgres>::connect(database));
    for (label, tasks, names) in [
        ("1 reader", 1, 1),
        ("64 readers, 1 name", 64, 1),
        ("64 readers, 10,000 names", 64, 10_000),
    ] {
        let load = Load::shared(tasks, names, SPAN);
        let (client, pool) = (connect(), connect().pool);
        let ours = job!(client: Client<Postgres>, |name| {
            let lease = client.locks.acquire_shared(name).await.unwrap();
            lease.release().await.unwrap()
        });
        let by_hand =
            job!(pool: Pool<Postgres>, |name| share_and_unlock(pool, name).await.unwrap());
        Cell::new(label, ROUNDS)
            .with(Role::Ours, "", load.sampler(runtime, ours))
            .with(Role::Peer, "unfenced", load.sampler(runtime, by_hand))
            .report();
    }
}

fn lock_in(runtime: &Runtime, database: &Database, title: &str) {
    ratio_table(&format!("{title}, time per job on distinct names"));
    let connect = || runtime.block_on(Client::<Postgres>::connect(database));
    for tasks in [1, 64] {
        let (cell, load) = distinct_names("Lock and update in the caller's transaction", tasks);
        let client = connect();
        let ours = job!(client: Client<Postgres>, |name| {
            let mut tx = client.pool.begin().await.unwrap();
            client.locks.lock_in(&mut tx, name).await.unwrap();
            Postgres::update(&mut tx, row_of(name)).await.unwrap();
            tx.commit().await.unwrap()
        });
        let by_hand =
            |fencing| load.sampler(runtime, (connect(), Task::TransactionByHand(fencing)));
        cell.with(Role::Ours, "", load.sampler(runtime, ours))
            .with(Role::Peer, "fenced", by_hand(Fencing::Durable))
            .with(Role::Limit, "unfenced", by_hand(Fencing::LockOnly))
            .report();
    }
}

fn through_a_pooler(runtime: &Runtime, database: &Database, title: &str) {
    ratio_table(&format!(
        "{title} in transaction mode, time per job on distinct names"
    ));
    let (_pooler, through) = runtime.block_on(database.pooled(&[]));
    let lease = |database| {
        (
            runtime.block_on(Client::<Postgres>::connect(database)),
            Task::Lease,
        )
    };
    for tasks in [1, 8] {
        let (cell, load) = distinct_names("Acquire and release", tasks);
        let pool = Pool::connect_lazy(&through.url()).unwrap();
        let by_hand =
            job!(pool: Pool<Postgres>, |name| lock_and_unlock_pooled(pool, name).await.unwrap());
        cell.with(Role::Ours, "", load.sampler(runtime, lease(&through)))
            .with(Role::Peer, "unfenced", load.sampler(runtime, by_hand))
            .with(
                Role::Limit,
                "ours with no pooler",
                load.sampler(runtime, lease(database)),
            )
            .report();
    }
}

/// Lockers share nothing but the server, so this is as between processes.
fn hand_offs<DB: ByHand>(runtime: &Runtime, database: &Database, title: &str) {
    ratio_table(&format!(
        "{title}, from the start of a release until another's wait ends"
    ));
    for (milliseconds, count) in [(5, 21), (1000, 1)] {
        let hold = Duration::from_millis(milliseconds);
        let [a, b] = [(); 2].map(|()| runtime.block_on(Client::<DB>::connect(database)).locks);
        let [mut x, mut y] = [(); 2].map(|()| {
            runtime
                .block_on(DB::Connection::connect(&database.url()))
                .unwrap()
        });
        let ours = async || {
            let held = a.acquire("baton").await.unwrap();
            let (lease, nanos) = hand_off(hold, held.release(), b.acquire("baton")).await;
            lease.release().await.unwrap();
            nanos
        };
        let mut by_hand = async || {
            DB::lock(&mut x, "baton").await.unwrap();
            let ((), nanos) =
                hand_off(hold, DB::unlock(&mut x, "baton"), DB::lock(&mut y, "baton")).await;
            DB::unlock(&mut y, "baton").await.unwrap();
            nanos
        };
        Cell::new(format!("After a hold of {hold:?}"), 11)
            .with(Role::Ours, "", || {
                median((0..count).map(|_| runtime.block_on(ours())).collect())
            })
            .with(Role::Peer, "blocking, unfenced", || {
                median((0..count).map(|_| runtime.block_on(by_hand())).collect())
            })
            .report();
    }
}

async fn hand_off<T, E: Debug>(
    hold: Duration,
    release: impl Future<Output = Result<(), E>>,
    take: impl Future<Output = Result<T, E>>,
) -> (T, f64) {
    let ((taken, end), start) =
        tokio::join!(async { (take.await.unwrap(), Instant::now()) }, async {
            // Varied, so that it cannot fall in step with a poll or a heartbeat.
            sleep(hold.mul_f64(0.75 + fastrand::f64() / 2.0)).await;
            let start = Instant::now();
            release.await.unwrap();
            start
        });
    (taken, (end - start).as_nanos() as f64)
}

async fn timed<T, E: Debug>(work: impl Future<Output = Result<T, E>>) -> (T, f64) {
    let start = Instant::now();
    (work.await.unwrap(), start.elapsed().as_nanos() as f64)
}

async fn loss<DB: Db>(database: &Database, title: &str) {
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
    table(title, &["Measure", "Result"]);
    row(&[
        "A killed connection is noticed, longest of 10",
        &time(longest.as_nanos() as f64),
    ]);
}

/// The client's share includes the holder's heartbeats, and the server's all of its own upkeep.
async fn waiters<DB: Db>(database: &Database, title: &str) {
    let columns = ["Waiters", "Held names", "Client", "Server"];
    table(&format!("{title}, share of one core"), &columns);
    let holder = Client::<DB>::connect(database).await.locks;
    for (waiters, names) in [(0, 200), (200, 200), (1000, 1), (1000, 1000)] {
        let name = |n: usize| format!("idle {}", n % names);
        let held = holder.acquire_all((0..names).map(name)).await.unwrap();
        let (locks, mut tasks) = (Client::<DB>::connect(database).await.locks, JoinSet::new());
        for name in (0..waiters).map(name) {
            let locks = locks.clone();
            tasks.spawn(async move { locks.acquire(&name).await.map(drop) });
        }
        sleep(Duration::from_secs(1)).await;
        let used = || {
            let client = Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap();
            [client, database.server_cpu_time()]
        };
        let (before, start) = (used(), Instant::now());
        sleep(Duration::from_secs(4)).await;
        let (after, span) = (used(), start.elapsed());
        assert!(tasks.try_join_next().is_none(), "a waiter has given up");
        let share = |side: usize| {
            let used = after[side].saturating_sub(before[side]);
            format!("{:.1}%", 100.0 * used.div_duration_f64(span))
        };
        row(&[
            &waiters.to_string(),
            &names.to_string(),
            &share(0),
            &share(1),
        ]);
        tasks.shutdown().await;
        held.release().await.unwrap();
    }
}

async fn sets<DB: Db>(kind: Kind, title: &str) {
    // The shared PostgreSQL has no room for so many locks.
    let settings: &[_] = if kind == Kind::Postgres {
        &["max_locks_per_transaction=1024"]
    } else {
        &[]
    };
    let server = Server::start(kind, settings).await;
    let pool = Pool::connect_lazy(&server.database().await.url()).unwrap();
    let locks = DB::builder(pool, "")
        .max_held(40_000)
        .connect()
        .await
        .unwrap();
    table(
        &format!("{title}, time per lease"),
        &["Leases", "acquire_all", "extend", "release"],
    );
    for size in [4000, 40_000] {
        let (set, acquire) = timed(locks.acquire_all((0..size).map(|n| n.to_string()))).await;
        let times = [
            acquire,
            timed(set.extend()).await.1,
            timed(set.release()).await.1,
        ];
        let [acquire, extend, release] = times.map(|nanos| time(nanos / f64::from(size)));
        row(&[&size.to_string(), &acquire, &extend, &release]);
    }
}

async fn all_round_trips<DB: ByHand>(database: &Database, title: &str) {
    table(title, &["Job", "Round trips"]);
    for (label, contenders) in LEASES.iter().chain(&SCOPES).chain(&FENCED) {
        let mut trips = Vec::new();
        for (_, name, task) in *contenders {
            trips.push(format!(
                "{name} {:.1}",
                round_trips::<DB>(database, *task).await
            ));
        }
        row(&[label, trips.join(", ").trim()]);
    }

    let (proxy, through) = database.proxied().await;
    let (locks, mut trips) = (Client::<DB>::connect(&through).await.locks, Vec::new());
    for _ in 0..5 {
        sleep(Duration::from_millis(1200)).await;
        let before = proxy.round_trips();
        let lease = locks.acquire("rare").await.unwrap();
        trips.push((proxy.round_trips() - before) as f64);
        lease.release().await.unwrap();
    }
    row(&[
        "The first acquire after an idle second",
        &format!("{:.1}", median(trips)),
    ]);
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
