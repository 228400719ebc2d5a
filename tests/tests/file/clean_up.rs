//! Files follow the names in use.

use std::fs;

use lock_core::Lease;

use crate::support::*;

#[tokio::test]
async fn the_files_of_killed_processes_are_swept_away() {
    for by_opening in [true, false] {
        let sandbox = Sandbox::new();
        let (locks, mut worker) = (sandbox.locker().await, sandbox.worker().await);
        let held = locks.acquire("held").await.unwrap();
        for index in 0..500 {
            fence(&mut worker, &format!("acquire theirs:{index}")).await;
        }
        tell(&mut worker, "start waiting held").await;
        until_queued(&locks, "held", 1).await;
        let mut second = sandbox.worker().await;
        tell(&mut second, "start waiting held").await;
        until_queued(&locks, "held", 2).await;
        second.kill().await;
        worker.kill().await;
        let [draft, foreign] = ["draft-0123456789abcdef", "my.lock"].map(|n| sandbox.dir.join(n));
        fs::create_dir(&draft).unwrap();
        fs::write(&foreign, "precious").unwrap();

        if by_opening {
            sandbox.locker().await;
            assert_eq!(leftovers(&sandbox).len(), 2);
        } else {
            for index in 0..1100 {
                cycle(&locks, &index.to_string(), 1).await;
            }
            assert!(entries(&sandbox.dir).len() < 100);
        }
        assert!(!draft.exists());
        assert_eq!(fs::read(foreign).unwrap(), b"precious");
        held.release().await.unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn removing_an_unused_file_does_not_make_its_name_look_held() {
    let sandbox = Sandbox::new();
    let locks = sandbox.locker().await;
    let mut random = fastrand::Rng::with_seed(5);
    // A few more names than a locker keeps open, so that some are always being removed.
    for _ in 0..if cfg!(windows) { 2000 } else { 20_000 } {
        let name = random.u32(..80).to_string();
        assert!(locks.try_acquire(&name).await.unwrap().is_some());
    }
}

#[tokio::test]
async fn a_locker_keeps_few_files_and_leaves_none() {
    let sandbox = Sandbox::new();
    let locks = sandbox.locker().await;
    for index in 0..300 {
        cycle(&locks, &index.to_string(), 1).await;
    }
    eventually(|| leftovers(&sandbox).len() <= 64).await;
    drop(locks);
    eventually(|| leftovers(&sandbox).is_empty()).await;
}
