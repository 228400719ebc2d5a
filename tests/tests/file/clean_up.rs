//! Files and descriptors follow the names in use.

use std::fs;

use lock_core::Lease;

use crate::support::*;

fn descriptors_in(site: &Site) -> usize {
    let targets = entries("/proc/self/fd".as_ref()).into_iter();
    let targets = targets.filter_map(|fd| fs::read_link(fd).ok());
    targets.filter(|path| path.starts_with(&site.dir)).count()
}

#[tokio::test]
async fn a_hundred_thousand_names_leave_few_files_and_descriptors() {
    let site = Site::new();
    let locks = site.locker().await;
    for index in 0..100_000 {
        cycle(&locks, &index.to_string(), 1).await;
        if index % 997 == 0 {
            eventually(|| descriptors_in(&site) <= 64 && entries(&site.dir).len() <= 64).await;
        }
    }
    drop(locks);
    eventually(|| descriptors_in(&site) == 0).await;
    assert_eq!(entries(&site.dir), [site.dir.join("ledger")]);
}

#[tokio::test]
async fn many_leases_that_end_together_leave_64_descriptors_at_most() {
    let site = Site::new();
    let (locks, mut leases) = (site.locker().await, Vec::new());
    for index in 0..200 {
        leases.push(locks.acquire(&index.to_string()).await.unwrap());
    }
    assert!(descriptors_in(&site) >= 200);
    drop(leases);
    assert!(descriptors_in(&site) <= 64);
}

#[tokio::test]
async fn the_files_of_killed_processes_are_swept_away() {
    for by_opening in [true, false] {
        let site = Site::new();
        let (locks, mut worker) = (site.locker().await, site.worker().await);
        let held = locks.acquire("held").await.unwrap();
        for index in 0..500 {
            fence(&mut worker, &format!("acquire theirs:{index}")).await;
        }
        tell(&mut worker, "start waiting held").await;
        until_in_line(&locks, "held").await;
        worker.kill().await;
        let [draft, foreign] = ["draft-0123456789abcdef", "my.lock"].map(|n| site.dir.join(n));
        fs::create_dir(&draft).unwrap();
        fs::write(&foreign, "precious").unwrap();

        if by_opening {
            site.locker().await;
            assert_eq!(entries(&site.dir).len(), 3);
        } else {
            for index in 0..1100 {
                cycle(&locks, &index.to_string(), 1).await;
            }
            assert!(entries(&site.dir).len() < 100);
        }
        assert!(!draft.exists());
        assert_eq!(fs::read(foreign).unwrap(), b"precious");
        held.release().await.unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn removing_an_unused_file_does_not_make_its_name_look_held() {
    let site = Site::new();
    let locks = site.locker().await;
    let mut random = fastrand::Rng::with_seed(5);
    // A few more names than a locker keeps open, so that some are always being removed.
    for _ in 0..20_000 {
        let name = random.u32(..80).to_string();
        assert!(locks.try_acquire(&name).await.unwrap().is_some());
    }
}
