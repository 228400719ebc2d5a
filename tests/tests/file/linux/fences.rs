//! Fences rise, whatever is deleted and whatever the clock does.

use std::fs;

use lock_core::{Fence, Lease, LockError, Loss};
use lock_tests::child::Child;

use super::support::*;

#[tokio::test]
async fn fences_rise_as_lockers_take_turns_and_files_are_deleted() {
    let sandbox = Sandbox::new();
    let mut lockers = [sandbox.locker().await, sandbox.locker().await];
    let (mut random, mut last) = (fastrand::Rng::with_seed(7), [0; 2]);
    for _ in 0..1500 {
        let (locker, index) = (random.usize(..2), random.usize(..2));
        let name = ["a", "b"][index];
        let path = lockers[locker].lock_path(name).unwrap();
        // What a step deletes may be gone already.
        let _ = match random.u32(..60) {
            0 => fs::remove_dir_all(&sandbox.dir),
            1 => fs::remove_dir_all(sandbox.dir.join("ledger")),
            2 => fs::rename(&sandbox.dir, sandbox.root.join(random.u64(..).to_string())),
            3 => fs::remove_file(sandbox.ledger_file()),
            4..8 => fs::remove_file(path),
            // As a shell's `>` does, and a script that leaves its process id.
            8..12 => fs::write(path, ["", "4711\n"][random.usize(..2)]),
            12 => {
                lockers[locker] = sandbox.locker().await;
                Ok(())
            }
            _ => Ok(()),
        };
        let first = cycle(&lockers[locker], name, 1).await;
        assert!(first > last[index], "{first} came after {}", last[index]);
        last[index] = cycle(&lockers[locker], name, random.usize(1..30)).await;
        assert!(last[index] > first);
        // So that the next step finds a ledger.
        cycle(&lockers[locker], &format!("new:{first}"), 1).await;
    }
}

#[tokio::test]
async fn a_holder_is_told_of_a_wipe_and_the_next_fence_is_higher() {
    let sandbox = Sandbox::new();
    let (locks, mut other) = (sandbox.locker().await, sandbox.worker().await);
    cycle(&locks, "job", 100).await;
    let lease = locks.acquire("job").await.unwrap();
    other.send("acquire job").await;
    until_queued(&locks, "job", 1).await;
    fs::rename(&sandbox.dir, sandbox.root.join("wiped")).unwrap();

    assert!(other.recv().await.parse::<Fence>().unwrap() > lease.fence());
    let lost = soon(lease.lost()).await;
    assert!(matches!(lost, LockError::NotHeld { reason, .. } if reason == Loss::FileRemoved));
    assert!(locks.try_acquire("job").await.unwrap().is_none());
}

#[tokio::test]
async fn an_open_locker_follows_a_ledger_that_was_replaced() {
    let sandbox = Sandbox::new();
    let locks = sandbox.locker().await;
    cycle(&locks, "job", 1).await;
    fs::rename(sandbox.dir.join("ledger"), sandbox.root.join("old")).unwrap();
    let theirs = fence(&mut sandbox.worker().await, "cycle job 10").await;
    assert!(cycle(&locks, "job", 1).await > theirs);
}

#[tokio::test]
async fn fences_rise_with_the_clock_set_back() {
    let sandbox = Sandbox::new();
    let mut last = cycle(&sandbox.locker().await, "job", 100).await;
    sandbox.fault("clock-back", true);
    for _ in 0..3 {
        let mut worker = sandbox.faulty_worker().await;
        assert!(fence(&mut worker, "cycle job 1").await > last);
        last = fence(&mut worker, "cycle job 100").await;
        worker.kill().await;
    }

    // An open locker carries its fences over a wipe.
    let mut worker = sandbox.faulty_worker().await;
    last = fence(&mut worker, "cycle job 1").await;
    fs::remove_dir_all(&sandbox.dir).unwrap();
    assert!(fence(&mut worker, "cycle job 1").await > last);

    // With no ledger and no locker, only the clock is left, which shows that it is set back.
    fs::remove_dir_all(&sandbox.dir).unwrap();
    assert!(fence(&mut sandbox.faulty_worker().await, "cycle job 1").await < last);
}

#[tokio::test]
async fn fences_never_run_ahead_of_the_clock() {
    let sandbox = Sandbox::new();
    for round in 0..100 {
        let start = Fence::from_clock().get();
        let last = cycle(&sandbox.locker().await, "job", 1 + round * 10).await;
        assert!((start..=Fence::from_clock().get()).contains(&last));
    }
}

#[tokio::test]
async fn grants_share_their_syncs_whatever_the_clock_says() {
    for clock in ["clock-right", "clock-back"] {
        let sandbox = Sandbox::new();
        cycle(&sandbox.locker().await, "job", 1).await;
        sandbox.fault(clock, true);
        let mut worker = sandbox.faulty_worker().await;
        sandbox.fault("reported-sync", true);
        worker.send("cycle job 20000").await;
        let mut syncs = 0;
        while worker.recv().await == "sync" {
            syncs += 1;
        }
        assert!((1..50).contains(&syncs), "{clock}: {syncs} syncs");
    }
}

#[tokio::test]
async fn opening_syncs_the_directory_until_a_fence_has_been_reserved() {
    let sandbox = Sandbox::new();
    let locks = sandbox.locker().await;
    sandbox.fault("reported-sync", true);
    let first_line = async || Child::spawn(&mut sandbox.faulty_command()).recv().await;
    assert_eq!(first_line().await, "sync");
    cycle(&locks, "job", 1).await;
    assert_eq!(first_line().await, "ok");
}

#[tokio::test]
async fn a_crash_between_the_flock_and_the_record_lowers_no_fence() {
    let sandbox = Sandbox::new();
    let locks = sandbox.locker().await;
    let before = cycle(&locks, "job", 10).await;
    let mut worker = sandbox.stalled_worker("acquire job").await;
    assert!(locks.try_acquire("job").await.unwrap().is_none());
    cycle(&locks, "another", 10).await;
    worker.kill().await;
    let after = cycle(&locks, "job", 1).await;
    assert!(before < after);
    assert!(after < fence(&mut sandbox.worker().await, "acquire job").await);
}

#[tokio::test]
async fn a_grant_whose_file_is_removed_halfway_starts_again() {
    let sandbox = Sandbox::new();
    let locks = sandbox.locker().await;
    let mut worker = sandbox.stalled_worker("acquire job").await;
    fs::remove_file(locks.lock_path("job").unwrap()).unwrap();
    let lease = locks.acquire("job").await.unwrap();
    sandbox.fault("stalled-sync", false);
    assert_eq!(worker.recv_within(MOMENT).await, None);
    lease.release().await.unwrap();
    assert!(worker.recv().await.parse::<Fence>().unwrap() > lease.fence());
}
