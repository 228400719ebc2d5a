//! What the suite cannot ask of every backend: cost, exact timing, limits and stalled waiters.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures_util::future::{join_all, poll_immediate};
use lock_core::{Lease, Locker, MAX_NAME_BYTES, Permit, Permits};
use lock_local::LocalLocker;
use tokio::{
    task::JoinHandle,
    time::{Instant, sleep, timeout},
};

use crate::{code, limited::Limited};

const SECOND: Duration = Duration::from_secs(1);

fn lasting() -> Arc<dyn Locker> {
    Arc::new(LocalLocker::without_expiry())
}

/// Each call's are as separate as another process's.
fn permits(locker: &Arc<dyn Locker>, count: usize) -> Permits {
    Permits::new(Arc::clone(locker), "exports", count).unwrap()
}

async fn take_many(permits: &Permits, count: usize) -> Vec<Permit> {
    join_all((0..count).map(async |_| permits.acquire().await.unwrap())).await
}

async fn waiter(permits: &Permits, wait: Duration) -> JoinHandle<Permit> {
    let permits = permits.clone();
    let waiter = tokio::spawn(async move { permits.acquire().await.unwrap() });
    sleep(wait).await;
    assert!(!waiter.is_finished());
    waiter
}

#[tokio::test]
async fn bad_counts_and_names_are_refused() {
    let new = |name: &str, count| Permits::new(lasting(), name, count);
    for count in [0, Permits::MAX + 1, usize::MAX] {
        assert_eq!(code(new("a", count)), "LOCK_MISCONFIGURED");
    }
    for length in [0, MAX_NAME_BYTES + 1] {
        assert_eq!(code(new(&"x".repeat(length), 1)), "LOCK_NAME_REJECTED");
    }
    let refused = new(&"x".repeat(4065), 1).unwrap_err().to_string();
    assert!(
        refused.contains("4065") && refused.contains("4064"),
        "{refused}"
    );
    let longest = new(&"x".repeat(4064), Permits::MAX).unwrap();
    let held = take_many(&longest, Permits::MAX).await;
    assert!(
        BTreeSet::from_iter(held.iter().map(Permit::slot))
            .into_iter()
            .eq(0..Permits::MAX)
    );
    assert!(longest.try_acquire().await.unwrap().is_none());
}

#[tokio::test]
async fn names_that_resemble_each_other_are_unrelated() {
    let (locker, mut held) = (lasting(), Vec::new());
    for name in ["a", "a/0", "0/a", "queue/a", "fenced-lock/permits/0/a"] {
        let permits = Permits::new(Arc::clone(&locker), name, 1).unwrap();
        held.push(permits.try_acquire().await.unwrap().expect(name));
    }
    // Processes of different versions exclude each other by this name.
    assert_eq!(held[0].name(), "fenced-lock/permits/0/a");
}

#[tokio::test(start_paused = true)]
async fn a_free_slot_among_many_takes_few_round_trips() {
    let locker: Arc<dyn Locker> = Arc::new(Limited::new(usize::MAX >> 4));
    let (ours, mut held) = (permits(&locker, Permits::MAX), Vec::new());
    for _ in 0..Permits::MAX {
        let start = Instant::now();
        held.push(ours.acquire().await.unwrap());
        assert_eq!(start.elapsed().as_millis(), 5);
    }
    // A stranger, who knows nothing of what is taken.
    for permit in held.iter().step_by(2) {
        permit.release().await.unwrap();
    }
    let start = Instant::now();
    let _permit = permits(&locker, Permits::MAX).acquire().await.unwrap();
    assert!(start.elapsed().as_millis() <= 6);
}

#[tokio::test(start_paused = true)]
async fn any_freed_slot_is_handed_over_promptly() {
    for (count, same_permits, late) in [
        (64, false, Duration::ZERO),
        (Permits::MAX, true, Duration::ZERO),
        (Permits::MAX, false, SECOND / 10),
    ] {
        let locker = lasting();
        let (ours, theirs) = (permits(&locker, count), permits(&locker, count));
        let mut held = take_many(&ours, count).await;
        for slot in [count - 1, count / 2, 0] {
            let waiter = waiter(if same_permits { &ours } else { &theirs }, SECOND).await;
            let freed = Instant::now();
            held.retain(|permit| permit.slot() != slot);
            held.push(waiter.await.unwrap());
            assert!(
                freed.elapsed() <= late,
                "{count} slots: {:?}",
                freed.elapsed()
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn strangers_are_served_in_order_however_long_they_wait() {
    let locker = lasting();
    let mut held = take_many(&permits(&locker, 2), 2).await;
    let mut waiters = Vec::new();
    for _ in 0..6 {
        waiters.push(waiter(&permits(&locker, 2), SECOND * 3).await);
    }
    for waiter in waiters {
        drop(held.remove(0));
        held.push(timeout(SECOND, waiter).await.unwrap().unwrap());
        sleep(SECOND * 3).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_stalled_holder_of_the_queues_locks_only_delays_the_others() {
    for part in ["entry", "queue"] {
        let (locker, name) = (lasting(), format!("fenced-lock/permits/{part}/exports"));
        let _stalled = locker.acquire(&name).await.unwrap();
        let permits = permits(&locker, 2);
        let tried = timeout(SECOND * 3, permits.try_acquire()).await;
        assert!(tried.unwrap().unwrap().is_none());
        let _held = timeout(SECOND * 5, take_many(&permits, 2)).await.unwrap();
        assert!(timeout(SECOND * 60, permits.acquire()).await.is_err());
    }
}

#[tokio::test(start_paused = true)]
async fn a_small_locker_finds_the_last_slot_and_reports_when_it_is_full() {
    let limited = Limited::new(4);
    let locker: Arc<dyn Locker> = Arc::new(limited.clone());
    let permits = permits(&locker, 40);
    let name = |slot| format!("fenced-lock/permits/{slot}/exports");
    let _others =
        join_all((0..37).map(async |slot| limited.hold_elsewhere(&name(slot)).await)).await;
    let mut held = Vec::new();
    for _ in 0..2 {
        held.push(permits.try_acquire().await.unwrap().unwrap());
    }
    assert_eq!(code(permits.try_acquire().await), "LOCK_AT_CAPACITY");
    // A waiter needs room for one lock less than a try does.
    held.push(permits.acquire().await.unwrap());
    assert_eq!(limited.held(), 3);
}

#[tokio::test(start_paused = true)]
async fn waiters_that_give_up_leave_no_lock() {
    let limited = Limited::new(100);
    let permits = permits(&(Arc::new(limited.clone()) as _), 2);
    let held = take_many(&permits, 2).await;
    for millis in 0..12 {
        let mut waiters = Box::pin(take_many(&permits, 3));
        assert!(poll_immediate(&mut waiters).await.is_none());
        assert!(timeout(SECOND / 1000 * millis, waiters).await.is_err());
        assert_eq!(limited.held(), held.len());
    }
}
