//! Shell scripts that lock the same files.

use std::fs;

use lock_core::Lease;
use lock_tests::child::Child;
use tokio::{process::Command, time::timeout};

use super::support::*;

#[tokio::test]
async fn the_flock_command_and_a_lease_exclude_each_other() {
    let sandbox = Sandbox::new();
    let locks = sandbox.locker().await;
    let path = locks.lock_path("job").unwrap();
    let try_flock = async || {
        let mut flock = Command::new("flock");
        let status = flock.arg("--nonblock").arg(&path).arg("true").status();
        status.await.unwrap().code()
    };
    let lease = locks.acquire("job").await.unwrap();
    assert_eq!(try_flock().await, Some(1));
    lease.release().await.unwrap();
    assert_eq!(try_flock().await, Some(0));

    let mut script = Child::spawn(Command::new("flock").arg(&path).arg("cat"));
    assert_eq!(script.ask("inside").await, "inside");
    assert!(locks.try_acquire("job").await.unwrap().is_none());
    // Dropping a locker removes its files, but not one that is locked.
    drop((lease, locks));
    let locks = sandbox.locker().await;
    assert!(timeout(MOMENT, locks.acquire("job")).await.is_err());
    assert!(script.finish().await.success());
    cycle(&locks, "job", 1).await;
}

#[tokio::test]
async fn a_script_that_checks_its_file_survives_its_removal() {
    let sandbox = Sandbox::new();
    let script = r#"
        lock=$0/$(printf %s nightly-backup | sha256sum | cut -c1-64).lock
        while :; do
            exec 9>>"$lock" && flock 9 || exit
            [ "$lock" -ef /dev/fd/9 ] && break
        done
        exec cat"#;

    let locks = sandbox.locker().await;
    let path = locks.lock_path("nightly-backup").unwrap();
    let lease = locks.acquire("nightly-backup").await.unwrap();
    let mut script = Child::spawn(Command::new("sh").args(["-c", script]).arg(&sandbox.dir));
    script.send("inside").await;
    assert_eq!(script.recv_within(MOMENT).await, None);
    fs::remove_file(&path).unwrap();
    drop(lease);
    assert_eq!(script.recv().await, "inside");
    assert!(locks.try_acquire("nightly-backup").await.unwrap().is_none());
}
