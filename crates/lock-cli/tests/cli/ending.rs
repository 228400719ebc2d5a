//! The command and its children never run on without the lock.

use std::fs::{self, File};

use lock_tests::{Kind, child::Child};
use rustix::process::{Signal, kill_process_group};

use crate::support::*;

#[tokio::test]
async fn kill_9_of_the_process_group_ends_the_family() {
    let locks = Locks::files();
    let (holder, ids) = family(locks.script(&[], FAMILY).process_group(0)).await;
    kill_process_group(pid(holder.id()), Signal::KILL).unwrap();
    let _next = locks.holder(&[]).await;
    assert_eq!(living(&ids), [0; 0]);
}

#[tokio::test]
async fn the_holder_ends_the_family_if_the_guard_is_killed() {
    let locks = Locks::files();
    let (mut holder, ids) = family(&mut locks.script(&[], FAMILY)).await;
    signal(state(ids[0]).unwrap().1, Signal::KILL);
    let _next = locks.holder(&[]).await;
    assert_eq!(living(&ids), [0; 0]);
    assert_eq!(holder.finish().await.code(), Some(70));
}

#[tokio::test]
async fn the_command_itself_dies_even_if_both_are_killed_at_once() {
    let locks = Locks::files();
    let mut holder = Child::spawn(&mut locks.script(&[], "echo $$; exec sleep 120"));
    let command = holder.recv().await.parse().unwrap();
    holder.stop();
    signal(state(command).unwrap().1, Signal::KILL);
    holder.kill().await;
    until(async || living(&[command]).is_empty()).await;
}

#[tokio::test]
async fn what_the_command_leaves_behind_is_gone_before_the_next_holder() {
    let locks = Locks::files();
    let (mut holder, ids) = family(&mut locks.script(&[], FAMILY)).await;
    holder.send("exit").await;
    let _next = locks.holder(&[]).await;
    assert_eq!(living(&ids), [0; 0]);
    assert!(holder.finish().await.success());
}

#[tokio::test]
async fn what_is_left_behind_is_first_asked_to_end() {
    let script = r#"
        mkfifo ready
        sh -c 'trap "echo tidied; exit" TERM; sleep 120 & echo >ready; wait' &
        read -r _ <ready; exit 4"#;
    let ran = ran(&mut Locks::files().script(&[], script)).await;
    assert_eq!((ran.code, &*ran.out), (4, "tidied\n"));
}

#[tokio::test]
async fn a_nested_run_and_its_family_end_with_the_outer_one() {
    let locks = Locks::files();
    let inner = [
        PROGRAM, "run", "--dir", "locks", "inner", "--", "sh", "-c", FAMILY,
    ];
    let (holder, ids) = family(locks.command("run", &["job", "--"]).args(inner)).await;
    signal(holder.id(), Signal::KILL);
    let _next = locks.holder(&[]).await;
    assert_eq!(living(&ids), [0; 0]);
    ran(&mut locks.command("run", &["-n", "inner", "--", "true"]))
        .await
        .success();
}

/// Checks that `lose` ends a running family, with the status and message of a loss.
async fn loses(locks: &Locks, flags: &[&str], lose: impl AsyncFnOnce(&Child, &[u32])) {
    // A wait for the last one's lock would add a line to the log.
    until(async || locks.try_job(&[]).await == 0).await;
    let log = File::create(locks.path("log")).unwrap();
    let (mut holder, ids) = family(locks.script(flags, FAMILY).stderr(log)).await;
    lose(&holder, &ids).await;
    assert_eq!(holder.next_line().await, None);
    assert_eq!(living(&ids), [0; 0]);
    assert_eq!(holder.finish().await.code(), Some(70));
    let said = line_in(&locks.path("log")).await;
    assert!(
        said.contains("lock \"job\" was") && said.lines().count() == 1,
        "{said}"
    );
}

#[tokio::test]
async fn a_removed_lock_file_ends_the_family_and_leaves_the_period_open() {
    let (locks, once) = (Locks::files(), ["--once-per", "365000d"]);
    for flags in [&[][..], &once] {
        let remove = async |_: &_, _: &_| {
            let entries = fs::read_dir(locks.path("locks")).unwrap();
            let mut paths = entries.map(|entry| entry.unwrap().path());
            let file = paths.find(|path| path.extension().is_some_and(|suffix| suffix == "lock"));
            fs::remove_file(file.unwrap()).unwrap();
        };
        loses(&locks, flags, remove).await;
    }
    assert_eq!(
        ran(&mut locks.script(&once, "echo ran")).await.success(),
        "ran\n"
    );
}

async fn a_lost_connection_ends_the_family(kind: Kind) {
    const SHORT: &[&str] = &["--session-timeout", "5"];
    let (proxy, database) = kind.database().await.proxied().await;
    let locks = Locks::database(&database);
    loses(&locks, &[], async |_, _| proxy.cut()).await;
    loses(&locks, SHORT, async |_, _| proxy.silence()).await;
    proxy.resume();

    // A stopped holder cannot act, and the server gives its lock away.
    for flags in [
        SHORT,
        &[SHORT, &["--once-per", "365000d", "-w", "1m"]].concat(),
    ] {
        let stop = async |holder: &Child, ids: &[u32]| {
            holder.stop();
            let mut next = locks.holder(&[]).await;
            assert_eq!(living(ids), [0; 0]);
            next.finish().await;
            holder.resume();
        };
        loses(&locks, flags, stop).await;
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_lost_connection_to_postgres_ends_the_family() {
    a_lost_connection_ends_the_family(Kind::Postgres).await;
}

#[tokio::test]
#[ignore = "needs MariaDB"]
async fn a_lost_connection_to_mariadb_ends_the_family() {
    a_lost_connection_ends_the_family(Kind::MariaDb).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_command_outlasts_the_session_timeout_of_postgres() {
    let locks = Locks::database(&Kind::Postgres.database().await);
    ran(&mut locks.script(&["--session-timeout", "5"], "sleep 9"))
        .await
        .success();
}
