//! What only SQLite has.

use std::{fs, os::unix::fs::symlink, time::Duration};

use lock_core::{Fence, Lease};
use lock_sql::{Error, Isolation, RowLock, SqliteLocker};
use lock_tests::sql::pool;
use sqlx::{
    Sqlite, SqlitePool,
    sqlite::{SqliteConnectOptions, SqlitePoolOptions},
};

use crate::env::*;

on!(sqlite:
    a_nested_transaction_that_ends_the_outer_one_half_applies_nothing,
    a_busy_begin_leaves_the_session_usable,
    two_processes_exclude_each_other_also_through_a_symlink,
    a_database_that_lock_files_cannot_serve_is_refused_unless_in_process_only,
    named_locks_leave_sqlites_own_locks_intact,
    a_removed_lock_file_keeps_the_transaction_from_committing,
    row_locks_and_weaker_isolation_are_refused,
);

pub(crate) fn remove_lock_files(env: &Env<Sqlite>) {
    fs::remove_dir_all(env.dir.path().join("app.db-locks")).unwrap();
}

async fn two_processes_exclude_each_other_also_through_a_symlink(env: Env<Sqlite>) {
    let (locks, mut linked) = (env.locker().await, Env::<Sqlite>::at(None));
    symlink(
        env.dir.path().join("app.db"),
        linked.dir.path().join("other.db"),
    )
    .unwrap();
    linked.url = linked.url.replace("app.db", "other.db");
    for env in [&env, &linked] {
        let mut other = env.worker(Duration::from_secs(30));
        let theirs: Fence = other.ask("acquire name").await.parse().unwrap();
        assert!(is_held(&locks, "name").await);
        assert_eq!(other.ask("release").await, "ok");
        assert!(locks.acquire("name").await.unwrap().fence() > theirs);
    }
}

async fn a_database_that_lock_files_cannot_serve_is_refused_unless_in_process_only(
    env: Env<Sqlite>,
) {
    fs::write(env.dir.path().join("app.db-locks"), "in the way").unwrap();
    assert_refused(env.builder().connect().await, "app.db-locks");
    let connect = async || env.builder().in_process_only().connect().await.unwrap();
    let _lease = connect().await.acquire("name").await.unwrap();
    assert!(is_held(&connect().await, "name").await);

    fs::hard_link(
        env.dir.path().join("app.db"),
        env.dir.path().join("twin.db"),
    )
    .unwrap();
    assert_refused(env.builder().connect().await, "hard links");
}

async fn named_locks_leave_sqlites_own_locks_intact(env: Env<Sqlite>) {
    let (locks, _) = env.pair().await;
    let inode =
        std::os::unix::fs::MetadataExt::ino(&fs::metadata(env.dir.path().join("app.db")).unwrap());
    let write_locked = || {
        let locks = fs::read_to_string("/proc/locks").unwrap();
        locks
            .lines()
            .any(|lock| lock.contains("WRITE") && lock.contains(&format!(":{inode} ")))
    };
    let outcome = locks.with_transaction(async |tx| {
        write::<Sqlite>(tx, 1).await?;
        for n in 0..100 {
            assert_freed(&env.locker().await, &format!("name {n}")).await;
        }
        // The kernel's list can skip a line while others' locks change.
        eventually(async || write_locked()).await;
        Ok::<_, Error>(())
    });
    outcome.await.unwrap();
    assert!(!write_locked());
}

async fn a_removed_lock_file_keeps_the_transaction_from_committing(env: Env<Sqlite>) {
    let (locks, _) = env.pair().await;
    let outcome = locks.with_transaction(async |tx| {
        tx.lock("name").await?;
        remove_lock_files(&env);
        write::<Sqlite>(tx, 1).await
    });
    assert_code(outcome.await, "LOCK_NOT_HELD");
    assert_eq!(env.log().await, []);
}

async fn row_locks_and_weaker_isolation_are_refused(env: Env<Sqlite>) {
    let locks = env.locker().await;
    let outcome = locks.with_transaction(async |tx| {
        Ok::<_, Error>(tx.locking("SELECT 1", RowLock::for_update())?)
    });
    assert_code(outcome.await, "LOCK_UNSUPPORTED");
    assert_refused(
        env.builder()
            .isolation(Isolation::ReadCommitted)
            .connect()
            .await,
        "isolation",
    );
}

#[tokio::test]
async fn a_database_in_memory_survives_a_cancelled_transaction_and_has_locks_of_its_own() {
    let memory = || -> SqlitePool { pool("sqlite::memory:", 1) };
    let locks = SqliteLocker::connect(memory()).await.unwrap();
    let other = SqliteLocker::connect(memory()).await.unwrap();
    let (inside, entered) = tokio::sync::oneshot::channel();
    let cancelled = locks.with_session(async |session| {
        run::<Sqlite>(
            session,
            "CREATE TABLE log (n INTEGER); INSERT INTO log VALUES (1)",
        )
        .await?;
        let transaction = session.with_transaction(async |tx| {
            tx.lock("name").await?;
            assert!(!is_held(&other, "name").await);
            write::<Sqlite>(tx, 2).await?;
            inside.send(()).unwrap();
            std::future::pending::<Result<(), Error>>().await
        });
        transaction.await
    });
    tokio::select! { outcome = cancelled => panic!("{outcome:?}"), _ = entered => {} }
    assert_freed(&locks, "name").await;
    let log = locks.with_session(async |session| run::<Sqlite>(session, "SELECT n FROM log").await);
    assert_eq!(log.await.unwrap(), [1]);
}

async fn a_busy_begin_leaves_the_session_usable(env: Env<Sqlite>) {
    let (locks, mut writer) = (env.locker().await, env.pool(1).acquire().await.unwrap());
    run::<Sqlite>(&mut writer, "BEGIN IMMEDIATE").await.unwrap();
    let session = locks.with_session(async |session| {
        run::<Sqlite>(session, "PRAGMA busy_timeout = 1").await?;
        assert!(
            session
                .with_transaction(async |_| Ok::<_, Error>(()))
                .await
                .is_err()
        );
        run::<Sqlite>(&mut writer, "COMMIT").await?;
        session.with_transaction(async |_| Ok::<_, Error>(())).await
    });
    session.await.unwrap();
}

async fn a_nested_transaction_that_ends_the_outer_one_half_applies_nothing(env: Env<Sqlite>) {
    let (locks, _) = env.pair().await;
    let transaction = locks.with_transaction(async |tx| {
        write::<Sqlite>(tx, 1).await?;
        let conflict = "INSERT OR ROLLBACK INTO log VALUES (1)";
        assert!(
            tx.with_transaction(async |nested| run::<Sqlite>(nested, conflict).await)
                .await
                .is_err()
        );
        write::<Sqlite>(tx, 2).await
    });
    assert_code(transaction.await, "LOCK_BACKEND_FAILED");
    assert_eq!(env.log().await, []);
}

#[tokio::test]
async fn databases_in_memory_share_their_locks_exactly_if_they_share_their_data() {
    let named = |name| SqliteConnectOptions::new().filename(name);
    let private = named("twin").in_memory(true).shared_cache(false);
    let shared = named("file:twin?mode=memory&cache=shared");
    let pairs = [
        (private.clone(), private.clone(), false),
        (named(":memory:"), named(":memory:"), false),
        (named(""), named(""), false),
        (private, shared.clone(), false),
        (
            shared.clone(),
            named("file:other?mode=memory&cache=shared"),
            false,
        ),
        (shared.clone(), shared.clone(), true),
        (
            shared.clone(),
            named("file:twin?cache=shared&mode=memory"),
            true,
        ),
        (
            shared.clone(),
            named("file:%74win?mode=memory&cache=shared"),
            true,
        ),
        (
            shared,
            named("file:twin").in_memory(true).shared_cache(true),
            true,
        ),
        (
            named("file:/twin?vfs=memdb"),
            named("/twin").vfs("memdb"),
            true,
        ),
        (
            named("file:twin?vfs=memdb"),
            named("file:twin?vfs=memdb"),
            false,
        ),
    ];
    let mut wrong = Vec::new();
    for (n, (a, b, same)) in pairs.into_iter().enumerate() {
        let [a, b] = [a, b].map(|it| {
            SqlitePoolOptions::new()
                .max_connections(1)
                .connect_lazy_with(it)
        });
        let on = async |pool: &SqlitePool, sql| {
            run::<Sqlite>(&mut pool.acquire().await.unwrap(), sql).await
        };
        on(&a, "CREATE TABLE mark (n INT)").await.unwrap();
        assert_eq!(
            on(&b, "SELECT n FROM mark").await.is_ok(),
            same,
            "the data of pair {n}"
        );
        let connect = async |pool: &SqlitePool| SqliteLocker::connect(pool.clone()).await.unwrap();
        let lease = connect(&a).await.acquire("name").await.unwrap();
        if is_held(&connect(&b).await, "name").await != same {
            wrong.push(n);
        }
        lease.release().await.unwrap();
        tokio::join!(a.close(), b.close());
    }
    assert_eq!(wrong, [0; 0], "these pairs are wrong");
}
