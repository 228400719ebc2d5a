//! `lead` over the backend.

use std::future::pending;

use lock_core::{LockError, LockerExt, Result};
use tokio::sync::mpsc;

use crate::{
    Fails, Fixture, Loses,
    kit::{Kit, assert_pending, soon},
};

pub async fn lead_waits_for_the_name_and_returns_with_the_work(kit: &Kit<impl Fixture>) {
    let holder = kit.hold().await;
    let mut leader = Box::pin(kit.rival.lead(&kit.name, async |fence| {
        kit.assert_held(&kit.name).await;
        Ok::<_, LockError>(fence)
    }));
    assert_pending("lead", &mut leader).await;
    holder.release().await.unwrap();
    let fence = soon("lead", leader).await.unwrap();
    assert!(fence > holder.fence(), "the fence did not rise");
    kit.assert_freed(&kit.name).await;
}

pub async fn a_leader_that_loses_the_lock_leads_again(kit: &Kit<impl Loses>) {
    let (elected, mut terms) = mpsc::unbounded_channel();
    let leader = kit.locker.lead(&kit.name, async |fence| {
        elected.send(fence).unwrap();
        pending::<Result<()>>().await
    });
    let depose = async {
        let mut last = soon("the first term", terms.recv()).await;
        for _ in 0..2 {
            kit.fixture.lose(&kit.name).await;
            let next = soon("the next term", terms.recv()).await;
            assert!(next > last, "the fence did not rise");
            last = next;
        }
    };
    tokio::select! {
        outcome = leader => panic!("lead gave up: {outcome:?}"),
        () = depose => {}
    }
    kit.assert_freed(&kit.name).await;
}

pub async fn lead_outlasts_a_failing_backend(kit: &Kit<impl Fails>) {
    kit.fixture.fail(&kit.name).await;
    let failure = soon("acquire", kit.locker.acquire(&kit.name)).await;
    let is_transient = failure.unwrap_err().is_transient();
    kit.fixture.recover(&kit.name).await;

    kit.fixture.fail(&kit.name).await;
    let mut leader = Box::pin(kit.locker.lead(&kit.name, async |_| Ok::<_, LockError>(())));
    if is_transient {
        assert_pending("lead", &mut leader).await;
        kit.fixture.recover(&kit.name).await;
        soon("lead", leader).await.unwrap();
    } else {
        soon("lead", leader).await.unwrap_err();
        kit.fixture.recover(&kit.name).await;
    }
}
