//! Bad settings, unsafe places and failing resources: a clear error, no lock and no lower fence.

use std::{
    fs,
    io::{self, ErrorKind},
    os::unix::fs::symlink,
    path::Path,
    time::Duration,
};

use lock_core::LockError;
use lock_file::FileLocker;
use lock_tests::child::Child;
use rustix::process::geteuid;

use super::support::*;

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
    let sandbox = Sandbox::new();
    let builder = FileLocker::builder(&sandbox.dir).poll_interval(Duration::ZERO);
    let error = shown(builder.open().await);
    assert!(error.starts_with("LOCK_MISCONFIGURED cannot use poll_interval 0ns"));
    assert!(!sandbox.dir.exists());
}

#[tokio::test]
async fn a_path_that_cannot_be_a_directory_is_refused() {
    let sandbox = Sandbox::new();
    fs::write(&sandbox.dir, "precious").unwrap();
    assert_refused(&sandbox.dir, &sandbox.dir, "Not a directory").await;
    assert_refused(&sandbox.dir.join("below"), &sandbox.dir, "Not a directory").await;
    assert_eq!(fs::read(&sandbox.dir).unwrap(), b"precious");

    assert_refused("".as_ref(), "".as_ref(), "empty").await;
    assert_refused(&sandbox.root.join("a\0b"), &sandbox.root, "NUL").await;
    assert_refused(
        &sandbox.root.join("n".repeat(300)),
        &sandbox.root,
        "too long",
    )
    .await;
    let ring = sandbox.root.join("ring");
    symlink(&ring, &ring).unwrap();
    assert_refused(&ring, &ring, "symbolic links").await;
}

#[tokio::test]
async fn an_unwritable_directory_is_refused() {
    let sandbox = Sandbox::new();
    let mut command = sandbox.command();
    // Root can write anywhere, so it has another user try.
    if geteuid().is_root() {
        std::os::unix::fs::chown(&sandbox.root, Some(60001), Some(0)).unwrap();
        command.args(["60001"; 3]);
    }
    assert!(opened(&mut command).await.finish().await.success());
    chmod(&sandbox.dir, 0o500);
    let error = Child::spawn(&mut command).recv().await;
    chmod(&sandbox.dir, 0o700);
    assert_error(&error, MISCONFIGURED, &sandbox.dir, "Permission denied");
}

#[tokio::test]
async fn a_directory_like_tmp_is_refused_but_not_its_subdirectories() {
    let sandbox = Sandbox::new();
    chmod(&sandbox.root, 0o1777);
    assert_refused(&sandbox.root, &sandbox.root, "subdirectory").await;
    assert!(entries(&sandbox.root).is_empty());
    cycle(&sandbox.locker().await, "job", 1).await;
}

#[tokio::test]
async fn an_error_names_its_path_once_and_gives_the_io_error() {
    let sandbox = Sandbox::new();
    let check = |error: LockError, kind| {
        let (message, root) = (error.to_string(), sandbox.root.to_str().unwrap());
        assert_eq!(message.matches(root).count(), 1, "{message}");
        let cause = error.backend_error().unwrap().downcast_ref::<io::Error>();
        assert_eq!(cause.unwrap().kind(), kind, "{message}");
    };
    let open = async |dir: &Path| FileLocker::open(dir).await.unwrap_err();
    let (locks, file) = (sandbox.locker().await, sandbox.root.join("file"));
    fs::write(&file, "").unwrap();
    check(open(&file).await, ErrorKind::NotADirectory);
    fs::create_dir(locks.lock_path("job").unwrap()).unwrap();
    check(
        locks.acquire("job").await.unwrap_err(),
        ErrorKind::IsADirectory,
    );
    fs::write(sandbox.ledger_file(), "garbage").unwrap();
    check(open(&sandbox.dir).await, ErrorKind::InvalidData);
}

#[tokio::test]
async fn an_unsafe_directory_that_appears_after_a_wipe_is_not_used() {
    let sandbox = Sandbox::new();
    let locks = sandbox.locker().await;
    cycle(&locks, "job", 10).await;
    fs::remove_dir_all(&sandbox.dir).unwrap();
    fs::create_dir(&sandbox.dir).unwrap();
    chmod(&sandbox.dir, 0o1777);
    assert_error(
        &shown(locks.acquire("job").await),
        FAILED,
        &sandbox.dir,
        "subdirectory",
    );
    assert!(entries(&sandbox.dir).is_empty());
}

#[tokio::test]
async fn a_planted_link_or_fifo_is_refused() {
    let sandbox = Sandbox::new();
    let locks = sandbox.locker().await;
    let (target, lock) = (sandbox.root.join("target"), locks.lock_path("job").unwrap());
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
    let _ = fs::remove_file(&lock);
    for data in ["somebody's data", "4711\n", ""] {
        fs::write(&target, data).unwrap();
        fs::hard_link(&target, &lock).unwrap();
        let error = locks.acquire("job").await.unwrap_err();
        assert!(!error.is_transient());
        assert_error(&shown::<()>(Err(error)), FAILED, &lock, "hard link");
        assert_eq!(fs::read_to_string(&target).unwrap(), data);
        fs::remove_file(&lock).unwrap();
    }
    assert!(cycle(&locks, "job", 1).await > before);

    let ledger = sandbox.dir.join("ledger");
    fs::rename(&ledger, sandbox.root.join("moved")).unwrap();
    symlink("../moved", &ledger).unwrap();
    assert_refused(&sandbox.dir, &ledger, "symlink").await;
    assert_error(
        &shown(locks.acquire("new").await),
        FAILED,
        &ledger,
        "symlink",
    );
}

#[tokio::test]
async fn a_damaged_or_newer_ledger_is_refused_and_left_as_it_is() {
    let sandbox = Sandbox::new();
    let locks = sandbox.locker().await;
    let before = cycle(&locks, "job", 1).await;
    let good = sandbox.ledger_file();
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
        assert_refused(&sandbox.dir, &bad, cause).await;
        assert_error(&shown(locks.try_acquire("job").await), FAILED, &bad, cause);
        fs::rename(&bad, &good).unwrap();
    }

    fs::write(&good, "garbage").unwrap();
    assert_refused(&sandbox.dir, &good, "damaged").await;
    fs::write(&good, "").unwrap();
    let second = good.with_file_name("v1-0-0-ffb81bd3");
    fs::write(&second, "").unwrap();
    assert_refused(&sandbox.dir, &sandbox.dir, "more than one state").await;
    fs::remove_file(second).unwrap();
    assert!(cycle(&locks, "job", 1).await > before);
}

#[tokio::test]
async fn a_failing_flock_or_sync_is_an_error_and_never_busy() {
    for (fault, cause) in [
        ("failed-flock", "No locks"),
        ("failed-sync", "Input/output"),
    ] {
        let sandbox = Sandbox::new();
        let locks = sandbox.locker().await;
        let before = cycle(&locks, "job", 1).await;
        let mut worker = sandbox.faulty_worker().await;
        sandbox.fault(fault, true);
        for command in ["try job", "acquire job"] {
            assert_error(&worker.ask(command).await, FAILED, &sandbox.dir, cause);
            assert!(!is_locked(&locks.lock_path("job").unwrap()));
        }
        sandbox.fault(fault, false);
        assert!(fence(&mut worker, "acquire job").await > before);
    }
}

#[tokio::test]
async fn running_out_of_descriptors_is_an_error_and_never_busy() {
    let sandbox = Sandbox::new();
    let mut worker = sandbox.worker().await;
    let before = cycle(&sandbox.locker().await, "job", 1).await;
    fence(&mut worker, "acquire held").await;
    tell(&mut worker, "use-up-descriptors").await;
    for command in ["try job", "acquire job"] {
        let error = worker.ask(command).await;
        assert_error(&error, FAILED, &sandbox.dir, "Too many open files");
    }
    tell(&mut worker, "release held").await;
    tell(&mut worker, "free-descriptors").await;
    assert!(fence(&mut worker, "acquire job").await > before);
}
