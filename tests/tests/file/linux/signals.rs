//! Processes that are stopped, or that fork.

use std::time::Duration;

use lock_core::{Lease, LockerExt};
use rustix::process::{Pid, Signal, kill_process};
use tokio::time::{sleep, timeout};

use super::support::*;

#[tokio::test]
async fn a_stopped_holder_keeps_its_lock_and_a_killed_one_frees_it_at_once() {
    let sandbox = Sandbox::new();
    let (locks, mut holder) = (sandbox.locker().await, sandbox.worker().await);
    let held = fence(&mut holder, "acquire job").await;
    holder.stop();
    assert!(timeout(MOMENT, locks.acquire("job")).await.is_err());
    assert!(locks.try_acquire("job").await.unwrap().is_none());
    holder.kill().await;
    let lease = locks.try_acquire("job").await.unwrap().unwrap();
    assert!(lease.fence().get() > held);
}

#[tokio::test]
async fn a_stopped_or_killed_waiter_blocks_nobody() {
    for way in ["acquire", "try", "short waits", "kill"] {
        let sandbox = Sandbox::new();
        let (locks, mut waiter) = (sandbox.locker().await, sandbox.worker().await);
        let lease = locks.acquire("job").await.unwrap();
        tell(&mut waiter, "start waiting job").await;
        until_queued(&locks, "job", 1).await;
        waiter.stop();
        drop(lease);
        match way {
            "try" => assert!(locks.try_acquire("job").await.unwrap().is_some()),
            "short waits" => {
                let wait = Duration::from_millis(10);
                soon(async { while locks.acquire_timeout("job", wait).await.is_err() {} }).await;
            }
            "kill" => waiter.kill().await,
            _ => {}
        }
        cycle(&locks, "job", 1).await;
        let marker = locks.lock_path("job").unwrap().with_extension("next");
        assert!(!marker.exists(), "{way}: later grants would be slow too");
    }
}

#[tokio::test]
async fn a_process_stopped_at_any_point_holds_up_no_other_name() {
    let sandbox = Sandbox::new();
    let mut worker = sandbox.worker().await;
    tell(&mut worker, "start churning").await;
    let mut last = 0;
    for _ in 0..100 {
        sleep(Duration::from_millis(1)).await;
        worker.stop();
        let next = cycle(&soon(sandbox.locker()).await, "job", 1).await;
        assert!(next > last);
        last = next;
        worker.resume();
    }
    tell(&mut worker, "abort").await;
}

#[tokio::test]
async fn a_holder_that_comes_straight_back_lets_a_waiter_go_first() {
    let sandbox = Sandbox::new();
    let (locks, mut waiter) = (sandbox.locker().await, sandbox.worker().await);
    cycle(&locks, "job", 10).await;
    let lease = locks.acquire("job").await.unwrap();
    tell(&mut waiter, "start waiting job").await;
    until_queued(&locks, "job", 1).await;
    // A waiter that cannot take the lock shows, with no race, how long it is left free.
    waiter.stop();
    drop(lease);
    let start = std::time::Instant::now();
    cycle(&locks, "job", 1).await;
    assert!(start.elapsed() >= Duration::from_millis(50));
}

#[tokio::test]
async fn a_spawned_child_does_not_keep_a_killed_holders_lock() {
    let sandbox = Sandbox::new();
    let (locks, mut holder) = (sandbox.locker().await, sandbox.worker().await);
    fence(&mut holder, "acquire job").await;
    let child = Pid::from_raw(holder.ask("spawn").await.parse().unwrap()).unwrap();
    holder.kill().await;
    // The child may still be closing descriptors in its `exec`.
    let freed = timeout(lock_tests::PATIENCE, locks.acquire("job")).await;
    kill_process(child, Signal::KILL).expect("the child was still running");
    freed.unwrap().unwrap().release().await.unwrap();
}

#[tokio::test]
async fn a_forked_child_does_not_keep_a_released_lock() {
    let sandbox = Sandbox::new();
    let (locks, mut holder) = (sandbox.locker().await, sandbox.faulty_worker().await);
    sandbox.fault("fork", true);
    fence(&mut holder, "acquire job").await;
    tokio::join!(cycle(&locks, "job", 1), async {
        until_queued(&locks, "job", 1).await;
        tell(&mut holder, "release job").await;
    });
}
