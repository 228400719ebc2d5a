//! What wakes a waiter, and what does not.

use std::{
    fs,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use futures_util::future::try_join_all;
use lock_core::Lease;
use lock_tests::child::Child;
use tokio::time::{sleep, timeout};

use super::support::*;
use crate::order::{assert_served_in_order, queue_up, served};

/// How often the threads of a process have gone to sleep.
fn sleeps(process: &Child) -> u64 {
    let threads = entries(format!("/proc/{}/task", process.id()).as_ref());
    let statuses = threads
        .iter()
        .flat_map(|t| fs::read_to_string(t.join("status")));
    let count = |status: String| {
        let mut lines = status.lines();
        let count = lines.find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"));
        count.unwrap().trim().parse::<u64>().unwrap()
    };
    statuses.map(count).sum()
}

#[tokio::test]
async fn waiters_behind_a_long_hold_seldom_wake() {
    let sandbox = Sandbox::new();
    let locks = sandbox.locker().await;
    let _lease = locks.acquire("job").await.unwrap();
    let waiters = queue_up(&sandbox, &locks, 3).await;
    sleep(MOMENT * 2).await;
    let (start, before) = (
        std::time::Instant::now(),
        waiters.iter().map(sleeps).sum::<u64>(),
    );
    sleep(Duration::from_secs(2)).await;
    let woken = waiters.iter().map(sleeps).sum::<u64>() - before;
    let each_second = woken as f64 / 3.0 / start.elapsed().as_secs_f64();
    // One look wakes several of a runtime's threads.
    assert!(each_second < 40.0, "{each_second} times a second");
}

#[tokio::test]
async fn stopped_waiters_are_passed_and_keep_their_places() {
    for stopped in [&[0][..], &[1], &[0, 1, 3]] {
        let sandbox = Sandbox::new();
        let locks = sandbox.locker().await;
        let lease = locks.acquire("job").await.unwrap();
        let mut waiters = queue_up(&sandbox, &locks, 6).await;
        // So that none is stopped in the middle of a step.
        sleep(MOMENT).await;
        let stopped: Vec<_> = stopped.iter().rev().map(|at| waiters.remove(*at)).collect();
        stopped.iter().for_each(Child::stop);
        drop(lease);
        served(&mut waiters).await;

        let lease = locks.acquire("job").await.unwrap();
        let mut latecomer = queue_up(&sandbox, &locks, 2).await;
        let mut order = vec![latecomer.remove(0)];
        stopped.iter().for_each(Child::resume);
        until_queued(&locks, "job", 2 + stopped.len()).await;
        drop(lease);
        order.extend(stopped.into_iter().last());
        assert_served_in_order(&mut order).await;
        assert_served_in_order(&mut latecomer).await;
    }
}

#[tokio::test]
async fn a_release_wakes_a_waiter_before_its_next_poll() {
    let sandbox = Sandbox::new();
    let (locks, mut holder) = (
        sandbox.locker_that_never_polls().await,
        sandbox.worker().await,
    );
    fence(&mut holder, "acquire job").await;
    tokio::join!(cycle(&locks, "job", 1), async {
        until_queued(&locks, "job", 1).await;
        sleep(MOMENT).await;
        tell(&mut holder, "release job").await;
    });
}

#[tokio::test]
async fn a_holders_death_wakes_each_waiter_before_its_next_poll() {
    let sandbox = Sandbox::new();
    let (locks, mut holder) = (sandbox.locker().await, sandbox.worker().await);
    fence(&mut holder, "acquire job").await;
    let mut waits = Vec::new();
    for ahead in 0..4 {
        let patient = sandbox.locker_that_never_polls().await;
        waits.push(tokio::spawn(async move { cycle(&patient, "job", 1).await }));
        until_queued(&locks, "job", ahead + 1).await;
    }
    holder.kill().await;
    let fences = try_join_all(waits).await.unwrap();
    assert!(fences.is_sorted(), "{fences:?}");
}

/// Nobody polls, so a wake-up that is lost leaves its waiter asleep for good.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn no_wake_up_is_lost_among_waits_tries_and_cancellations() {
    for (mode, with_readers) in [(0o700, false), (0o770, false), (0o700, true), (0o770, true)] {
        let sandbox = Sandbox::new();
        fs::create_dir(&sandbox.dir).unwrap();
        chmod(&sandbox.dir, mode);
        let (mut lockers, last) = (Vec::new(), Arc::new(AtomicU64::new(0)));
        for _ in 0..6 {
            lockers.push(sandbox.locker_that_never_polls().await);
        }
        let mut random = fastrand::Rng::with_seed(11);
        for _ in 0..150 {
            let calls = lockers.iter().map(|locks| {
                let (locks, last, mut random) = (locks.clone(), Arc::clone(&last), random.fork());
                tokio::spawn(async move {
                    for _ in 0..random.usize(..3) {
                        let patience = Duration::from_micros(random.u64(..2000));
                        let reads = with_readers && random.bool();
                        let wait = async {
                            match reads {
                                true => locks.acquire_shared("job").await,
                                false => locks.acquire("job").await,
                            }
                        };
                        let lease = match random.u32(..4) {
                            0 if reads => locks.try_acquire_shared("job").await.unwrap(),
                            0 => locks.try_acquire("job").await.unwrap(),
                            1 => timeout(patience, wait).await.ok().map(Result::unwrap),
                            _ => Some(soon(wait).await.unwrap()),
                        };
                        let Some(lease) = lease else { continue };
                        let fence = lease.fence().get();
                        let written = last.load(SeqCst);
                        assert!(written < fence);
                        let written = if reads { written } else { fence };
                        last.store(written, SeqCst);
                        if random.u32(..4) == 0 {
                            sleep(Duration::from_millis(1)).await;
                        }
                        assert_eq!(last.load(SeqCst), written, "a writer was not alone");
                    }
                })
            });
            try_join_all(calls).await.unwrap();
        }
        cycle(&lockers[0], "job", 1).await;
        drop(lockers);
        eventually(|| leftovers(&sandbox).is_empty()).await;
    }
}
