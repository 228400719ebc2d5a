use lock_core::{Lease, Locker, LockerExt};
use lock_local::LocalLocker;
use tokio::time::{Instant, sleep, timeout};

use crate::{
    TTL, code, is_free, locker,
    mock::{Fault, Faulty},
};

#[tokio::test]
async fn a_set_is_sorted_and_deduplicated_and_dropped_whole() {
    let locker = locker();
    let set = locker.acquire_all(["b", "a", "c", "a"]).await.unwrap();
    assert!(set.iter().map(Lease::name).eq(["a", "b", "c"]));
    assert!(set.iter().all(|l| set.fence(l.name()) == Some(l.fence())));
    assert_eq!((set.len(), set.fence("d")), (3, None));
    drop(set);
    for name in ["a", "b", "c"] {
        assert!(is_free(&locker, name).await);
    }
}

#[tokio::test(start_paused = true)]
async fn an_empty_set_is_never_lost() {
    let set = locker().acquire_all([""; 0]).await.unwrap();
    assert!(set.is_empty() && timeout(TTL * 2, set.lost()).await.is_err());
    set.release().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_bad_name_is_refused_before_any_wait() {
    let locker = LocalLocker::without_expiry();
    let _holder = locker.acquire("a").await.unwrap();
    let outcome = timeout(TTL, locker.acquire_all(["a", &"z".repeat(5_000)])).await;
    assert_eq!(code(outcome.unwrap()), "LOCK_NAME_REJECTED");
}

#[tokio::test(start_paused = true)]
async fn every_lease_has_a_full_lifetime_after_several_waits() {
    let locker = locker();
    let _b = locker.acquire("b").await.unwrap();
    let (set, _d) = tokio::join!(locker.acquire_all(["a", "b", "c", "d"]), async {
        sleep(TTL * 3 / 4).await;
        locker.acquire("d").await.unwrap()
    });
    for lease in set.unwrap().iter() {
        assert_eq!(lease.deadliner().unwrap().deadline(), Instant::now() + TTL);
    }
}

#[tokio::test(start_paused = true)]
async fn losing_an_earlier_lease_ends_the_wait() {
    let (locker, start) = (Faulty::new(Fault::ExtendsHang), Instant::now());
    let (set, _c) = tokio::join!(
        async {
            let _b = locker.acquire("b").await.unwrap();
            timeout(TTL * 2, locker.acquire_all(["a", "b", "c"]))
                .await
                .unwrap()
        },
        async {
            sleep(TTL / 2).await;
            locker.acquire("c").await.unwrap()
        },
    );
    assert!(set.unwrap_err().to_string().contains("\"a\""));
    assert_eq!(start.elapsed(), TTL);
    assert!(is_free(&locker, "a").await && is_free(&locker, "b").await);
}

#[tokio::test(start_paused = true)]
async fn a_set_that_cannot_be_confirmed_holds_nothing() {
    let locker = Faulty::new(Fault::Extends(1));
    let outcome = locker.acquire_all(["a", "b"]).await;
    assert_eq!(code(outcome), "LOCK_BACKEND_FAILED");
    assert!(is_free(&locker, "a").await && is_free(&locker, "b").await);
}

#[tokio::test(start_paused = true)]
async fn one_expired_lease_fails_the_set_but_the_others_are_served() {
    let (locker, start) = (locker(), Instant::now());
    let set = locker.acquire_all(["a", "b"]).await.unwrap();
    let b = set.iter().last().unwrap();
    sleep(TTL / 2).await;
    b.extend().await.unwrap();
    assert!(set.lost().await.to_string().contains("\"a\""));
    assert_eq!(code(set.extend().await), "LOCK_NOT_HELD");
    assert_eq!(b.deadliner().unwrap().deadline(), start + TTL * 2);
    assert_eq!(code(set.release().await), "LOCK_NOT_HELD");
    assert!(is_free(&locker, "b").await);
}

#[tokio::test(start_paused = true)]
async fn a_lease_that_expired_beside_a_slow_try_fails_the_set() {
    let locker = Faulty::new(Fault::SlowTry("b"));
    let error = locker.acquire_all(["a", "b", "c"]).await.unwrap_err();
    assert_eq!(error.code(), "LOCK_NOT_HELD");
}

#[tokio::test(start_paused = true)]
async fn names_beyond_a_busy_one_stay_free_and_all_are_taken_in_the_end() {
    let locker = locker();
    let names: Vec<_> = (100..400).map(|n| n.to_string()).collect();
    let busy = locker.acquire("200").await.unwrap();
    let mut set = std::pin::pin!(locker.acquire_all(&names));
    assert!(timeout(TTL / 2, &mut set).await.is_err());
    assert!(!is_free(&locker, "199").await && is_free(&locker, "201").await);
    drop(busy);
    assert!(set.await.unwrap().iter().map(Lease::name).eq(&names));
}
