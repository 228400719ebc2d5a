//! Extending, releasing, watching and dropping a lease.

use std::{panic::resume_unwind, sync::Arc};

use futures_util::future::poll_immediate;
use lock_core::{Locker, Loss};
use tokio::{runtime::Builder, time::Instant};

use crate::{
    Fixture,
    kit::{Kit, MOMENT, assert_pending, loss_of, on_plain_thread, soon, take},
};

pub async fn a_released_lease_is_over(kit: &Kit<impl Fixture>) {
    let lease = kit.hold().await;
    for _ in 0..2 {
        lease.release().await.expect("release can be repeated");
        assert_eq!(loss_of(&*lease, lease.extend().await), Loss::Released);
        let loss = poll_immediate(lease.lost()).await;
        let loss = loss.expect("lost() resolves at once after release");
        assert_eq!(loss_of(&*lease, Err(loss)), Loss::Released);
    }
}

pub async fn a_released_lease_cannot_free_the_next(kit: &Kit<impl Fixture>) {
    for locker in kit.both() {
        let old = kit.hold().await;
        old.release().await.unwrap();
        let new = take(locker, &kit.name).await;
        old.release().await.unwrap();
        kit.assert_held(&kit.name).await;
        loss_of(&*old, old.extend().await);
        drop(old);
        assert_pending("the new holder's lost()", new.lost()).await;
        kit.assert_held(&kit.name).await;
        new.release().await.unwrap();
    }
}

pub async fn extend_keeps_the_lock_and_the_fence(kit: &Kit<impl Fixture>) {
    let lease = kit.hold().await;
    let fence = lease.fence();
    lease.extend().await.unwrap();
    assert_eq!(lease.fence(), fence);
    kit.assert_held(&kit.name).await;
    lease.release().await.unwrap();
}

pub async fn the_deadline_is_as_declared<F: Fixture>(kit: &Kit<F>) {
    let lease = kit.hold().await;
    assert_eq!(lease.deadliner().is_some(), F::HAS_DEADLINE);
    let deadline = || lease.deadliner().map(|lease| lease.deadline());
    let first = deadline();
    assert!(first.is_none_or(|first| first > Instant::now()));
    tokio::time::sleep(MOMENT).await;
    lease.extend().await.unwrap();
    assert_eq!(deadline() > first, F::HAS_DEADLINE, "extend moves it on");
}

pub async fn release_wakes_every_watcher(kit: &Kit<impl Fixture>) {
    let lease = Arc::new(kit.hold().await);
    let watchers = [Arc::clone(&lease), Arc::clone(&lease)];
    let mut watchers = watchers.map(|lease| tokio::spawn(async move { lease.lost().await }));
    for watcher in &mut watchers {
        assert_pending("lost()", watcher).await;
    }
    lease.release().await.unwrap();
    for watcher in watchers {
        let loss = soon("lost()", watcher).await.unwrap();
        assert_eq!(loss_of(&**lease, Err(loss)), Loss::Released);
    }
}

pub async fn dropping_a_lease_frees_it(kit: &Kit<impl Fixture>) {
    drop(kit.hold().await);
    kit.assert_freed(&kit.name).await;
}

pub async fn a_panic_on_another_thread_frees_the_lease(kit: &Kit<impl Fixture>) {
    let lease = kit.hold().await;
    let thread = on_plain_thread(move || {
        let _lease = lease;
        // Unwinds as a panic does, without the message.
        resume_unwind(Box::new(()))
    });
    assert!(thread.await.is_err());
    kit.assert_freed(&kit.name).await;
}

pub async fn a_lease_can_be_dropped_after_its_runtime(kit: &Kit<impl Fixture>) {
    let (fixture, name) = (Arc::clone(&kit.fixture), kit.name.clone());
    let thread = on_plain_thread(move || {
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        let locker: Arc<dyn Locker> = Arc::new(runtime.block_on(fixture.locker()));
        let lease = runtime.block_on(take(&locker, &name));
        drop(runtime);
        drop(lease);
        locker
    });
    let _locker = thread.await.expect("the drop does not panic");
    kit.assert_freed(&kit.name).await;
}

pub async fn a_lease_outlives_its_locker(kit: &Kit<impl Fixture>) {
    let locker = kit.fixture.locker().await;
    let lease = locker.acquire(&kit.name).await.unwrap();
    drop(locker);
    assert_pending("lost()", lease.lost()).await;
    kit.assert_held(&kit.name).await;
    lease.extend().await.unwrap();
    lease.release().await.unwrap();
    kit.assert_freed(&kit.name).await;
}
