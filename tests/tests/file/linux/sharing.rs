//! Who may use a directory.

use std::{
    fs,
    os::unix::{
        fs::{MetadataExt, chown},
        process::CommandExt,
    },
    process::Command,
};

use lock_core::Lease;
use lock_file::FileLocker;
use lock_tests::child::Child;

use super::support::*;

const GROUP: u32 = 60000;
const STRANGER: u32 = 60009;

/// Each of the workers holds a name while all the others queue for it, so that each uses every
/// kind of entry that another made.
async fn take_turns(sandbox: &Sandbox, workers: &mut [Child]) {
    let (locks, mut last) = (sandbox.locker().await, 0);
    for round in 0..workers.len() {
        let name = format!("job:{round}");
        let (holder, waiters) = workers.split_first_mut().unwrap();
        let held = fence(holder, &format!("acquire {name}")).await;
        assert!(held > last);
        for (ahead, waiter) in waiters.iter_mut().enumerate() {
            assert_eq!(waiter.ask(&format!("try {name}")).await, "busy");
            waiter.send(&format!("cycle {name} 1")).await;
            until_queued(&locks, &name, ahead + 1).await;
        }
        tell(holder, &format!("release {name}")).await;
        for waiter in waiters {
            let reply = waiter.recv().await;
            last = reply.parse().expect(&reply);
            assert!(last > held);
        }
        workers.rotate_left(1);
    }
}

/// Checks that an account in `groups` can use nothing that `maker` leaves in the directory.
async fn assert_shut_out(sandbox: &Sandbox, maker: &mut Child, groups: [u32; 2]) {
    fence(maker, "acquire private").await;
    for path in entries(&sandbox.dir) {
        for group in groups {
            let mut test = Command::new("test");
            test.arg("-r").arg(&path).args(["-o", "-w"]).arg(&path);
            let status = test.uid(STRANGER).gid(group).status().unwrap();
            assert_eq!(status.code(), Some(1), "group {group} can use {path:?}");
        }
    }
    tell(maker, "release private").await;
}

#[tokio::test]
async fn a_new_directory_is_private() {
    let sandbox = Sandbox::new();
    let mut worker = sandbox.worker().await;
    fence(&mut worker, "acquire job").await;
    for path in entries(&sandbox.dir).into_iter().chain([sandbox.dir]) {
        assert_eq!(fs::metadata(&path).unwrap().mode() & 0o077, 0, "{path:?}");
    }
}

#[tokio::test]
async fn files_in_a_group_writable_directory_are_the_groups_despite_the_umask() {
    let sandbox = Sandbox::new();
    fs::create_dir(&sandbox.dir).unwrap();
    chmod(&sandbox.dir, 0o775);
    let mut worker = sandbox.worker().await;
    fence(&mut worker, "acquire job").await;
    let modes = entries(&sandbox.dir).into_iter();
    let mut modes: Vec<_> = modes
        .map(|path| fs::metadata(path).unwrap().mode() & 0o777)
        .collect();
    modes.sort();
    assert_eq!(modes, [0o660, 0o770]);
}

#[tokio::test]
#[ignore = "needs root"]
async fn users_of_one_group_take_turns_as_root() {
    for mode in [0o770, 0o2770, 0o1770] {
        let sandbox = Sandbox::new();
        fs::create_dir(&sandbox.dir).unwrap();
        for (dir, mode) in [(&sandbox.root, 0o775), (&sandbox.dir, mode)] {
            chown(dir, None, Some(GROUP)).unwrap();
            chmod(dir, mode);
        }
        let (mut one, mut other) =
            tokio::join!(sandbox.user(60001, GROUP), sandbox.user(60002, GROUP));
        let (locks, mut last) = (sandbox.locker().await, 0);
        for round in 0..6 {
            if round == 3 {
                fs::remove_dir_all(&sandbox.dir).unwrap();
            }
            let held = fence(&mut one, "acquire job").await;
            assert!(held > last);
            assert_eq!(fs::metadata(&sandbox.dir).unwrap().mode() & 0o7777, mode);
            assert_eq!(other.ask("try job").await, "busy");
            other.send("cycle job 10").await;
            until_queued(&locks, "job", 1).await;
            tell(&mut one, "release job").await;
            last = other.recv().await.parse().unwrap();
            assert!(last > held);
            (one, other) = (other, one);
        }
        let stranger = Child::spawn(sandbox.command().args(["60003"; 3]))
            .recv()
            .await;
        assert_error(&stranger, MISCONFIGURED, &sandbox.dir, "Permission denied");
    }
}

#[tokio::test]
async fn a_volume_that_anyone_can_write_to_serves_files_and_sqlite() {
    for mode in [0o777, 0o2777] {
        let sandbox = Sandbox::new();
        chmod(&sandbox.root, mode);
        for dir in [&sandbox.root, &sandbox.dir, &sandbox.root.join("a/b")] {
            cycle(&FileLocker::open(dir).await.unwrap(), "job", 1).await;
        }
        assert_eq!(fs::metadata(&sandbox.dir).unwrap().mode() & 0o777, 0o700);
        let locks = sandbox.sqlite_locker().await;
        let lease = locks.acquire("job").await;
        lease.unwrap().release().await.unwrap();
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn unrelated_users_take_turns_on_a_volume_as_root() {
    for mode in [0o777, 0o2777] {
        let sandbox = Sandbox::with_dir(0, GROUP, mode);
        let mut workers = Vec::new();
        for user in 60001..60005 {
            workers.push(sandbox.user(user, user).await);
        }
        take_turns(&sandbox, &mut workers).await;
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn users_take_turns_through_an_acl_and_nobody_else_gains_as_root() {
    for default in ["d:u::rwx", "d:u:60002:rwx,d:u:60009:rwx"] {
        let sandbox = Sandbox::with_dir(60001, 60001, 0o755);
        let acl = format!("u:60002:rwx,g:{GROUP}:rwx,{default}");
        run("setfacl", &[&"-m", &acl, &sandbox.dir]);
        let mut workers = [
            sandbox.user(60002, 60002).await,
            sandbox.user(60001, 60001).await,
            sandbox.user(60003, GROUP).await,
            sandbox.worker().await,
        ];
        assert_shut_out(&sandbox, &mut workers[0], [60001, 60002]).await;
        take_turns(&sandbox, &mut workers).await;
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn an_owner_outside_the_group_takes_turns_with_it_as_root() {
    for (mode, owner_first) in [(0o775, true), (0o775, false), (0o2775, true)] {
        let sandbox = Sandbox::with_dir(60001, GROUP, mode);
        let mut users = [(60001, 60001), (60002, GROUP), (60003, GROUP)];
        users.rotate_left(usize::from(!owner_first));
        let mut workers = Vec::new();
        for (user, group) in users {
            workers.push(sandbox.user(user, group).await);
        }
        assert_shut_out(&sandbox, &mut workers[0], [60001, 60002]).await;
        take_turns(&sandbox, &mut workers).await;
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_directory_can_be_shared_after_its_first_use_as_root() {
    let sandbox = Sandbox::with_dir(60001, GROUP, 0o700);
    let mut owner = sandbox.user(60001, GROUP).await;
    fence(&mut owner, "cycle job 1").await;
    assert!(owner.finish().await.success());
    chmod(&sandbox.dir, 0o770);
    let owner = sandbox.user(60001, GROUP).await;
    take_turns(&sandbox, &mut [owner, sandbox.user(60002, GROUP).await]).await;
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_file_whose_maker_died_before_removing_its_draft_is_used_as_root() {
    for mode in [0o770, 0o1770] {
        let sandbox = Sandbox::with_dir(0, GROUP, mode);
        let mut maker = sandbox.user(60001, GROUP).await;
        fence(&mut maker, "acquire job").await;
        maker.kill().await;
        let path = sandbox.locker().await.lock_path("job").unwrap();
        fs::hard_link(path, sandbox.dir.join("draft-0123456789abcdef")).unwrap();
        fence(&mut sandbox.user(60002, GROUP).await, "acquire job").await;
    }
}
