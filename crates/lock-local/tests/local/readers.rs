//! Readers in numbers, and in a `NameQueue`.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use futures_util::{FutureExt, future::poll_immediate};
use lock_core::{Lease, Mode};
use lock_local::NameQueue;
use tokio::task::yield_now;

use crate::locker;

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
