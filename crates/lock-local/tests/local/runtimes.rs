//! One locker over no runtime, or several, and the life of its reaper.

use std::{sync::LazyLock, thread, time::Duration};

use futures_util::FutureExt;
use lock_core::Lease;
use lock_local::{LocalLease, LocalLocker};
use tokio::{
    runtime::{Builder, Handle, Runtime},
    sync::oneshot,
    task::yield_now,
    time::{Instant, sleep},
};

use crate::{TTL, acquire, locker, queue};

/// Real time, since runtimes cannot share a paused clock. No test needs a lease to outlast anything.
fn brief() -> LocalLocker {
    LocalLocker::new(Duration::from_millis(20)).unwrap()
}

fn runtime() -> Runtime {
    Builder::new_current_thread().enable_time().build().unwrap()
}

/// Runs a waiter, which has to be woken by the locker: the timer only ends a failing test.
fn woken(runtime: &Runtime, waiter: impl Future<Output = LocalLease>) -> LocalLease {
    runtime.block_on(async {
        tokio::select! {
            biased;
            () = sleep(Duration::from_secs(30)) => panic!("the waiter was never woken"),
            lease = waiter => lease,
        }
    })
}

fn tasks() -> usize {
    Handle::current().metrics().num_alive_tasks()
}

#[test]
fn a_locker_works_without_a_runtime() {
    let locker = locker();
    let holder = acquire(&locker, "a").now_or_never().unwrap();
    let waiter = queue(&locker, "a").now_or_never().unwrap();
    holder.extend().now_or_never().unwrap().unwrap();
    holder.release().now_or_never().unwrap().unwrap();
    assert!(waiter.now_or_never().unwrap().fence() > holder.fence());
}

#[test]
fn a_locker_without_expiry_needs_no_timers_and_no_task() {
    let locker = LocalLocker::without_expiry();
    let runtime = Builder::new_current_thread().build().unwrap();
    runtime.block_on(async {
        let holder = acquire(&locker, "a").await;
        let waiter = queue(&locker, "a").await;
        assert!(holder.lost().now_or_never().is_none());
        assert_eq!(tasks(), 0);
        drop(holder);
        waiter.await.release().await.unwrap();
    });
}

#[test]
fn a_static_locker_serves_runtimes_in_turn() {
    static LOCKER: LazyLock<LocalLocker> = LazyLock::new(brief);

    let mut stalled = vec![acquire(&LOCKER, "a").now_or_never().unwrap()];
    stalled.extend((0..3).map(|_| woken(&runtime(), acquire(&LOCKER, "a"))));
    assert!(stalled.is_sorted_by(|a, b| a.fence() < b.fence()));
}

#[test]
fn runtimes_at_once_take_over_from_each_other() {
    let locker = brief();
    let threads = [locker.clone(), locker.clone(), locker].map(|locker| {
        thread::spawn(move || {
            let runtime = runtime();
            [(); 3].map(|()| woken(&runtime, acquire(&locker, "a")))
        })
    });
    let leases = threads.map(|thread| thread.join().unwrap());
    let mut leases: Vec<_> = leases.iter().flatten().collect();
    leases.sort_by_key(|lease| lease.fence());
    let deadline = |lease: &LocalLease| lease.deadliner().unwrap().deadline();
    let apart = |a: &&_, b: &&_| deadline(a) + Duration::from_millis(20) <= deadline(b);
    assert!(leases.is_sorted_by(apart), "two lifetimes overlap");
}

#[test]
fn an_idle_runtime_does_not_hold_up_another() {
    let (locker, idle) = (brief(), runtime());
    let stalled = idle.block_on(acquire(&locker, "a"));
    assert!(woken(&runtime(), acquire(&locker, "a")).fence() > stalled.fence());
}

#[test]
fn a_waiter_can_move_to_another_runtime() {
    let locker = LocalLocker::new(Duration::from_millis(200)).unwrap();
    // On a slow machine the name can be free again before the waiter has queued.
    let (stalled, waiter) = loop {
        let first = runtime();
        let stalled = first.block_on(acquire(&locker, "a"));
        let mut waiter = acquire(&locker, "a");
        if first.block_on(async { (&mut waiter).now_or_never().is_none() }) {
            break (stalled, waiter);
        }
    };
    assert!(woken(&runtime(), waiter).fence() > stalled.fence());
}

#[tokio::test(start_paused = true)]
async fn one_reaper_starts_with_the_first_grant_and_ends_with_its_locker() {
    let locker = locker();
    assert_eq!(tasks(), 0);
    let leases = [acquire(&locker, "a").await, acquire(&locker, "b").await];
    drop(queue(&locker, "a").await);
    yield_now().await;
    assert_eq!(tasks(), 1);

    drop(locker);
    sleep(TTL / 2).await;
    assert_eq!(tasks(), 0);
    // Expiry never depended on it.
    assert_eq!(leases[0].lost().await.code(), "LOCK_NOT_HELD");
}

#[tokio::test(start_paused = true)]
async fn the_reaper_sleeps_when_no_name_is_in_use() {
    let locker = locker();
    let holder = acquire(&locker, "a").await;
    drop((queue(&locker, "a").await, holder));
    sleep(TTL * 2).await;

    // An idle runtime moves a paused clock on to any timer that is set.
    let (start, (done, is_done)) = (Instant::now(), oneshot::channel());
    thread::spawn(move || {
        thread::sleep(Duration::from_millis(50));
        done.send(())
    });
    is_done.await.unwrap();
    assert_eq!((start.elapsed(), tasks()), (Duration::ZERO, 1));
}
