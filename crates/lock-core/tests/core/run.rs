use std::{future::pending, rc::Rc, sync::Arc};

use futures_util::FutureExt;
use lock_core::{KeepAlive, Lease, Leases, LockError, Locker, LockerExt, Result};
use tokio::{
    task::{coop::consume_budget, yield_now},
    time::{advance, sleep},
};

use crate::{
    TTL, code, is_free, locker,
    mock::{Fault, Faulty},
};

async fn never() -> Result<()> {
    panic!("the work started")
}

#[tokio::test(start_paused = true)]
async fn a_set_is_renewed_and_then_released() {
    let locker = locker();
    let set = locker.acquire_all(["a", "b"]).await.unwrap();
    let held = set.run(async {
        sleep(TTL * 10).await;
        Ok::<_, LockError>(!is_free(&locker, "a").await && !is_free(&locker, "b").await)
    });
    assert!(held.await.unwrap());
    assert!(is_free(&locker, "a").await && is_free(&locker, "b").await);
}

#[tokio::test(start_paused = true)]
async fn work_does_not_start_on_a_lease_that_is_over() {
    let locker = locker();
    let expired = locker.acquire("a").await.unwrap();
    advance(TTL).await;
    assert_eq!(code(expired.run(never()).await), "LOCK_NOT_HELD");

    let set = locker.acquire_all(["a", "b"]).await.unwrap();
    set.iter().last().unwrap().release().await.unwrap();
    // A spent budget must not hide the loss.
    while consume_budget().now_or_never().is_some() {}
    assert_eq!(code(set.run(never()).await), "LOCK_NOT_HELD");
    assert!(is_free(&locker, "a").await);
}

#[tokio::test(start_paused = true)]
async fn losing_one_lease_drops_the_work_and_frees_the_rest() {
    let locker = locker();
    let set = locker.acquire_all(["a", "b"]).await.unwrap();
    let outcome = set.run(async {
        yield_now().await;
        set.iter().next().unwrap().release().await?;
        pending::<Result<()>>().await
    });
    assert_eq!(code(outcome.await), "LOCK_NOT_HELD");
    assert!(is_free(&locker, "b").await);
}

#[tokio::test]
async fn work_that_outlives_a_release_is_no_success() {
    let lease = locker().acquire("a").await.unwrap();
    assert_eq!(code(lease.run(lease.release()).await), "LOCK_NOT_HELD");
}

#[tokio::test]
async fn a_failed_release_of_a_set_is_no_success() {
    let locker = Faulty::new(Fault::Releases);
    let set = locker.acquire_all(["a", "b"]).await.unwrap();
    assert_eq!(code(set.run(async { Ok(()) }).await), "LOCK_BACKEND_FAILED");
}

#[tokio::test]
async fn a_cancelled_run_leaves_the_lease_with_its_owner() {
    let lease = locker().acquire("a").await.unwrap();
    assert!(lease.run(pending::<Result<()>>()).now_or_never().is_none());
    lease.extend().await.unwrap();
}

#[tokio::test]
async fn work_need_not_be_send() {
    let lease = locker().acquire("a").await.unwrap();
    let outcome = lease.run(async {
        let value = Rc::new(7);
        yield_now().await;
        Ok::<_, LockError>(*value)
    });
    assert_eq!(outcome.await.unwrap(), 7);
}

#[tokio::test(flavor = "multi_thread")]
async fn every_kind_of_lease_runs_in_a_spawned_task() {
    async fn count(leases: &(impl Leases + ?Sized)) -> Result<usize> {
        yield_now().await;
        Ok(leases.leases().count())
    }

    async fn generic(leases: &(impl Leases + ?Sized)) -> Result<usize> {
        leases.run(count(leases)).await
    }

    let task = tokio::spawn(async move {
        let local = locker();
        let locker: &dyn Locker = &local;
        let unboxed = local.acquire("a").await?;
        let mut total = unboxed.run(count(&unboxed)).await?;
        let boxed = locker.acquire("a").await?;
        total += boxed.run(async { count(&boxed).await }).await?;
        let boxed = locker.acquire("a").await?;
        total += (*boxed).run(count(&*boxed)).await?;
        let shared: Arc<dyn Lease> = locker.acquire("a").await?.into();
        total += shared.run(count(&shared)).await?;
        let kept = KeepAlive::start(locker.acquire("a").await?);
        total += kept.run(count(&kept)).await?;
        let set = locker.acquire_all(["a", "b"]).await?;
        total += set.run(count(&set)).await?;
        total += generic(&locker.acquire("a").await?).await?;
        Ok::<_, LockError>(total)
    });
    assert_eq!(task.await.unwrap().unwrap(), 8);
}
