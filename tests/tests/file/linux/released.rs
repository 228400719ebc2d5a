//! Today's workers beside those of the last release, on one directory and on each database.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    sync::LazyLock,
};

use lock_core::{Lease, Mode};
use lock_tests::{Kind, child::Child};

use super::{
    holders::{seen, worker},
    support::*,
};
use crate::{
    order::{assert_served_in_order, queue_up},
    processes::count_together,
    readers::{assert_fences_interleave, read_beside},
    sqlite::{SQL_WORKER, sql_worker},
};

const RELEASE: &str = "43e8610";

/// A program of the release. The first call builds them, from the repository's history.
async fn released(program: &str) -> PathBuf {
    static BUILT: LazyLock<PathBuf> = LazyLock::new(|| {
        let source = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("released-{RELEASE}"));
        fs::create_dir_all(&source).unwrap();
        // Test runners may give each test a process.
        let building = fs::File::open(&source).unwrap();
        building.lock().unwrap();
        let (archive, target) = (source.join("source.tar"), source.join("target"));
        let repository = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
        run(
            "git",
            &[&"-C", &repository, &"archive", &"-o", &archive, &RELEASE],
        );
        run("tar", &[&"-xf", &archive, &"-C", &source]);
        let mut cargo = Command::new(env!("CARGO"));
        cargo.args(["build", "--locked", "--package", "lock-tests"]);
        cargo.args([
            "--bin",
            "file-worker",
            "--bin",
            "sql-worker",
            "--target-dir",
        ]);
        let built = cargo.arg(&target).current_dir(&source).output().unwrap();
        assert!(
            built.status.success(),
            "{}",
            String::from_utf8_lossy(&built.stderr)
        );
        building.unlock().unwrap();
        target.join("debug")
    });
    let built = tokio::task::spawn_blocking(|| &*BUILT).await;
    built.unwrap().join(program)
}

async fn released_worker(sandbox: &Sandbox) -> Child {
    let mut command = tokio::process::Command::new(released("file-worker").await);
    opened(command.arg(&sandbox.dir)).await
}

#[tokio::test]
async fn no_update_is_lost_and_fences_rise_while_both_kinds_are_killed() {
    let old = released("file-worker").await;
    for task in ["counting", "counting-by-try"] {
        count_together(&Sandbox::new(), &[&old, WORKER.as_ref()], task, 20).await;
    }
}

#[tokio::test]
async fn neither_kind_starves_the_other() {
    let sandbox = Sandbox::new();
    let mut workers = [released_worker(&sandbox).await, sandbox.worker().await];
    for _ in 0..2 {
        let [hog, waiter] = &mut workers;
        tell(hog, "start hogging job").await;
        fence(waiter, "cycle job 50").await;
        tell(hog, "abort").await;
        workers.reverse();
    }
}

#[tokio::test]
async fn a_released_holder_is_seen() {
    let sandbox = Sandbox::new();
    let (mut old, locks) = (released_worker(&sandbox).await, sandbox.locker().await);
    fence(&mut old, "acquire job").await;
    assert_eq!(seen(&locks).await, [worker(Mode::Exclusive, &old)]);
}

#[tokio::test]
async fn a_released_holder_wakes_a_new_waiter() {
    let sandbox = Sandbox::new();
    let mut holder = released_worker(&sandbox).await;
    let locks = sandbox.locker_that_never_polls().await;
    let held = fence(&mut holder, "acquire job").await;
    let (next, ()) = tokio::join!(cycle(&locks, "job", 1), async {
        until_queued(&locks, "job", 1).await;
        tell(&mut holder, "release job").await;
    });
    assert!(next > held);
}

#[tokio::test]
async fn new_waiters_keep_their_order_through_a_released_waiter_and_its_sweep() {
    let sandbox = Sandbox::new();
    let (mut old, locks) = (released_worker(&sandbox).await, sandbox.locker().await);
    let lease = locks.acquire("job").await.unwrap();
    let mut waiters = queue_up(&sandbox, &locks, 5).await;
    tell(&mut old, "start waiting job").await;
    sandbox.sweep_by(released_worker(&sandbox)).await;
    tell(&mut old, "abort").await;
    until_queued(&locks, "job", 5).await;
    lease.release().await.unwrap();
    let last = assert_served_in_order(&mut waiters).await;
    assert!(fence(&mut old, "cycle job 1").await > last);
}

#[tokio::test]
async fn a_reader_ends_a_released_writers_block_of_fences() {
    let sandbox = Sandbox::new();
    assert_fences_interleave(&sandbox, &mut released_worker(&sandbox).await).await;
}

#[tokio::test]
async fn busy_readers_neither_overlap_released_writers_nor_starve_them() {
    read_beside(&released("file-worker").await).await;
}

#[tokio::test]
async fn readers_do_not_pass_a_released_waiter() {
    let sandbox = Sandbox::new();
    let (mut old, locks) = (released_worker(&sandbox).await, sandbox.locker().await);
    let held = locks.acquire_shared("job").await.unwrap();
    old.send("cycle job 1").await;
    until_queued(&locks, "job", 1).await;
    assert!(locks.try_acquire_shared("job").await.unwrap().is_none());
    let (late, ()) = tokio::join!(soon(locks.acquire_shared("job")), async {
        until_queued(&locks, "job", 2).await;
        held.release().await.unwrap();
    });
    let late = late.unwrap().fence();
    let written: u64 = old.recv().await.parse().unwrap();
    assert!((held.fence().get() + 1..late.get()).contains(&written));
}

#[tokio::test]
async fn a_released_sweep_leaves_a_readers_file_and_a_mark() {
    let sandbox = Sandbox::new();
    let (mut worker, locks) = (sandbox.worker().await, sandbox.locker().await);
    assert_eq!(worker.ask("once job").await, "ran");
    let held = locks.acquire_shared("read").await.unwrap();
    sandbox.sweep_by(released_worker(&sandbox)).await;
    held.release().await.unwrap();
    assert_eq!(worker.ask("once job").await, "skipped");
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_released_service_uses_what_a_new_process_left_as_root() {
    let mut old = tokio::process::Command::new(released("file-worker").await);
    let sandbox = Sandbox::with_dir(60001, 60001, 0o700);
    let mut root = sandbox.worker().await;
    let held = fence(&mut root, "acquire job").await;
    root.kill().await;
    let mut service = opened(old.arg(&sandbox.dir).args(["60001"; 3])).await;
    assert!(fence(&mut service, "acquire job").await > held);
}

/// Each kind sets up a new database in turn, and the two then hand one name back and forth.
async fn take_turns_on(new_database: impl AsyncFn() -> (String, String)) {
    let mut programs = [released("sql-worker").await, SQL_WORKER.into()];
    for _ in 0..2 {
        let (url, namespace) = new_database().await;
        let mut holder = sql_worker(&programs[0], &url, &namespace);
        let mut last = fence(&mut holder, "acquire job").await;
        let mut waiter = sql_worker(&programs[1], &url, &namespace);
        // Once it has answered, its silence below is a wait and not a slow start.
        fence(&mut waiter, "acquire another").await;
        for round in 0..7 {
            waiter.send("acquire job").await;
            assert_eq!(waiter.recv_within(MOMENT).await, None, "both hold the name");
            match round {
                6 => holder.kill().await,
                _ => tell(&mut holder, "release").await,
            }
            let next = waiter.recv().await.parse().unwrap();
            assert!(next > last, "{next} came after {last}");
            (holder, waiter, last) = (waiter, holder, next);
        }
        programs.reverse();
    }
}

async fn take_turns_on_server(kind: Kind) {
    take_turns_on(async || {
        let database = kind.database().await;
        (database.url(), database.name().to_owned())
    })
    .await;
}

#[tokio::test]
async fn both_kinds_take_turns_on_sqlite() {
    let sandbox = Sandbox::new();
    let named = |id: u64| sandbox.sqlite_url().replace("app.db", &format!("{id}.db"));
    take_turns_on(async || (named(fastrand::u64(..)), String::new())).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn both_kinds_take_turns_on_postgres() {
    take_turns_on_server(Kind::Postgres).await;
}

#[tokio::test]
#[ignore = "needs MariaDB"]
async fn both_kinds_take_turns_on_mariadb() {
    take_turns_on_server(Kind::MariaDb).await;
}

#[tokio::test]
#[ignore = "needs MySQL"]
async fn both_kinds_take_turns_on_mysql() {
    take_turns_on_server(Kind::MySql).await;
}
