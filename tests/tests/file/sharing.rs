//! Who may use a directory.

use std::{
    fs,
    os::unix::fs::{MetadataExt, chown},
};

use lock_file::FileLocker;
use lock_tests::child::Child;

use crate::support::*;

const GROUP: u32 = 60000;

/// A worker whose own group is not the shared one.
async fn member(site: &Site, user: u32) -> Child {
    opened(
        site.command()
            .args([user, user, GROUP].map(|id| id.to_string())),
    )
    .await
}

#[tokio::test]
async fn a_new_directory_is_private() {
    let site = Site::new();
    let mut worker = site.worker().await;
    fence(&mut worker, "acquire job").await;
    for path in entries(&site.dir).into_iter().chain([site.dir]) {
        assert_eq!(fs::metadata(&path).unwrap().mode() & 0o077, 0, "{path:?}");
    }
}

#[tokio::test]
async fn files_in_a_group_writable_directory_are_the_groups_despite_the_umask() {
    let site = Site::new();
    fs::create_dir(&site.dir).unwrap();
    chmod(&site.dir, 0o775);
    let mut worker = site.worker().await;
    fence(&mut worker, "acquire job").await;
    let modes = entries(&site.dir).into_iter();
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
        let site = Site::new();
        fs::create_dir(&site.dir).unwrap();
        for (dir, mode) in [(&site.root, 0o775), (&site.dir, mode)] {
            chown(dir, None, Some(GROUP)).unwrap();
            chmod(dir, mode);
        }
        let (mut one, mut other) = tokio::join!(member(&site, 60001), member(&site, 60002));
        let (locks, mut last) = (site.locker().await, 0);
        for round in 0..6 {
            if round == 3 {
                fs::remove_dir_all(&site.dir).unwrap();
            }
            let held = fence(&mut one, "acquire job").await;
            assert!(held > last);
            assert_eq!(other.ask("try job").await, "busy");
            other.send("cycle job 10").await;
            until_in_line(&locks, "job").await;
            tell(&mut one, "release job").await;
            last = other.recv().await.parse().unwrap();
            assert!(last > held);
            (one, other) = (other, one);
        }
        let stranger = Child::spawn(site.command().args(["60003"; 3])).recv().await;
        assert_error(&stranger, MISCONFIGURED, &site.dir, "Permission denied");
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_directory_that_a_stranger_made_is_refused_as_root() {
    let site = Site::new();
    fs::create_dir(&site.dir).unwrap();
    chown(&site.dir, Some(60003), Some(60003)).unwrap();
    for (parent, mode) in [(0o755, 0o755), (0o1777, 0o770)] {
        chmod(&site.root, parent);
        chmod(&site.dir, mode);
        let outcome = FileLocker::open(&site.dir).await;
        assert_error(&shown(outcome), MISCONFIGURED, &site.dir, "user 60003");
    }
}
