//! Waiters in different processes are served in the order of their arrival.

use lock_core::Lease;
use lock_file::FileLocker;
use lock_tests::child::Child;

use crate::support::*;

/// Starts `count` workers, each of which takes `job` once, and has each queue before the next.
pub(crate) async fn queue_up(sandbox: &Sandbox, locks: &FileLocker, count: usize) -> Vec<Child> {
    let mut waiters = Vec::new();
    for ahead in 0..count {
        let mut waiter = sandbox.worker().await;
        waiter.send("cycle job 1").await;
        until_queued(locks, "job", ahead + 1).await;
        waiters.push(waiter);
    }
    waiters
}

/// The fence that each was granted.
pub(crate) async fn served(waiters: &mut [Child]) -> Vec<u64> {
    let mut fences = Vec::new();
    for waiter in waiters {
        let reply = waiter.recv().await;
        fences.push(reply.parse::<u64>().expect(&reply));
    }
    fences
}

/// Gives the last fence.
pub(crate) async fn assert_served_in_order(waiters: &mut [Child]) -> u64 {
    let fences = served(waiters).await;
    assert!(fences.is_sorted(), "{fences:?}");
    *fences.last().unwrap()
}

#[tokio::test]
async fn eight_processes_are_served_in_order_and_leave_nothing() {
    let sandbox = Sandbox::new();
    let locks = sandbox.locker().await;
    let lease = locks.acquire("job").await.unwrap();
    let mut waiters = queue_up(&sandbox, &locks, 8).await;
    lease.release().await.unwrap();
    // Coming straight back, the holder goes behind them all.
    let again = cycle(&locks, "job", 1).await;
    assert!(assert_served_in_order(&mut waiters).await < again);
    for mut waiter in waiters {
        assert!(waiter.finish().await.success());
    }
    drop((lease, locks));
    let left = leftovers(&sandbox);
    assert!(left.is_empty(), "{left:?}");
}

#[tokio::test]
async fn killed_waiters_leave_the_rest_in_order() {
    let sandbox = Sandbox::new();
    let locks = sandbox.locker().await;
    let lease = locks.acquire("job").await.unwrap();
    let mut waiters = queue_up(&sandbox, &locks, 7).await;
    for killed in [4, 3, 0] {
        waiters.remove(killed).kill().await;
    }
    until_queued(&locks, "job", 4).await;
    drop(lease);
    assert_served_in_order(&mut waiters).await;
}

#[tokio::test]
async fn a_cancelled_waiter_gives_up_its_place_wherever_it_is() {
    for cancelled in 0..3 {
        let sandbox = Sandbox::new();
        let locks = sandbox.locker().await;
        let lease = locks.acquire("job").await.unwrap();
        let mut waiters = Vec::new();
        for ahead in 0..3 {
            waiters.push(sandbox.worker().await);
            let command = ["cycle job 1", "start waiting job"][usize::from(ahead == cancelled)];
            waiters[ahead].send(command).await;
            until_queued(&locks, "job", ahead + 1).await;
        }
        let mut leaver = waiters.remove(cancelled);
        assert_eq!(leaver.recv().await, "ok");
        tell(&mut leaver, "abort").await;
        until_queued(&locks, "job", 2).await;
        drop(lease);
        assert_served_in_order(&mut waiters).await;
    }
}

#[tokio::test]
async fn try_acquire_does_not_pass_waiting_processes() {
    let sandbox = Sandbox::new();
    let locks = sandbox.locker().await;
    let lease = locks.acquire("job").await.unwrap();
    let mut waiters = queue_up(&sandbox, &locks, 4).await;
    drop(lease);
    let tried = soon(take_by_trying(&locks, "job")).await;
    assert!(assert_served_in_order(&mut waiters).await < tried.fence().get());
}

/// A waiter whose future is not polled is as good as stopped.
#[tokio::test]
async fn waiters_that_do_not_move_are_passed_and_served_when_they_do() {
    let sandbox = Sandbox::new();
    let locks = sandbox.locker().await;
    let lease = locks.acquire("job").await.unwrap();
    let mut idle = Vec::new();
    for ahead in 0..2 {
        let locker = sandbox.locker().await;
        let mut wait = Box::pin(async move { cycle(&locker, "job", 1).await });
        tokio::select! {
            _ = &mut wait => panic!("a held name was granted"),
            () = until_queued(&locks, "job", ahead + 1) => idle.push(wait),
        }
    }
    let mut waiters = Vec::new();
    for ahead in 2..5 {
        let mut waiter = sandbox.worker().await;
        waiter.send("cycle job 1").await;
        until_queued(&locks, "job", ahead + 1).await;
        waiters.push(waiter);
    }
    drop(lease);
    // Their order rests on how soon each notices the stall, which a loaded machine decides.
    let last = served(&mut waiters).await.into_iter().max().unwrap();
    for wait in idle {
        assert!(wait.await > last);
    }
}
