//! Root in a directory that another user owns, and may have planted things in.

use std::{
    fs,
    os::unix::fs::{MetadataExt, chown, lchown, symlink},
    path::Path,
};

use lock_file::FileLocker;

use super::support::*;

const SERVICE: u32 = 60001;

fn owner_and_mode(path: &Path) -> (u32, u32) {
    let found = fs::symlink_metadata(path).unwrap();
    (found.uid(), found.mode() & 0o7777)
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_service_carries_on_after_a_holder_and_waiters_were_killed_as_root() {
    for below in ["", "new", "new/parents/too"] {
        let mut sandbox = Sandbox::with_dir(SERVICE, SERVICE, 0o700);
        sandbox.dir.push(below);
        let mut roots = vec![sandbox.worker().await];
        let held = fence(&mut roots[0], "acquire job").await;
        let locks = sandbox.locker().await;
        for waiters in 1..=2 {
            roots.push(sandbox.worker().await);
            tell(&mut roots[waiters], "start waiting job").await;
            until_queued(&locks, "job", waiters).await;
        }
        for root in roots.iter_mut().rev() {
            root.kill().await;
        }
        for path in entries(&sandbox.dir).iter().chain([&sandbox.dir]) {
            let mode = if path.is_dir() { 0o700 } else { 0o600 };
            assert_eq!(owner_and_mode(path), (SERVICE, mode), "{path:?}");
        }
        let mut service = sandbox.user(SERVICE, SERVICE).await;
        assert!(fence(&mut service, "cycle job 1").await > held);
        assert!(service.finish().await.success());
        assert_eq!(entries(&sandbox.dir), [sandbox.dir.join("ledger")]);
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_service_carries_on_after_a_kill_at_any_point_as_root() {
    let sandbox = Sandbox::with_dir(SERVICE, SERVICE, 0o700);
    let mut service = sandbox.user(SERVICE, SERVICE).await;
    for _ in 0..20 {
        let mut root = sandbox.worker().await;
        tell(&mut root, "start churning").await;
        root.kill().await;
        for name in 0..50 {
            fence(&mut service, &format!("cycle churn:{name} 1")).await;
        }
        fs::remove_dir_all(sandbox.dir.join("ledger")).unwrap();
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn no_planted_link_is_followed_and_no_file_is_given_away_as_root() {
    let sandbox = Sandbox::with_dir(SERVICE, SERVICE, 0o700);
    let outside = sandbox.root.join("outside");
    // Named as the first file of a ledger, which a sweep removes from a draft.
    let file = outside.join("v1-0-0-ffb81bd3");
    fs::create_dir(&outside).unwrap();
    fs::write(&file, "4711\n").unwrap();
    let before = [owner_and_mode(&outside), owner_and_mode(&file)];

    let (locks, rival) = (sandbox.locker().await, sandbox.locker().await);
    let path = |name, suffix| locks.lock_path(name).unwrap().with_extension(suffix);
    let _held = rival.acquire("queue").await.unwrap();
    for (name, target) in [("lock", &file), ("next", &file), ("queue", &outside)] {
        let link = path(name, name);
        symlink(target, &link).unwrap();
        assert_error(&shown(locks.acquire(name).await), FAILED, &link, "symlink");
    }
    let link = path("hard", "lock");
    fs::hard_link(&file, &link).unwrap();
    assert_error(
        &shown(locks.acquire("hard").await),
        FAILED,
        &link,
        "hard link",
    );

    let others = path("others", "lock");
    fs::write(&others, "").unwrap();
    chown(&others, Some(60003), None).unwrap();
    cycle(&locks, "others", 10).await;
    assert_eq!(owner_and_mode(&others).0, 60003);

    symlink(&outside, sandbox.dir.join("draft-0123456789abcdef")).unwrap();
    for filler in 0..200 {
        fs::write(sandbox.dir.join(filler.to_string()), "").unwrap();
    }
    drop(sandbox.locker().await);
    assert!(!others.exists(), "the directory was not swept");

    assert_eq!([owner_and_mode(&outside), owner_and_mode(&file)], before);
    assert_eq!(fs::read(&file).unwrap(), b"4711\n");
    assert_eq!(entries(&outside), [file]);
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_users_link_is_followed_only_to_what_is_that_users_as_root() {
    let sandbox = Sandbox::with_dir(SERVICE, SERVICE, 0o700);
    let [link, target, indirect] =
        ["locks/link", "target", "indirect"].map(|n| sandbox.root.join(n));
    fs::create_dir(&target).unwrap();
    symlink(&target, &link).unwrap();
    lchown(&link, Some(SERVICE), None).unwrap();
    symlink(&link, &indirect).unwrap();
    for dir in [&link, &link.join("new"), &indirect] {
        let outcome = FileLocker::open(dir).await;
        assert_error(&shown(outcome), MISCONFIGURED, &link, "symlink");
    }
    assert!(entries(&target).is_empty());
    chown(&target, Some(SERVICE), None).unwrap();
    FileLocker::open(&indirect).await.unwrap();
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_directory_that_a_stranger_made_where_anyone_can_is_refused_as_root() {
    let sandbox = Sandbox::with_dir(60003, 60003, 0o777);
    chmod(&sandbox.root, 0o1777);
    for dir in [&sandbox.dir, &sandbox.dir.join("below")] {
        let outcome = FileLocker::open(dir).await;
        assert_error(&shown(outcome), MISCONFIGURED, &sandbox.dir, "user 60003");
    }
    assert!(entries(&sandbox.dir).is_empty());
}
