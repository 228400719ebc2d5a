//! What only Windows has.

use std::fs::{self, File};

use lock_core::Lease;
use lock_file::FileLocker;
use tokio::time::timeout;

use crate::support::*;

#[tokio::test]
async fn a_held_lock_file_outlasts_every_removal() {
    let sandbox = Sandbox::new();
    let locks = sandbox.locker().await;
    let lease = locks.acquire("job").await.unwrap();
    let path = locks.lock_path("job").unwrap();
    fs::remove_file(&path).unwrap_err();
    fs::rename(&path, sandbox.root.join("moved")).unwrap_err();
    fs::remove_dir_all(&sandbox.dir).unwrap_err();
    assert_eq!(sandbox.worker().await.ask("try job").await, "busy");
    lease.release().await.unwrap();
    assert!(cycle(&locks, "job", 1).await > lease.fence().get());
}

#[tokio::test]
async fn fences_rise_after_the_ledger_or_the_directory_is_deleted() {
    let sandbox = Sandbox::new();
    let (locks, mut last) = (sandbox.locker().await, 0);
    for round in 0..6 {
        let other = sandbox.locker().await;
        let next = cycle(&other, "job", 10).await;
        assert!(next > last);
        drop(other);
        match round {
            0 => fs::remove_dir_all(&sandbox.dir),
            1 | 2 => fs::remove_dir_all(sandbox.dir.join("ledger")),
            _ => fs::remove_file(sandbox.ledger_file()),
        }
        .unwrap();
        last = cycle(&locks, "job", 1).await;
        assert!(last > next);
    }
}

#[tokio::test]
async fn the_ledger_is_renamed_only_under_its_guard() {
    let sandbox = Sandbox::new();
    let locks = sandbox.locker().await;
    let (before, guard) = (sandbox.ledger_file(), sandbox.dir.join("ledger.lock"));
    let guard = File::options().write(true).open(guard).unwrap();
    guard.lock().unwrap();
    let mut grant = Box::pin(locks.acquire("job"));
    timeout(MOMENT, &mut grant).await.unwrap_err();
    assert_eq!(sandbox.ledger_file(), before);
    drop(guard);
    soon(grant).await.unwrap().release().await.unwrap();
}

#[tokio::test]
async fn a_file_in_the_way_or_a_planted_link_is_refused() {
    let sandbox = Sandbox::new();
    let file = sandbox.root.join("file");
    fs::write(&file, "precious").unwrap();
    assert_error(
        &shown(FileLocker::open(&file).await),
        MISCONFIGURED,
        &file,
        "",
    );
    let locks = sandbox.locker().await;
    let path = locks.lock_path("job").unwrap();
    fs::hard_link(&file, &path).unwrap();
    assert_error(
        &shown(locks.acquire("job").await),
        FAILED,
        &path,
        "hard link",
    );
    assert_eq!(fs::read(file).unwrap(), b"precious");
}
