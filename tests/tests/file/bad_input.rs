//! Bad settings, unsafe places and failing resources: a clear error, no lock and no lower fence.

use std::{fs, os::unix::fs::symlink, path::Path, time::Duration};

use lock_file::FileLocker;
use lock_tests::child::Child;
use rustix::process::geteuid;

use crate::support::*;

async fn assert_refused(dir: &Path, path: &Path, cause: &str) {
    assert_error(
        &shown(FileLocker::open(dir).await),
        MISCONFIGURED,
        path,
        cause,
    );
}

#[tokio::test]
async fn a_zero_poll_interval_is_refused() {
    let site = Site::new();
    let builder = FileLocker::builder(&site.dir).poll_interval(Duration::ZERO);
    let error = shown(builder.open().await);
    assert!(error.starts_with("LOCK_MISCONFIGURED cannot use poll_interval 0ns"));
    assert!(!site.dir.exists());
}

#[tokio::test]
async fn a_path_that_cannot_be_a_directory_is_refused() {
    let site = Site::new();
    fs::write(&site.dir, "precious").unwrap();
    assert_refused(&site.dir, &site.dir, "Not a directory").await;
    assert_refused(&site.dir.join("below"), &site.dir, "Not a directory").await;
    assert_eq!(fs::read(&site.dir).unwrap(), b"precious");

    assert_refused("".as_ref(), "".as_ref(), "empty").await;
    assert_refused(&site.root.join("a\0b"), &site.root, "NUL").await;
    assert_refused(&site.root.join("n".repeat(300)), &site.root, "too long").await;
    let ring = site.root.join("ring");
    symlink(&ring, &ring).unwrap();
    assert_refused(&ring, &ring, "symbolic links").await;
}

#[tokio::test]
async fn an_unwritable_directory_is_refused() {
    let site = Site::new();
    let mut command = site.command();
    // Root can write anywhere, so it has another user try.
    if geteuid().is_root() {
        std::os::unix::fs::chown(&site.root, Some(60001), Some(0)).unwrap();
        command.args(["60001"; 3]);
    }
    assert!(opened(&mut command).await.finish().await.success());
    chmod(&site.dir, 0o500);
    let error = Child::spawn(&mut command).recv().await;
    chmod(&site.dir, 0o700);
    assert_error(&error, MISCONFIGURED, &site.dir, "Permission denied");
}

#[tokio::test]
async fn a_directory_that_anyone_can_write_to_is_refused() {
    let site = Site::new();
    fs::create_dir(&site.dir).unwrap();
    for mode in [0o777, 0o1777, 0o703] {
        chmod(&site.dir, mode);
        assert_refused(&site.dir, &site.dir, "any account").await;
    }
    assert!(entries(&site.dir).is_empty());
}

#[tokio::test]
async fn a_directory_that_anyone_can_replace_is_refused() {
    let site = Site::new();
    let (open, link) = (site.root.join("open"), site.root.join("link"));
    fs::create_dir_all(open.join("middle")).unwrap();
    symlink(open.join("middle"), &link).unwrap();
    symlink(&site.root, open.join("out")).unwrap();
    let dirs = [
        open.join("middle/locks"),
        link.join("locks"),
        open.join("out/locks"),
    ];
    for dir in dirs {
        chmod(&open, 0o777);
        assert_refused(&dir, &open, "any account").await;
        chmod(&open, 0o1777);
        FileLocker::open(dir).await.unwrap();
    }
}

#[tokio::test]
async fn an_unsafe_directory_that_appears_after_a_wipe_is_not_used() {
    let site = Site::new();
    let locks = site.locker().await;
    cycle(&locks, "job", 10).await;
    fs::remove_dir_all(&site.dir).unwrap();
    fs::create_dir(&site.dir).unwrap();
    chmod(&site.dir, 0o777);
    assert_error(
        &shown(locks.acquire("job").await),
        FAILED,
        &site.dir,
        "any account",
    );
    assert!(entries(&site.dir).is_empty());
}

#[tokio::test]
async fn a_planted_link_or_fifo_is_refused() {
    let site = Site::new();
    let locks = site.locker().await;
    let (target, lock) = (site.root.join("target"), locks.lock_path("job").unwrap());
    let before = cycle(&locks, "job", 1).await;
    fs::remove_file(&lock).unwrap();
    for path in [lock.clone(), lock.with_extension("next")] {
        symlink(&target, &path).unwrap();
        assert_error(&shown(locks.acquire("job").await), FAILED, &path, "symlink");
        fs::remove_file(&path).unwrap();
        run("mkfifo", &[&path]);
        let outcome = locks.try_acquire("job").await;
        assert_error(&shown(outcome), FAILED, &path, "not a regular file");
        fs::remove_file(&path).unwrap();
    }
    assert!(!target.exists());
    fs::write(&target, "somebody's data").unwrap();
    fs::remove_file(&lock).unwrap();
    fs::hard_link(&target, &lock).unwrap();
    assert_error(
        &shown(locks.acquire("job").await),
        FAILED,
        &lock,
        "hard link",
    );
    assert_eq!(fs::read(&target).unwrap(), b"somebody's data");
    fs::remove_file(&lock).unwrap();
    assert!(cycle(&locks, "job", 1).await > before);

    let ledger = site.dir.join("ledger");
    fs::rename(&ledger, site.root.join("moved")).unwrap();
    symlink("../moved", &ledger).unwrap();
    assert_refused(&site.dir, &ledger, "symlink").await;
    assert_error(
        &shown(locks.acquire("new").await),
        FAILED,
        &ledger,
        "symlink",
    );
}

#[tokio::test]
async fn a_damaged_or_newer_ledger_is_refused_and_left_as_it_is() {
    let site = Site::new();
    let locks = site.locker().await;
    let before = cycle(&locks, "job", 1).await;
    let good = site.ledger_file();
    let name = good.file_name().unwrap().to_str().unwrap();
    for (bad, cause) in [
        (&*name.replacen("v1-1", "v1-", 1), "damaged"),
        (&name[..name.len() - 1], "damaged"),
        ("v1-9-8-382bd7df", "damaged"),
        ("garbage", "damaged"),
        ("v2-whatever-comes-next", "newer format 2"),
    ] {
        let bad = good.with_file_name(bad);
        fs::rename(&good, &bad).unwrap();
        assert_refused(&site.dir, &bad, cause).await;
        assert_error(&shown(locks.try_acquire("job").await), FAILED, &bad, cause);
        fs::rename(&bad, &good).unwrap();
    }

    fs::write(&good, "garbage").unwrap();
    assert_refused(&site.dir, &good, "damaged").await;
    fs::write(&good, "").unwrap();
    let second = good.with_file_name("v1-0-0-ffb81bd3");
    fs::write(&second, "").unwrap();
    assert_refused(&site.dir, &site.dir, "more than one state").await;
    fs::remove_file(second).unwrap();
    assert!(cycle(&locks, "job", 1).await > before);
}

#[tokio::test]
async fn a_failing_flock_or_sync_is_an_error_and_never_busy() {
    for (fault, cause) in [
        ("failed-flock", "No locks"),
        ("failed-sync", "Input/output"),
    ] {
        let site = Site::new();
        let locks = site.locker().await;
        let before = cycle(&locks, "job", 1).await;
        let mut worker = site.faulty_worker().await;
        site.fault(fault, true);
        for command in ["try job", "acquire job"] {
            assert_error(&worker.ask(command).await, FAILED, &site.dir, cause);
            assert!(!is_locked(&locks.lock_path("job").unwrap()));
        }
        site.fault(fault, false);
        assert!(fence(&mut worker, "acquire job").await > before);
    }
}

#[tokio::test]
async fn running_out_of_descriptors_is_an_error_and_never_busy() {
    let site = Site::new();
    let mut worker = site.worker().await;
    let before = cycle(&site.locker().await, "job", 1).await;
    fence(&mut worker, "acquire held").await;
    tell(&mut worker, "use-up-descriptors").await;
    for command in ["try job", "acquire job"] {
        let error = worker.ask(command).await;
        assert_error(&error, FAILED, &site.dir, "Too many open files");
    }
    tell(&mut worker, "release held").await;
    tell(&mut worker, "free-descriptors").await;
    assert!(fence(&mut worker, "acquire job").await > before);
}
