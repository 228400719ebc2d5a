//! Seeing who holds a name, and which names a locker uses.

use std::{sync::Arc, time::Duration};

use lock_core::{
    Fence, Holder, Inspect, LockError, Locker, MAX_NAME_BYTES,
    Mode::{self, Exclusive, Shared},
    SharedLocker,
};

use crate::{
    Inspects,
    kit::{Kit, assert_code, assert_pending, cancel_at, eventually, queue, soon, take},
};

/// `None` if a locker that does not hold the name cannot tell, as its fixture allows.
async fn look<F: Inspects>(kit: &Kit<F>, locker: &F::Inspector, name: &str) -> Option<Vec<Holder>> {
    match soon("holders", locker.holders(name)).await {
        Err(LockError::Unsupported { .. }) if !kit.fixture.sees_everyone() => None,
        holders => Some(holders.unwrap()),
    }
}

fn modes(holders: Vec<Holder>) -> Vec<Mode> {
    holders.iter().map(|holder| holder.mode).collect()
}

/// The fence, the mode and the number of waiters that a snapshot has for `name`.
fn in_use(locker: &impl Inspect, name: &str) -> Option<(Option<Fence>, Mode, usize)> {
    let mut found = locker.snapshot().into_iter().filter(|it| it.name == name);
    let first = found.next()?;
    assert_eq!(found.next(), None, "a name is listed twice");
    Some((first.fence, first.mode, first.waiters))
}

pub async fn a_name_has_a_holder_only_while_it_is_held(kit: &Kit<impl Inspects>) {
    let (own, other) = (kit.fixture.inspector().await, kit.fixture.inspector().await);
    assert_eq!(other.holders(&kit.name).await.unwrap(), []);
    for _ in 0..2 {
        let lease = own.acquire(&kit.name).await.unwrap();
        let holders = own.holders(&kit.name).await.unwrap();
        assert!(holders.iter().all(|it| it.fence == Some(lease.fence())));
        assert_eq!(modes(holders), [Exclusive]);
        if let Some(holders) = look(kit, &other, &kit.name).await {
            assert_eq!(modes(holders), [Exclusive]);
        }
        assert_eq!(other.holders(&kit.named("other")).await.unwrap(), []);

        lease.release().await.expect("looking leaves a lease alone");
        for locker in [&own, &other] {
            assert_eq!(look(kit, locker, &kit.name).await.unwrap_or_default(), []);
        }
    }
}

pub async fn a_waiter_is_no_holder(kit: &Kit<impl Inspects>) {
    let own = kit.fixture.inspector().await;
    let lease = own.acquire(&kit.name).await.unwrap();
    let mut waiter = queue(&kit.rival, &kit.name).await;
    for _ in 0..3 {
        assert_pending("a waiter", &mut waiter).await;
        assert_eq!(modes(own.holders(&kit.name).await.unwrap()), [Exclusive]);
    }
    lease.release().await.unwrap();
    soon("the waiter", waiter).await.release().await.unwrap();
}

pub async fn looking_never_makes_a_free_name_busy(kit: &Kit<impl Inspects>) {
    let onlooker = kit.fixture.inspector().await;
    let looking = async {
        for _ in 0..100 {
            look(kit, &onlooker, &kit.name).await;
            tokio::task::yield_now().await;
        }
    };
    let trying = async {
        loop {
            let lease = kit.locker.try_acquire(&kit.name).await.unwrap();
            lease.expect("a free name").release().await.unwrap();
            tokio::task::yield_now().await;
        }
    };
    tokio::select! { () = looking => {}, () = trying => {} }
}

pub async fn holders_keeps_the_name_rule(kit: &Kit<impl Inspects>) {
    let locker = kit.fixture.inspector().await;
    for name in ["", &"x".repeat(MAX_NAME_BYTES + 1)] {
        assert_code(locker.holders(name).await, "LOCK_NAME_REJECTED");
    }
    let name = kit.named("'; --\\\0/../é\n");
    let _lease = locker.acquire(&name).await.unwrap();
    assert_eq!(modes(locker.holders(&name).await.unwrap()), [Exclusive]);
    assert!(in_use(&locker, &name).is_some());
}

pub async fn holders_can_be_dropped_at_every_poll(kit: &Kit<impl Inspects>) {
    let locker = kit.fixture.inspector().await;
    let lease = locker.acquire(&kit.name).await.unwrap();
    for polls in 1.. {
        if cancel_at(polls, Duration::ZERO, locker.holders(&kit.name)).await {
            break;
        }
    }
    assert_eq!(modes(locker.holders(&kit.name).await.unwrap()), [Exclusive]);
    lease.release().await.unwrap();
}

pub async fn a_snapshot_follows_leases_and_waiters(kit: &Kit<impl Inspects>) {
    let own = Arc::new(kit.fixture.inspector().await);
    let locker: Arc<dyn Locker> = own.clone();
    assert_eq!(own.snapshot(), []);
    let lease = take(&locker, &kit.name).await;
    let tried = locker.try_acquire(&kit.named(2)).await.unwrap().unwrap();
    for lease in [&lease, &tried] {
        let held = (Some(lease.fence()), Exclusive, 0);
        assert_eq!(in_use(&*own, lease.name()), Some(held));
    }

    let first = queue(&locker, &kit.name).await;
    let second = queue(&locker, &kit.name).await;
    let held = |waiters| Some((Some(lease.fence()), Exclusive, waiters));
    assert_eq!(in_use(&*own, &kit.name), held(2));
    drop(second);
    assert_eq!(in_use(&*own, &kit.name), held(1));
    lease.release().await.unwrap();
    let next = soon("the waiter", first).await;
    let held = (Some(next.fence()), Exclusive, 0);
    assert_eq!(in_use(&*own, &kit.name), Some(held));

    // A lease that is over does not count, although it is kept.
    next.release().await.unwrap();
    drop(tried);
    eventually("an empty snapshot", async || own.snapshot().is_empty()).await;
}

pub async fn a_name_that_is_only_waited_for_has_no_fence(kit: &Kit<impl Inspects>) {
    let own = Arc::new(kit.fixture.inspector().await);
    let lease = kit.hold().await;
    // Where the store is the locker, the lease is its own.
    let fence = in_use(&*own, &kit.name).map(|_| lease.fence());
    let mut waiter = queue(&(own.clone() as _), &kit.name).await;
    assert_pending("a waiter", &mut waiter).await;
    assert_eq!(in_use(&*own, &kit.name), Some((fence, Exclusive, 1)));
    drop((waiter, lease));
    eventually("an empty snapshot", async || own.snapshot().is_empty()).await;
}

pub async fn readers_are_seen_until_the_last_has_gone(
    kit: &Kit<impl Inspects<Inspector: SharedLocker>>,
) {
    let own = Arc::new(kit.fixture.inspector().await);
    let other = kit.fixture.inspector().await;
    let first = own.acquire_shared(&kit.name).await.unwrap();
    let last = own.try_acquire_shared(&kit.name).await.unwrap().unwrap();
    let mut writer = queue(&(own.clone() as _), &kit.name).await;
    let highest = first.fence().max(last.fence());
    for reader in [first, last] {
        assert_pending("a writer", &mut writer).await;
        assert_eq!(in_use(&*own, &kit.name), Some((Some(highest), Shared, 1)));
        let seen = own.holders(&kit.name).await.unwrap();
        let seen_by_other = look(kit, &other, &kit.name).await;
        for holders in [seen].into_iter().chain(seen_by_other) {
            let mut modes = modes(holders);
            modes.dedup();
            assert_eq!(modes, [Shared]);
        }
        reader.release().await.unwrap();
    }
    soon("the writer", writer).await.release().await.unwrap();
    eventually("an empty snapshot", async || own.snapshot().is_empty()).await;
}
