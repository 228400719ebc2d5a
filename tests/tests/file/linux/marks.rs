//! Marks on a disk that fails, and among several users.

use std::{
    fs,
    os::unix::fs::{MetadataExt, symlink},
};

use super::support::*;
use crate::marks::mark_dir;

const GROUP: u32 = 60000;
const SERVICE: u32 = 60001;

#[tokio::test]
async fn a_run_is_not_reported_unless_its_mark_is_synced() {
    let sandbox = Sandbox::new();
    let mut worker = sandbox.faulty_worker().await;
    fence(&mut worker, "acquire nightly-backup").await;
    tell(&mut worker, "mark nightly-backup 5").await;
    sandbox.fault("failed-sync", true);
    // The second finds the mark in place, but cannot know that it is on the disk.
    for _ in 0..2 {
        let reply = worker.ask("mark nightly-backup 7").await;
        assert_error(&reply, FAILED, &mark_dir(&sandbox), "Input/output error");
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn all_users_share_a_mark_as_root() {
    for mode in [0o700, 0o770, 0o1770] {
        let sandbox = Sandbox::with_dir(SERVICE, GROUP, mode);
        assert_eq!(sandbox.worker().await.ask("once roots").await, "ran");
        let mut service = sandbox.user(SERVICE, GROUP).await;
        assert_eq!(service.ask("once roots").await, "skipped");
        assert_eq!(service.ask("once services").await, "ran");
        assert!(service.finish().await.success());

        chmod(&sandbox.dir, mode | 0o070);
        sandbox.user(SERVICE, GROUP).await;
        let mut other = sandbox.user(60002, GROUP).await;
        for name in ["roots", "services"] {
            assert_eq!(other.ask(&format!("once {name}")).await, "skipped");
        }
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn what_is_planted_at_a_mark_is_neither_followed_nor_given_away_as_root() {
    for link in [true, false] {
        let sandbox = Sandbox::with_dir(SERVICE, GROUP, 0o770);
        let planted = mark_dir(&sandbox);
        let private = if link {
            sandbox.root.join("outside")
        } else {
            planted.clone()
        };
        fs::create_dir(&private).unwrap();
        chmod(&private, 0o700);
        let file = private.join(if link { "v1-0-0-ffb81bd3" } else { "secret" });
        fs::write(&file, "").unwrap();
        if link {
            symlink(&private, &planted).unwrap();
        }
        let reply = sandbox.worker().await.ask("once nightly-backup").await;
        assert_error(
            &reply,
            FAILED,
            &planted,
            if link { "symlink" } else { "damaged" },
        );
        let found = fs::metadata(&private).unwrap();
        assert_eq!((found.uid(), found.mode() & 0o777), (0, 0o700));
        assert_eq!(entries(&private), [file]);
    }
}
