//! What must hold on every backend.

use std::fs::{self, File};

use lock_tests::{Kind, PoolMode, child::Child};
use rustix::process::Signal;
use serde_json::Value;

use crate::support::*;

async fn fifty_copies_count_and_their_fences_rise(locks: Locks) {
    fs::write(locks.path("count"), "0").unwrap();
    let script =
        "n=$(cat count); sleep 0.01; echo $((n + 1)) >count; echo $FENCED_LOCK_FENCE >>fences";
    let mut copies = tokio::task::JoinSet::new();
    for _ in 0..50 {
        let mut copy = locks.script(&[], script);
        copies.spawn(async move { ran(&mut copy).await.success() });
    }
    copies.join_all().await;
    assert_eq!(line_in(&locks.path("count")).await, "50\n");
    let fences = line_in(&locks.path("fences")).await;
    let fences: Vec<u64> = fences.lines().map(|line| line.parse().unwrap()).collect();
    assert!(
        fences.len() == 50 && fences.is_sorted_by(|a, b| a < b),
        "{fences:?}"
    );
}

async fn a_killed_holder_keeps_its_lock_until_its_family_is_gone(locks: Locks) {
    let (mut holder, ids) = family(&mut locks.script(&[], FAMILY)).await;
    let (_, guard) = state(ids[0]).unwrap();
    signal(guard, Signal::STOP);
    until(async || state(guard).unwrap().0 == 'T').await;
    signal(holder.id(), Signal::KILL);
    until(async || living(&[holder.id()]).is_empty()).await;
    let meanwhile = locks.try_job(&[]).await;
    signal(guard, Signal::CONT);
    assert_eq!(meanwhile, 75);
    let _next = locks.holder(&[]).await;
    assert_eq!(living(&ids), [0; 0]);
    holder.finish().await;
}

async fn a_busy_lock_is_reported_and_its_holder_named(locks: Locks) {
    assert_eq!(locks.status(&["job"]).await, "free\n");
    let mut holder = locks.holder(&[]).await;
    for flags in [&["-n"][..], &["-w", "0"], &["-w", "0.05"], &["--wait=50ms"]] {
        ran(&mut locks.script(flags, "echo ran"))
            .await
            .fails(75, "lock \"job\" is busy");
    }
    assert_eq!(locks.try_job(&["-E", "9"]).await, 9);
    let silent = ran(&mut locks.script(&["-nE0"], "echo ran")).await;
    assert_eq!((silent.code, silent.out + &silent.err), (0, String::new()));

    let shown = locks.status(&["job"]).await;
    let json: Value = locks.status(&["--json", "job"]).await.parse().unwrap();
    assert_eq!(
        (&json["name"], &json["free"]),
        (&"job".into(), &false.into())
    );
    let [found] = &json["holders"].as_array().unwrap()[..] else {
        panic!("{json}");
    };
    // MySQL knows no process ids.
    assert!(found["pid"] == holder.id() || found["pid"].is_null() && found["connection"].is_u64());
    assert!(
        shown.starts_with("exclusive, ") && found["mode"] == "exclusive",
        "{shown}"
    );

    let log = File::create(locks.path("log")).unwrap();
    let mut waiter = Child::spawn(locks.script(&["-w", "10m"], "echo ran").stderr(log));
    let said = line_in(&locks.path("log")).await;
    assert_eq!(
        said,
        format!("fenced-lock: waiting for lock \"job\", which is held: {shown}")
    );
    assert!(holder.finish().await.success());
    assert_eq!(waiter.recv().await, "ran");
    assert!(waiter.finish().await.success());
    assert_eq!(locks.status(&["job"]).await, "free\n");
    ran(&mut locks.script(&["-w", "1ns"], "true"))
        .await
        .success();
}

async fn a_period_has_one_successful_run(locks: Locks) {
    const ONCE: &[&str] = &["--once-per", "365000d"];
    assert_eq!(ran(&mut locks.script(ONCE, "exit 3")).await.code, 3);
    locks.holder(ONCE).await.kill().await;
    until(async || locks.try_job(&[]).await == 0).await;

    let mut running = locks.holder(ONCE).await;
    let busy = ran(&mut locks.script(ONCE, "echo again")).await;
    assert_eq!((busy.code, busy.out + &busy.err), (75, String::new()));
    let mut waiter =
        Child::spawn(&mut locks.script(&[ONCE, &["-w", "10m"]].concat(), "echo again"));
    assert!(running.finish().await.success());
    assert_eq!(waiter.next_line().await, None);
    assert!(waiter.finish().await.success());
    let done = ran(&mut locks.script(ONCE, "echo again")).await;
    assert_eq!((done.code, done.out + &done.err), (0, String::new()));
    let next_period = &mut locks.script(&["--once-per", "1ms"], "echo again");
    assert_eq!(ran(next_period).await.success(), "again\n");
}

async fn readers_exclude_only_writers(locks: Locks) {
    let mut readers = [locks.holder(&["-s"]).await, locks.holder(&["-sn"]).await];
    assert_eq!(locks.try_job(&[]).await, 75);
    assert_eq!(locks.status(&["job"]).await.matches("shared, ").count(), 2);
    for reader in &mut readers {
        assert!(reader.finish().await.success());
    }
    let _writer = locks.holder(&[]).await;
    assert_eq!(locks.try_job(&["-s"]).await, 75);
}

async fn a_name_is_only_text(locks: Locks) {
    let names = [
        "two words",
        "-n",
        "--",
        "a\nb",
        "$(touch x); '`*\\\"",
        "../..",
        "ключ",
    ];
    for name in names {
        let script = r#"printf %s "$FENCED_LOCK_NAME" >name; exec cat"#;
        let mut run = locks.command("run", &["--", name, "--", "sh", "-c", script]);
        let mut holder = Child::spawn(&mut run);
        assert_eq!(holder.ask("inside").await, "inside");
        assert_eq!(fs::read_to_string(locks.path("name")).unwrap(), name);
        let mut rival = locks.command("run", &["-n", "--", name, "--", "true"]);
        ran(&mut rival).await.fails(75, &format!("{name:?}"));
        let json: Value = locks.status(&["--json", "--", name]).await.parse().unwrap();
        assert!(json["name"] == name && json["free"] == false, "{json}");
        assert!(holder.finish().await.success());
    }
}

macro_rules! on_backend {
    ($backend:ident, [$(#[$needs:meta])?], $locks:expr $(, $more:ident)*) => {
        mod $backend {
            use super::*;
            on_backend!(@cases [$(#[$needs])?] $locks,
                fifty_copies_count_and_their_fences_rise,
                a_killed_holder_keeps_its_lock_until_its_family_is_gone,
                a_busy_lock_is_reported_and_its_holder_named,
                a_period_has_one_successful_run,
                a_name_is_only_text
                $(, $more)*);
        }
    };
    (@cases $needs:tt $locks:expr, $($case:ident),+) => {
        $(on_backend!(@case $needs $locks, $case);)+
    };
    (@case [$(#[$needs:meta])?] $locks:expr, $case:ident) => {
        #[tokio::test]
        $(#[$needs])?
        async fn $case() {
            super::$case($locks).await;
        }
    };
}

on_backend!(files, [], Locks::files(), readers_exclude_only_writers);
on_backend!(sqlite, [], Locks::sqlite(), readers_exclude_only_writers);
on_backend!(
    postgres,
    [#[ignore = "needs PostgreSQL"]],
    Locks::database(&Kind::Postgres.database().await),
    readers_exclude_only_writers
);
on_backend!(
    mariadb,
    [#[ignore = "needs MariaDB"]],
    Locks::database(&Kind::MariaDb.database().await)
);
on_backend!(
    mysql,
    [#[ignore = "needs MySQL"]],
    Locks::database(&Kind::MySql.database().await)
);

#[tokio::test]
#[ignore = "needs PgBouncer"]
async fn it_works_through_pgbouncer_in_transaction_mode() {
    let database = Kind::Postgres.database().await;
    let locks = || Locks::database(&database.through_pgbouncer(PoolMode::Transaction));
    a_killed_holder_keeps_its_lock_until_its_family_is_gone(locks()).await;
    a_period_has_one_successful_run(locks()).await;
}
