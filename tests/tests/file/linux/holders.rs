//! Seeing other processes' locks.

use std::fs;

use lock_core::{Inspect, Mode};
use lock_file::FileLocker;
use lock_tests::child::Child;
use tokio::process::Command;

use super::support::*;

/// The mode, the program and the process id of each holder of `job`.
pub(super) async fn seen(locks: &FileLocker) -> Vec<(Mode, String, u32)> {
    let holders = locks.holders("job").await.unwrap().into_iter();
    let mut seen: Vec<_> = holders
        .map(|it| (it.mode, it.program.unwrap(), it.pid.unwrap()))
        .collect();
    seen.sort();
    seen
}

pub(super) fn worker(mode: Mode, worker: &Child) -> (Mode, String, u32) {
    (mode, "file-worker".to_owned(), worker.id())
}

#[tokio::test]
async fn each_reading_process_is_listed_and_no_waiter_is() {
    let sandbox = Sandbox::new();
    let locks = sandbox.locker().await;
    let (mut a, mut b) = (sandbox.worker().await, sandbox.worker().await);
    let mut writer = sandbox.worker().await;
    fence(&mut a, "read job").await;
    fence(&mut b, "read job").await;
    writer.send("acquire job").await;
    until_queued(&locks, "job", 1).await;
    let mut readers = [worker(Mode::Shared, &a), worker(Mode::Shared, &b)];
    readers.sort();
    assert_eq!(seen(&locks).await, readers);

    tell(&mut a, "release job").await;
    assert_eq!(seen(&locks).await, [worker(Mode::Shared, &b)]);
    b.kill().await;
    writer.recv().await;
    assert_eq!(seen(&locks).await, [worker(Mode::Exclusive, &writer)]);
}

#[tokio::test]
async fn the_flock_command_is_seen_but_not_one_that_waits() {
    let sandbox = Sandbox::new();
    let locks = sandbox.locker().await;
    let path = locks.lock_path("job").unwrap();
    let flock = || Child::spawn(Command::new("flock").arg(&path).arg("cat"));
    let mut holder = flock();
    assert_eq!(holder.ask("inside").await, "inside");
    let waiter = flock();
    let line = format!("-> FLOCK  ADVISORY  WRITE {} ", waiter.id());
    eventually(|| fs::read_to_string("/proc/locks").unwrap().contains(&line)).await;
    let expected = (Mode::Exclusive, "flock".to_owned(), holder.id());
    assert_eq!(seen(&locks).await, [expected]);
}

#[tokio::test]
async fn a_lock_whose_taker_has_exited_is_traced_to_the_process_that_has_it() {
    let sandbox = Sandbox::new();
    let locks = sandbox.locker().await;
    let mut shell = Command::new("sh");
    shell.args(["-c", r#"exec 9>>"$0" && flock 9 && exec cat"#]);
    let mut script = Child::spawn(shell.arg(locks.lock_path("job").unwrap()));
    assert_eq!(script.ask("inside").await, "inside");
    if sees_every_lock() {
        let expected = (Mode::Exclusive, "cat".to_owned(), script.id());
        assert_eq!(seen(&locks).await, [expected]);
    } else {
        assert!(shown(locks.holders("job").await).starts_with("LOCK_UNSUPPORTED"));
    }
}

#[tokio::test]
async fn looking_makes_no_file_and_follows_no_link() {
    let sandbox = Sandbox::new();
    let locks = sandbox.locker().await;
    let path = locks.lock_path("job").unwrap();
    std::os::unix::fs::symlink("missing", &path).unwrap();
    let error = shown(locks.holders("job").await);
    assert_error(&error, FAILED, &sandbox.dir, "not a regular file");

    fs::remove_dir_all(&sandbox.dir).unwrap();
    assert_eq!(seen(&locks).await, []);
    assert!(!sandbox.dir.exists());
}

#[tokio::test]
#[ignore = "needs root"]
async fn another_users_process_is_seen_as_root() {
    let sandbox = Sandbox::with_dir(0, 4000, 0o770);
    let (mut holder, mut onlooker) = (
        sandbox.user(4001, 4000).await,
        sandbox.user(4002, 4000).await,
    );
    fence(&mut holder, "acquire job").await;
    let expected = format!("[exclusive, program file-worker, pid {}]", holder.id());
    assert_eq!(onlooker.ask("holders job").await, expected);
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_container_that_cannot_see_the_holder_never_says_free_as_root() {
    let sandbox = Sandbox::new();
    let locks = sandbox.locker().await;
    let mut unshare = Command::new("unshare");
    unshare.args(["--pid", "--kill-child", "--mount-proc", WORKER]);
    let mut inside = opened(unshare.arg(&sandbox.dir)).await;
    assert_eq!(inside.ask("holders job").await, "[]");

    let lease = locks.acquire("job").await.unwrap();
    let error = inside.ask("holders job").await;
    assert_error(&error, "LOCK_UNSUPPORTED", &sandbox.dir, "PID namespace");
    drop(lease);

    let fence = fence(&mut inside, "acquire job").await;
    let expected = format!("[exclusive, program file-worker, pid 1, fence {fence}]");
    assert_eq!(inside.ask("holders job").await, expected);
    let [(_, program, pid)] = seen(&locks).await.try_into().unwrap();
    assert!(program == "file-worker" && pid != 1);
}
