//! Locks that are taken from a live holder.

use std::future::pending;

use lock_core::{KeepAlive, Leases, LockerExt, Loss, Result};
use tokio::sync::oneshot;

use crate::{
    Loses,
    kit::{Kit, assert_code, assert_pending, loss_of, soon, take},
};

pub async fn a_loss_is_signalled_and_final(kit: &Kit<impl Loses>) {
    let lease = kit.hold().await;
    let mut lost = lease.lost();
    assert_pending("lost()", &mut lost).await;
    kit.fixture.lose(&kit.name).await;
    let reason = loss_of(&*lease, Err(soon("lost()", lost).await));
    assert_ne!(reason, Loss::Released);
    for _ in 0..2 {
        assert_eq!(loss_of(&*lease, lease.extend().await), reason);
        assert_eq!(loss_of(&*lease, lease.release().await), reason);
    }
}

pub async fn extend_and_release_notice_a_loss(kit: &Kit<impl Loses>) {
    for extend in [true, false] {
        let old = kit.hold().await;
        kit.fixture.lose(&kit.name).await;
        let _new = take(&kit.rival, &kit.name).await;
        let outcome = if extend { old.extend() } else { old.release() };
        assert!(outcome.await.is_err(), "a lost lease reported success");
        loss_of(&*old, Err(soon("lost()", old.lost()).await));
    }
}

pub async fn a_lost_lease_cannot_disturb_the_next(kit: &Kit<impl Loses>) {
    let old = kit.hold().await;
    kit.fixture.lose(&kit.name).await;
    soon("lost()", old.lost()).await;
    let new = take(&kit.rival, &kit.name).await;
    kit.assert_powerless(old, new).await;
}

pub async fn the_locker_grants_a_lost_name_again(kit: &Kit<impl Loses>) {
    let old = kit.hold().await;
    kit.fixture.lose(&kit.name).await;
    soon("lost()", old.lost()).await;
    // The old lease still exists, and must not keep its place in the locker's queue.
    let new = kit.hold().await;
    kit.assert_powerless(old, new).await;
}

pub async fn with_lock_drops_the_work_on_a_loss(kit: &Kit<impl Loses>) {
    let (started, has_started) = oneshot::channel();
    let work = kit.locker.with_lock(&kit.name, |_| async {
        started.send(()).unwrap();
        pending::<Result<()>>().await
    });
    let (outcome, ()) = tokio::join!(soon("with_lock", work), async {
        has_started.await.unwrap();
        kit.fixture.lose(&kit.name).await;
    });
    assert_code(outcome, "LOCK_NOT_HELD");
}

pub async fn run_ends_with_the_loss_of_any_name(kit: &Kit<impl Loses>) {
    let [a, b] = ["a", "b"].map(|name| kit.named(name));
    let set = kit.locker.acquire_all([&a, &b]).await.unwrap();
    let (started, has_started) = oneshot::channel();
    let work = set.run(async {
        started.send(()).unwrap();
        pending::<Result<()>>().await
    });
    let (outcome, ()) = tokio::join!(soon("run", work), async {
        has_started.await.unwrap();
        kit.fixture.lose(&b).await;
    });
    assert_code(outcome, "LOCK_NOT_HELD");
    kit.assert_freed(&a).await;

    let again = set.run(async { panic!("the work started") });
    assert_code::<()>(soon("run", again).await, "LOCK_NOT_HELD");
}

pub async fn keep_alive_cancels_its_token_on_a_loss(kit: &Kit<impl Loses>) {
    let kept = KeepAlive::start(kit.hold().await);
    assert_pending("the token", kept.token().cancelled()).await;
    kit.fixture.lose(&kit.name).await;
    soon("the token", kept.token().cancelled()).await;
    assert_code(kept.stop().await, "LOCK_NOT_HELD");
}

pub async fn a_set_is_lost_with_any_of_its_names(kit: &Kit<impl Loses>) {
    let [a, b] = ["a", "b"].map(|name| kit.named(name));
    let set = kit.locker.acquire_all([&a, &b]).await.unwrap();
    kit.fixture.lose(&a).await;
    assert_code::<()>(Err(soon("lost()", set.lost()).await), "LOCK_NOT_HELD");
    assert_code(set.extend().await, "LOCK_NOT_HELD");
    assert_code(set.release().await, "LOCK_NOT_HELD");
    kit.assert_freed(&b).await;
}
