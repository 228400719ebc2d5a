//! No update is lost: not to a stale holder, whoever holds the name after it, nor to a scope that
//! goes on without its lock.

use std::{
    io::{Read, pipe},
    sync::Arc,
    time::Duration,
};

use lock_core::{Lease, Leases, LockError, Locker, LockerExt};
use lock_file::FileLocker;
use lock_local::LocalLocker;
use lock_sql::{Error, SqlLease, SqlLocker, Transaction};
use lock_tests::PATIENCE;
use sqlx::Postgres;
use tokio::{sync::SetOnce, time::timeout};
use tracing::{Dispatch, Level, instrument::WithSubscriber};
use tracing_subscriber::layer::SubscriberExt;

use crate::env::*;

on!(all:
    a_later_read_refuses_an_earlier_write,
    a_scope_that_has_written_refuses_a_stale_holder,
    a_scope_that_has_only_read_refuses_a_stale_holder,
    a_scope_that_rolled_back_refuses_a_stale_holder,
    a_scope_does_not_read_past_a_fenced_transaction_in_flight,
    a_first_fenced_transaction_that_comes_late_is_refused,
    a_lease_after_a_scope_is_admitted,
    a_name_that_was_never_fenced_leaves_no_row,
    an_ignored_stale_fence_saves_nothing,
    any_backends_leases_and_sets_are_checked_before_the_callback,
    fenced_transactions_run_in_spawned_tasks,
);
on!(servers:
    a_scope_whose_connection_dies_is_logged_as_lost,
    a_leases_error_is_the_drivers_own,
);
mod commit {
    use super::*;
    on!(postgres: a_cancelled_commit_does_not_free_a_sessions_name_unnoticed);
}

/// How long one side waits for a step of the other, which the database may rightly hold back.
const MOMENT: Duration = Duration::from_millis(200);

/// The ways in which a scope can lock a name.
#[derive(Clone, Copy, Debug)]
enum Way {
    Transaction,
    Try,
    RolledBackSavepoint,
    Session,
    TransactionInSession,
}

const WAYS: [Way; 5] = [
    Way::Transaction,
    Way::Try,
    Way::RolledBackSavepoint,
    Way::Session,
    Way::TransactionInSession,
];

/// A counter, and two lockers that compete for it.
struct Counter<DB: Db> {
    env: Env<DB>,
    locks: SqlLocker<DB>,
    rival: SqlLocker<DB>,
}

async fn get<DB: Db>(conn: &mut DB::Connection) -> Result<i64, Error> {
    Ok(run::<DB>(conn, "SELECT n FROM log").await?[0])
}

async fn set<DB: Db>(conn: &mut DB::Connection, n: i64) -> Result<(), Error> {
    run::<DB>(conn, format!("UPDATE log SET n = {n}"))
        .await
        .map(drop)
}

impl<DB: Db> Counter<DB> {
    async fn new(env: Env<DB>) -> Self {
        let (locks, rival) = env.pair().await;
        env.run("INSERT INTO log VALUES (0)").await;
        Self { env, locks, rival }
    }

    async fn value(&self) -> i64 {
        self.env.log().await[0]
    }

    async fn read(&self, leases: &impl Leases) -> Result<i64, Error> {
        self.locks
            .with_fenced_transaction(leases, async |tx| get::<DB>(tx).await)
            .await
    }

    async fn write(&self, leases: &impl Leases, n: i64) -> Result<(), Error> {
        self.locks
            .with_fenced_transaction(leases, async |tx| set::<DB>(tx, n).await)
            .await
    }

    async fn write_after_bare_check(&self, lease: &SqlLease, n: i64) -> Result<(), Error> {
        let write = self.locks.with_transaction(async |tx| {
            tx.check_fence(lease.name(), lease.fence()).await?;
            set::<DB>(tx, n).await
        });
        write.await
    }

    /// A lease that has read and is over. To the resource, a release is the same as a loss.
    async fn stale_reader(&self, name: &str) -> SqlLease {
        let lease = self.locks.acquire(name).await.unwrap();
        self.read(&lease).await.unwrap();
        lease.release().await.unwrap();
        lease
    }

    async fn assert_stale(&self, lease: &SqlLease) {
        assert_code(self.write(lease, -1).await, "LOCK_STALE_FENCE");
        assert_code(
            self.write_after_bare_check(lease, -1).await,
            "LOCK_STALE_FENCE",
        );
    }

    /// Adds 1 in a scope that locks `name` and checks no fence. `between` runs after its read.
    async fn add_in_scope(&self, way: Way, name: &str, between: impl Future) {
        let lock = async |tx: &mut Transaction<'_, DB>| {
            match way {
                Way::Try => while tx.try_lock(name).await?.is_none() {},
                Way::RolledBackSavepoint => {
                    let nested = tx.with_transaction(async |nested| {
                        nested.lock(name).await?;
                        give_up()
                    });
                    assert_gave_up(nested.await);
                }
                _ => _ = tx.lock(name).await?,
            }
            Ok::<_, Error>(())
        };
        let add = async |conn: &mut DB::Connection| {
            let seen = get::<DB>(conn).await?;
            between.await;
            set::<DB>(conn, seen + 1).await
        };
        let added = match way {
            Way::Session => {
                let session = self.rival.with_session(async |session| {
                    session.lock(name).await?;
                    add(session).await
                });
                session.await
            }
            Way::TransactionInSession => {
                let session = self.rival.with_session(async |session| {
                    session
                        .with_transaction(async |tx| {
                            lock(tx).await?;
                            add(tx).await
                        })
                        .await
                });
                session.await
            }
            _ => {
                self.rival
                    .with_transaction(async |tx| {
                        lock(tx).await?;
                        add(tx).await
                    })
                    .await
            }
        };
        added.unwrap_or_else(|error| panic!("{way:?}: {error}"));
    }

    /// Runs `stale` between a scope's read and its write, as far as the database lets it.
    async fn during_scope(&self, way: Way, name: &str, stale: impl Future) {
        let (has_read, is_done) = (SetOnce::new(), SetOnce::new());
        let between = async {
            has_read.set(()).unwrap();
            timeout(MOMENT, is_done.wait()).await.ok();
        };
        tokio::join!(self.add_in_scope(way, name, between), async {
            has_read.wait().await;
            stale.await;
            is_done.set(()).unwrap();
        });
    }
}

async fn a_later_read_refuses_an_earlier_write<DB: Db>(env: Env<DB>) {
    let counter = Counter::new(env).await;
    let stale = counter.stale_reader("name").await;
    let next = counter.rival.acquire("name").await.unwrap();
    let seen = counter.read(&next).await.unwrap();
    counter.assert_stale(&stale).await;
    counter.write(&next, seen + 1).await.unwrap();
    assert_code(counter.read(&stale).await, "LOCK_STALE_FENCE");
    assert_eq!(counter.value().await, 1);
}

async fn a_scope_that_has_written_refuses_a_stale_holder<DB: Db>(env: Env<DB>) {
    let counter = Counter::new(env).await;
    for way in WAYS {
        let stale = counter.stale_reader("name").await;
        counter.add_in_scope(way, "name", async {}).await;
        counter.assert_stale(&stale).await;
    }
    assert_eq!(counter.value().await, WAYS.len() as i64);
}

async fn a_scope_that_has_only_read_refuses_a_stale_holder<DB: Db>(env: Env<DB>) {
    let counter = Counter::new(env).await;
    for way in WAYS {
        let stale = counter.stale_reader("name").await;
        counter
            .during_scope(way, "name", counter.assert_stale(&stale))
            .await;
    }
    assert_eq!(counter.value().await, WAYS.len() as i64);
}

async fn a_scope_that_rolled_back_refuses_a_stale_holder<DB: Db>(env: Env<DB>) {
    let counter = Counter::new(env).await;
    let stale = counter.stale_reader("name").await;
    let session = counter.rival.with_session(async |session| {
        session.lock("name").await?;
        give_up()
    });
    assert_gave_up(session.await);
    counter.assert_stale(&stale).await;

    let stale = counter.stale_reader("name").await;
    let transaction = counter.rival.with_transaction(async |tx| {
        tx.lock("name").await?;
        give_up()
    });
    assert_gave_up(transaction.await);
    counter.assert_stale(&stale).await;
}

async fn a_scope_does_not_read_past_a_fenced_transaction_in_flight<DB: Db>(env: Env<DB>) {
    let counter = Counter::new(env).await;
    for (way, is_first) in WAYS.into_iter().flat_map(|way| [(way, true), (way, false)]) {
        let (name, before) = (format!("{way:?} {is_first}"), counter.value().await);
        let lease = counter.locks.acquire(&name).await.unwrap();
        if !is_first {
            counter.read(&lease).await.unwrap();
        }
        let (is_lost, has_read, is_done) = (SetOnce::new(), SetOnce::new(), SetOnce::new());
        let stale = async {
            let add = counter.locks.with_fenced_transaction(&lease, async |tx| {
                let seen = get::<DB>(tx).await?;
                lease.release().await?;
                is_lost.set(()).unwrap();
                timeout(MOMENT, has_read.wait()).await.ok();
                set::<DB>(tx, seen + 1).await
            });
            let added = add.await.is_ok();
            is_done.set(()).unwrap();
            added
        };
        let (added, ()) = tokio::join!(stale, async {
            is_lost.wait().await;
            let between = async {
                has_read.set(()).unwrap();
                timeout(MOMENT, is_done.wait()).await.ok();
            };
            counter.add_in_scope(way, &name, between).await;
        });
        assert_eq!(
            counter.value().await,
            before + 1 + i64::from(added),
            "{name}"
        );
    }
}

async fn a_first_fenced_transaction_that_comes_late_is_refused<DB: Db>(env: Env<DB>) {
    let counter = Counter::new(env).await;
    for (way, is_during) in WAYS.into_iter().flat_map(|way| [(way, true), (way, false)]) {
        let name = format!("{way:?} {is_during}");
        let stale = counter.locks.acquire(&name).await.unwrap();
        stale.release().await.unwrap();
        let write = async {
            // The second finds whatever record the first has left.
            for _ in 0..2 {
                let late = counter.write(&stale, -1).await;
                let Err(Error::Lock(LockError::StaleFence { .. } | LockError::NotHeld { .. })) =
                    late
                else {
                    panic!("{name}: {late:?}");
                };
            }
        };
        if is_during {
            counter.during_scope(way, &name, write).await;
        } else {
            counter.add_in_scope(way, &name, async {}).await;
            write.await;
        }
    }
    assert_eq!(counter.value().await, 2 * WAYS.len() as i64);
}

async fn a_lease_after_a_scope_is_admitted<DB: Db>(env: Env<DB>) {
    let counter = Counter::new(env).await;
    for way in WAYS {
        counter.add_in_scope(way, "name", async {}).await;
        let lease = counter.locks.acquire("name").await.unwrap();
        let seen = counter.read(&lease).await.unwrap();
        counter.write(&lease, seen + 1).await.unwrap();
        lease.release().await.unwrap();
    }
    assert_eq!(counter.value().await, 2 * WAYS.len() as i64);
}

async fn a_name_that_was_never_fenced_leaves_no_row<DB: Db>(env: Env<DB>) {
    let counter = Counter::new(env).await;
    drop(counter.stale_reader("fenced").await);
    for way in WAYS {
        counter
            .add_in_scope(way, &format!("{way:?}"), async {})
            .await;
    }
    let rows = counter.env.run("SELECT count(*) FROM fenced_lock_resource");
    assert_eq!(rows.await, [1]);
}

async fn an_ignored_stale_fence_saves_nothing<DB: Db>(env: Env<DB>) {
    let counter = Counter::new(env).await;
    let stale = counter.stale_reader("name").await.fence();
    drop(counter.stale_reader("name").await);
    // The nested callback ignores the error, or returns it and the outer one ignores that.
    for nested_result in [None, Some(true), Some(false)] {
        let outcome = counter.locks.with_transaction(async |tx| {
            set::<DB>(tx, 1).await?;
            match nested_result {
                None => drop(assert_code(
                    tx.check_fence("name", stale).await,
                    "LOCK_STALE_FENCE",
                )),
                Some(is_ok) => {
                    let nested = tx.with_transaction(async |nested| {
                        let checked = nested.check_fence("name", stale).await;
                        if is_ok {
                            Ok(())
                        } else {
                            Ok::<_, Error>(checked?)
                        }
                    });
                    nested.await.ok();
                }
            }
            set::<DB>(tx, 2).await.ok();
            Ok::<_, Error>(())
        });
        assert_code(outcome.await, "LOCK_STALE_FENCE");
        assert_eq!(counter.value().await, 0, "{nested_result:?}");
    }

    // In a session, it ends that transaction alone.
    let session = counter.locks.with_session(async |session| {
        let ignored = session.with_transaction(async |tx| {
            write::<DB>(tx, 1).await?;
            Ok::<_, Error>(tx.check_fence("name", stale).await.ok())
        });
        assert_code(ignored.await, "LOCK_STALE_FENCE");
        session
            .with_transaction(async |tx| write::<DB>(tx, 2).await)
            .await
    });
    session.await.unwrap();
    assert_eq!(counter.env.log().await, [0, 2]);
}

async fn any_backends_leases_and_sets_are_checked_before_the_callback<DB: Db>(env: Env<DB>) {
    let counter = Counter::new(env).await;
    let file = FileLocker::open(counter.env.dir.path().join("locks")).await;
    let lockers: [&dyn Locker; 3] = [
        &LocalLocker::without_expiry(),
        &file.unwrap(),
        &counter.rival,
    ];
    for (index, locker) in lockers.into_iter().enumerate() {
        let [a, b] = ["a", "b"].map(|name| format!("{name} {index}"));
        let both = locker.acquire_all([&a, &b]).await.unwrap();
        let add = async { counter.write(&both, counter.read(&both).await? + 1).await };
        both.run(add).await.unwrap();

        // One overtaken name is enough.
        counter
            .read(&locker.acquire(&b).await.unwrap())
            .await
            .unwrap();
        let late = counter
            .locks
            .with_fenced_transaction(&both, async |_| -> Result<(), Error> {
                panic!("the callback started")
            });
        let message = assert_code(late.await, "LOCK_STALE_FENCE");
        assert!(message.contains(&b), "{message}");
    }
    assert_eq!(counter.value().await, 3);
}

async fn fenced_transactions_run_in_spawned_tasks<DB: Db>(env: Env<DB>) {
    let counter = Counter::new(env).await;
    let locks = counter.locks.clone();
    let task = tokio::spawn(async move {
        let both = locks.acquire_all(["a", "b"]).await?;
        let work = async {
            locks
                .with_fenced_transaction(&both, async |tx| write::<DB>(tx, 1).await)
                .await
        };
        both.run(work).await?;
        let boxed = locks.acquire_timeout("a", PATIENCE).await?;
        locks
            .with_fenced_transaction(&boxed, async |tx| write::<DB>(tx, 2).await)
            .await?;
        locks
            .with_fenced_transaction(&*boxed, async |tx| write::<DB>(tx, 3).await)
            .await?;
        let shared: Arc<dyn Lease> = boxed.into();
        locks
            .with_fenced_transaction(&shared, async |tx| write::<DB>(tx, 4).await)
            .await
    });
    task.await.unwrap().unwrap();
    assert_eq!(counter.env.log().await, [0, 1, 2, 3, 4]);
}

async fn a_cancelled_commit_does_not_free_a_sessions_name_unnoticed(env: Env<Postgres>) {
    let (locks, rival) = env.pair().await;
    // Each has the backend cancel itself at one point of a commit.
    let cancel = "PERFORM pg_cancel_backend(pg_backend_pid()); PERFORM pg_sleep(5);";
    let function = |name: &str, returns: &str, body: &str| {
        format!(
            "CREATE FUNCTION {name} RETURNS {returns} LANGUAGE plpgsql AS $$ BEGIN {body} END $$;"
        )
    };
    let unlock = format!("PERFORM pg_catalog.pg_advisory_unlock($1); {cancel} RETURN true;");
    let set_up = [
        "CREATE SCHEMA before_lock; CREATE SCHEMA after_unlock;".to_owned(),
        function("before_lock.pg_advisory_lock(int8)", "void", cancel),
        function("after_unlock.pg_advisory_unlock(int8)", "bool", &unlock),
        function("cancel()", "trigger", &format!("{cancel} RETURN NULL;")),
        "CREATE CONSTRAINT TRIGGER cancel AFTER INSERT ON log INITIALLY DEFERRED
         FOR EACH ROW EXECUTE FUNCTION cancel()"
            .to_owned(),
    ];
    env.run(&set_up.concat()).await;

    for schema in ["before_lock", "after_unlock", "public"] {
        let mut was_freed = false;
        let outcome = locks.with_session(async |session| {
            session.lock("name").await?;
            let cancelled = session.with_transaction(async |tx| {
                write::<Postgres>(tx, 1).await?;
                run::<Postgres>(tx, format!("SET LOCAL search_path = {schema}, pg_catalog")).await
            });
            cancelled.await.unwrap_err();
            was_freed = !is_held(&rival, "name").await;
            if was_freed {
                assert!(session.try_lock("other").await.is_err(), "{schema}");
                let later = session.with_transaction(async |_| Ok::<_, Error>(()));
                assert!(later.await.is_err(), "{schema}");
            }
            Ok::<_, Error>(())
        });
        let outcome = outcome.await;
        assert!(!was_freed || outcome.is_err(), "{schema}");
        assert_freed(&rival, "name").await;
    }
    assert_eq!(env.log().await, [0; 0]);
}

/// The events that `work` emits.
async fn events_of(work: impl Future<Output = ()>) -> String {
    let (mut reader, writer) = pipe().unwrap();
    // A second subscriber makes tracing ask each one, whichever thread reaches an event first.
    let _other = Dispatch::new(tracing::subscriber::NoSubscriber::new());
    let ours = tracing_subscriber::filter::Targets::new().with_target("fenced_lock", Level::DEBUG);
    let subscriber = tracing_subscriber::fmt()
        .with_max_level(Level::DEBUG)
        .with_ansi(false);
    let subscriber = subscriber.with_writer(Arc::new(writer)).finish().with(ours);
    work.with_subscriber(subscriber).await;
    let mut events = String::new();
    reader.read_to_string(&mut events).unwrap();
    events
}

async fn a_scope_whose_connection_dies_is_logged_as_lost<DB: Db>(env: Env<DB>) {
    let locks = env.locker().await;
    // Whether the callback meets the dead connection itself, or leaves that to the scope's end.
    for (is_session, queries) in [(false, false), (false, true), (true, false), (true, true)] {
        let die = async |conn: &mut DB::Connection| {
            env.kill_holder("name").await;
            if queries {
                run::<DB>(conn, "SELECT 1").await?;
            }
            Ok::<_, Error>(())
        };
        let events = events_of(async {
            let outcome = if is_session {
                locks
                    .with_session(async |session| {
                        session.lock("name").await?;
                        die(session).await
                    })
                    .await
            } else {
                locks
                    .with_transaction(async |tx| {
                        tx.lock("name").await?;
                        die(tx).await
                    })
                    .await
            };
            outcome.unwrap_err();
        })
        .await;
        let count = |event| events.matches(&format!("fenced_lock: {event} ")).count();
        assert_eq!((count("lost"), count("released")), (1, 0), "{events}");
    }
}

async fn a_leases_error_is_the_drivers_own<DB: Db>(env: Env<DB>) {
    let locks = env.locker().await;
    // Every grant writes to this table, at the latest once its block of fences is used up.
    env.run("ALTER TABLE fenced_lock_state RENAME COLUMN id TO other")
        .await;
    let error = loop {
        if let Err(error) = locks.acquire("name").await {
            break error;
        }
    };
    let cause = error
        .backend_error()
        .and_then(|cause| cause.downcast_ref::<sqlx::Error>());
    let message = cause
        .and_then(sqlx::Error::as_database_error)
        .expect("the server's error")
        .message();
    assert_eq!(error.to_string().matches(message).count(), 1, "{error}");
    assert!(std::error::Error::source(&error).is_none());
}
