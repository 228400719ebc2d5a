//! When exactly waiters get their turn.

use std::{cell::Cell, sync::Arc, task::Context, time::Duration};

use futures_util::{
    future::poll_immediate,
    task::{ArcWake, waker},
};
use lock_core::{Deadliner, Lease};
use lock_local::{LocalLease, LocalLocker, NameQueue};
use tokio::{
    task::{coop, yield_now},
    time::{Instant, advance, sleep, timeout},
};

use crate::{TTL, acquire, locker, queue};

#[tokio::test(start_paused = true)]
async fn stalled_holders_are_taken_over_one_lifetime_apart() {
    let (locker, start) = (locker(), Instant::now());
    let _first = acquire(&locker, "a").await;
    let second = tokio::spawn(queue(&locker, "a").await);
    let third = queue(&locker, "a").await.await;
    assert_eq!(start.elapsed(), TTL * 2);
    assert_eq!(second.await.unwrap().deadline(), start + TTL * 2);
    assert_eq!(third.deadline(), start + TTL * 3);
}

#[tokio::test(start_paused = true)]
async fn an_unpolled_grant_lapses_after_one_lifetime() {
    let locker = locker();
    let holder = acquire(&locker, "a").await;
    let (mut idle, eager) = (queue(&locker, "a").await, queue(&locker, "a").await);
    sleep(TTL / 2).await;
    drop(holder);
    let handed = Instant::now();
    let lease = eager.await;
    assert_eq!(handed.elapsed(), TTL);

    assert!(poll_immediate(&mut idle).await.is_none());
    drop(lease);
    assert_eq!(idle.await.deadline(), Instant::now() + TTL);
}

#[tokio::test(start_paused = true)]
async fn a_lease_is_held_until_the_nanosecond_of_its_deadline() {
    let (locker, tick) = (locker(), Duration::from_nanos(1));
    let (early, late) = (acquire(&locker, "a").await, acquire(&locker, "b").await);
    advance(TTL - tick).await;
    early.extend().await.unwrap();
    advance(tick).await;
    late.extend().await.unwrap_err();
}

#[tokio::test]
async fn a_loop_of_free_grants_lets_other_tasks_run() {
    let locker = locker();
    let other = tokio::spawn(async {});
    for _ in 0..100_000 {
        drop(locker.acquire("a").await.unwrap());
    }
    assert!(other.is_finished());
}

#[tokio::test]
async fn a_task_out_of_budget_keeps_its_place() {
    let locker = locker();
    let holder = acquire(&locker, "a").await;
    while coop::has_budget_remaining() {
        coop::consume_budget().await;
    }
    let first = queue(&locker, "a").await;
    yield_now().await;
    let mut second = queue(&locker, "a").await;
    drop(holder);
    assert!(poll_immediate(&mut second).await.is_none());
    assert!(poll_immediate(first).await.is_some());
}

#[tokio::test]
async fn a_name_queue_reports_only_a_real_wait() {
    let (queue, waits) = (NameQueue::default(), Cell::new(0));
    let enter = || Box::pin(queue.enter("a", || waits.set(waits.get() + 1)));
    let turn = enter().await.unwrap();
    assert_eq!((turn.name(), waits.get()), ("a", 0));
    let mut next = enter();
    assert!(poll_immediate(&mut next).await.is_none());
    drop(turn);
    assert!(queue.try_enter("a").unwrap().is_none());
    drop(next.await.unwrap());
    assert_eq!(waits.get(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_waiter_that_moves_to_another_task_is_woken_there() {
    let (locker, start) = (locker(), Instant::now());
    let holder = locker.acquire("a").await.unwrap();
    let waiter = tokio::spawn(queue(&locker, "a").await);
    yield_now().await;
    drop(holder);
    let _lease = timeout(TTL / 2, waiter).await.unwrap().unwrap();
    assert_eq!(start.elapsed(), Duration::ZERO);
}

#[tokio::test]
async fn a_waker_may_own_a_lease_on_the_name_that_it_waits_for() {
    struct Owns(#[expect(dead_code, reason = "only its drop matters")] LocalLease);
    impl ArcWake for Owns {
        fn wake_by_ref(_: &Arc<Self>) {}
    }

    for is_replaced in [false, true] {
        let locker = LocalLocker::without_expiry();
        let owner = waker(Arc::new(Owns(locker.acquire("a").await.unwrap())));
        let mut waiter = acquire(&locker, "a");
        assert!(
            waiter
                .as_mut()
                .poll(&mut Context::from_waker(&owner))
                .is_pending()
        );
        drop(owner);
        if is_replaced {
            assert!(poll_immediate(&mut waiter).await.is_none());
        }
        drop(waiter);
        assert!(locker.try_acquire("a").await.unwrap().is_some());
    }
}
