//! Sets that are large, or that have to share a locker's room.

use std::time::Duration;

use lock_core::{KeepAlive, Leases, LockError, Locker, LockerExt};
use tokio::{
    task::{JoinSet, yield_now},
    time::{Instant, sleep, timeout},
};

use crate::{
    TTL, code, is_free,
    limited::{Limited, STALL},
};

const MILLI: Duration = Duration::from_millis(1);

fn names(prefix: impl std::fmt::Display, count: usize) -> Vec<String> {
    (0..count).map(|n| format!("{prefix}:{n:05}")).collect()
}

/// Starts all `sets` at once, holds each for `hold`, and says how long that took.
async fn serve(
    locker: &Limited,
    sets: impl IntoIterator<Item = Vec<String>>,
    hold: Duration,
) -> Duration {
    fastrand::seed(1);
    let (start, mut tasks) = (Instant::now(), JoinSet::new());
    for names in sets {
        let locker = locker.clone();
        tasks.spawn(async move {
            let set = locker.acquire_all(&names).await.unwrap();
            assert!(set.iter().is_sorted_by(|a, b| a.name() < b.name()));
            assert!(names.iter().all(|name| set.fence(name).is_some()));
            sleep(hold).await;
            set.release().await.unwrap();
        });
    }
    tasks.join_all().await;
    assert_eq!(locker.held(), 0);
    start.elapsed()
}

#[tokio::test(start_paused = true)]
async fn every_operation_polls_each_lease_a_few_times() {
    const COUNT: usize = 10_000;
    let locker = Limited::new(2 * COUNT);
    let assert_linear = |operation| {
        let each = locker.take_polls() / COUNT;
        assert!(each <= 20, "{operation} took {each} polls for each lease");
    };
    let set = locker.acquire_all(names("a", COUNT)).await.unwrap();
    assert_linear("acquire_all");
    set.extend().await.unwrap();
    assert_linear("extend");
    timeout(TTL / 2, set.lost()).await.unwrap_err();
    assert_linear("lost");
    set.release().await.unwrap();
    assert_linear("release");

    let set = locker.acquire_all(names("a", COUNT)).await.unwrap();
    locker.take_polls();
    let work = async {
        for _ in 0..100 {
            yield_now().await;
        }
        sleep(TTL / 2).await;
        Ok::<_, LockError>(())
    };
    set.run(work).await.unwrap();
    assert_linear("run");
}

#[tokio::test(start_paused = true)]
async fn a_set_beyond_the_limit_fails_at_once_and_for_good() {
    for others in [0, 5, 8] {
        let locker = Limited::new(8);
        let _others = locker.acquire_all(names("other", others)).await.unwrap();
        let start = Instant::now();
        let error = locker.acquire_all(names("a", 9)).await.unwrap_err();
        assert!(start.elapsed() < 10 * MILLI);
        assert!(matches!(error, LockError::AtCapacity { limit: 8, .. }));
        let message = error.to_string();
        assert!(
            message.contains("9 names") && message.contains("it is full"),
            "{message}"
        );
        assert!(!error.is_transient());
        assert_eq!(locker.held(), others);
    }
}

#[tokio::test(start_paused = true)]
async fn many_small_sets_take_turns_at_the_room() {
    for hold in [MILLI, 1000 * MILLI] {
        let sets = (0..2000).map(|set| names(set, 2));
        let took = serve(&Limited::new(512), sets, hold).await;
        assert!(took < 9 * (hold + 10 * MILLI), "{took:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn sets_that_fit_only_alone_take_turns() {
    for (limit, size) in [(512, 300), (8, 8), (2, 2), (1, 1)] {
        let sets = (0..3).map(|set| names(set, size));
        let took = serve(&Limited::new(limit), sets, 100 * MILLI).await;
        assert!(took < 400 * MILLI, "{size} of {limit}: {took:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn sets_that_share_names_and_room_all_finish() {
    for (seed, limit, spread) in [
        (1, 4, 6),
        (2, 8, 12),
        (3, 8, 40),
        (4, 64, 120),
        (5, 64, 500),
    ] {
        for hold in [MILLI, 100 * MILLI] {
            let mut random = fastrand::Rng::with_seed(seed);
            let sets = (0..300).map(|_| {
                let size = random.usize(1..=4);
                (0..size)
                    .map(|_| random.usize(..spread).to_string())
                    .collect()
            });
            let took = serve(&Limited::new(limit), sets, hold).await;
            assert!(took < 100 * STALL, "seed {seed}: {took:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_large_set_is_not_starved_by_single_names() {
    fastrand::seed(1);
    let (locker, mut tasks) = (Limited::new(8), JoinSet::new());
    for (task, name) in (0..).zip(names("single", 16)) {
        let locker = locker.clone();
        tasks.spawn(async move {
            loop {
                let _lease = locker.acquire(&name).await.unwrap();
                sleep((700 + 37 * task) * MILLI).await;
            }
        });
    }
    yield_now().await;
    let set = timeout(6 * STALL, locker.acquire_all(names("a", 8))).await;
    assert_eq!(set.unwrap().unwrap().len(), 8);
}

#[tokio::test(start_paused = true)]
async fn a_set_gives_up_on_room_that_never_comes() {
    let locker = Limited::new(4);
    let _others = locker.acquire_all(names("other", 3)).await.unwrap();
    let outcome = timeout(3 * STALL, locker.acquire_all(["a", "b"])).await;
    let outcome = outcome.unwrap();
    assert!(outcome.as_ref().is_err_and(LockError::is_transient));
    assert_eq!((code(outcome), locker.held()), ("LOCK_AT_CAPACITY", 3));
}

#[tokio::test(start_paused = true)]
async fn a_set_that_waited_for_room_lets_go_of_names_beyond_a_busy_one() {
    let locker = Limited::new(4);
    let others = locker.acquire_all(names("other", 4)).await.unwrap();
    let busy = KeepAlive::start(locker.hold_elsewhere("b").await);
    let mut set = Box::pin(locker.acquire_all(["a", "b", "c"]));
    timeout(100 * MILLI, &mut set).await.unwrap_err();
    drop(others);
    timeout(3 * TTL, &mut set).await.unwrap_err();
    assert!(!is_free(&locker, "a").await && is_free(&locker, "c").await);
    drop(busy);
    assert_eq!(set.await.unwrap().len(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_set_can_be_dropped_while_it_waits_for_room() {
    for wait in [1, 2, 3, 30, 60, 1000] {
        let locker = Limited::new(4);
        let others = locker.acquire_all(names("other", 2)).await.unwrap();
        let set = timeout(wait * MILLI, locker.acquire_all(["a", "b", "c"]));
        set.await.unwrap_err();
        assert_eq!(locker.held(), 2);
        drop(others);
        for name in ["a", "b", "c"] {
            assert!(is_free(&locker, name).await);
        }
    }
}
