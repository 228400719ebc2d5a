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
async fn the_documented_script_survives_the_removal_of_its_file() {
    let sandbox = Sandbox::new();
    let page = include_str!("../../../../docs/file.md");
    let (_, script) = page.split_once("```sh\n").unwrap();
    let (script, _) = script.split_once("```").unwrap();
    let script = script.replace("/var/lib/backup/locks", "\"$0\"") + "exec cat";

    let locks = sandbox.locker().await;
    let path = locks.lock_path("nightly-backup").unwrap();
    let lease = locks.acquire("nightly-backup").await.unwrap();
    let mut script = Child::spawn(Command::new("sh").args(["-c", &script]).arg(&sandbox.dir));
    script.send("inside").await;
    assert_eq!(script.recv_within(MOMENT).await, None);
    fs::remove_file(&path).unwrap();
    drop(lease);
    assert_eq!(script.recv().await, "inside");
    assert!(locks.try_acquire("nightly-backup").await.unwrap().is_none());
}
