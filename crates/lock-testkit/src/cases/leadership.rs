//! `lead` over the backend.

use std::future::pending;

use async_trait::async_trait;
use lock_core::{Lease, LockError, Locker, LockerExt, Result};
use tokio::sync::{Notify, mpsc};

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

/// Holds a failure back until the case has undone its cause: a fixture spoils only one attempt.
struct Recovering<'a> {
    locker: &'a dyn Locker,
    failed: Notify,
    recovered: Notify,
}

#[async_trait]
impl Locker for Recovering<'_> {
    async fn acquire(&self, name: &str) -> Result<Box<dyn Lease>> {
        let lease = self.locker.acquire(name).await;
        if lease.is_err() {
            self.failed.notify_one();
            self.recovered.notified().await;
        }
        lease
    }

    async fn try_acquire(&self, name: &str) -> Result<Option<Box<dyn Lease>>> {
        self.locker.try_acquire(name).await
    }
}

pub async fn lead_outlasts_a_failing_backend(kit: &Kit<impl Fails>) {
    let locker = Recovering {
        locker: &*kit.locker,
        failed: Notify::new(),
        recovered: Notify::new(),
    };
    kit.fixture.fail(&kit.name).await;
    let leader = locker.lead(&kit.name, async |_| Ok::<_, LockError>(()));
    let (outcome, ()) = tokio::join!(soon("lead", leader), async {
        soon("the failure", locker.failed.notified()).await;
        kit.fixture.recover(&kit.name).await;
        locker.recovered.notify_one();
    });
    // A backend may know that its failure is a lasting one.
    let gave_up = outcome.as_ref().is_err_and(LockError::is_transient);
    assert!(!gave_up, "lead gave up: {outcome:?}");
    kit.assert_freed(&kit.name).await;
}
