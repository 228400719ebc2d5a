//! Readers in numbers, and in a `NameQueue`.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use futures_util::{FutureExt, future::poll_immediate};
use lock_core::{Deadliner, Inspect, Lease, Mode};
use lock_local::NameQueue;
use tokio::{
    task::yield_now,
    time::{Instant, advance},
};

use crate::{TTL, locker};

#[tokio::test(start_paused = true)]
async fn a_reader_that_leaves_wakes_only_its_own_watcher() {
    const READERS: usize = 100;

    let (locker, polls) = (locker(), Arc::new(AtomicUsize::new(0)));
    let mut watched = Vec::new();
    for _ in 0..READERS {
        let reader = Arc::new(locker.acquire_shared("a").await.unwrap());
        let (lease, polls) = (Arc::clone(&reader), Arc::clone(&polls));
        let watcher = tokio::spawn(async move {
            let mut lost = lease.lost();
            let counted = std::future::poll_fn(|cx| {
                polls.fetch_add(1, Relaxed);
                lost.poll_unpin(cx)
            });
            counted.await;
        });
        yield_now().await;
        watched.push((reader, watcher));
    }
    fastrand::Rng::with_seed(1).shuffle(&mut watched);
    let start = tokio::time::Instant::now();
    for (reader, watcher) in watched {
        reader.release().await.unwrap();
        watcher.await.unwrap();
    }
    assert!(start.elapsed().is_zero());
    assert_eq!(polls.load(Relaxed), 2 * READERS);
}

#[tokio::test]
async fn a_loop_of_readers_beside_another_lets_other_tasks_run() {
    let locker = locker();
    let _other = locker.acquire_shared("a").await.unwrap();
    let bystander = tokio::spawn(async {});
    for _ in 0..100_000 {
        if bystander.is_finished() {
            return;
        }
        drop(locker.acquire_shared("a").await.unwrap());
    }
    panic!("the loop never yielded");
}

#[tokio::test]
async fn a_name_queue_serves_readers_and_writers_in_order() {
    let queue = NameQueue::default();
    let first = queue.try_enter_as("a", Mode::Shared).unwrap().unwrap();
    let second = queue
        .enter_as("a", Mode::Shared, || panic!())
        .await
        .unwrap();
    let mut writer = queue.enter("a", || ()).boxed();
    let mut late = queue.enter_as("a", Mode::Shared, || ()).boxed();
    for turn in [first, second] {
        assert!(turn.is_shared());
        assert!(poll_immediate(&mut writer).await.is_none());
        assert!(poll_immediate(&mut late).await.is_none());
        assert!(queue.try_enter_as("a", Mode::Shared).unwrap().is_none());
    }
    let writer = writer.await.unwrap();
    assert!(!writer.is_shared() && poll_immediate(&mut late).await.is_none());
    drop(writer);
    drop(late.await.unwrap());
    assert!(queue.try_enter("a").unwrap().is_some());
}

#[tokio::test(start_paused = true)]
async fn each_of_a_crowd_of_readers_ends_at_its_own_deadline() {
    let (locker, step) = (locker(), TTL / 1000);
    let mut readers = Vec::new();
    for _ in 0..300 {
        readers.push(locker.acquire_shared("a").await.unwrap());
        advance(step).await;
    }
    // From the back, so that deadlines are no longer in the order of the grants.
    for reader in readers.iter().rev().step_by(3) {
        reader.extend().await.unwrap();
        advance(step).await;
    }
    readers.retain(|reader| !reader.fence().get().is_multiple_of(7));
    readers.sort_by_key(Deadliner::deadline);
    for (index, reader) in readers.iter().enumerate() {
        advance(reader.deadline() - Instant::now()).await;
        reader.extend().await.unwrap_err();
        let left = locker.holders("a").await.unwrap().len();
        assert_eq!(left, readers.len() - index - 1);
    }
    assert!(locker.try_acquire("a").await.unwrap().is_some());
}
