//! What stays behind once names are out of use.

use std::time::Duration;

use crate::{
    Counts,
    kit::{Kit, cancel_at, eventually, queue, take},
};

/// More than may stay, yet few enough for a backend that limits its held locks.
fn names<F: Counts>() -> usize {
    F::IDLE_ENTRIES + 200
}

async fn assert_nothing_left<F: Counts>(kit: &Kit<F>) {
    let cleared = async || kit.fixture.entries().await <= F::IDLE_ENTRIES;
    eventually("clearing the entries", cleared).await;
}

pub async fn entries_follow_the_names_in_use<F: Counts>(kit: &Kit<F>) {
    let names = names::<F>();
    let mut leases = Vec::new();
    for index in 0..names {
        leases.push(take(&kit.locker, &kit.named(index)).await);
    }
    let counted = kit.fixture.entries().await;
    assert!(counted >= names, "{names} held names count as {counted}");
    // Half are released and kept, and half are dropped.
    leases.truncate(names / 2);
    for lease in &leases {
        lease.release().await.unwrap();
    }
    assert_nothing_left(kit).await;
}

pub async fn cancelled_and_refused_calls_leave_no_entry<F: Counts>(kit: &Kit<F>) {
    let names = names::<F>();
    for index in 0..names {
        let (name, polls) = (kit.named(index), 1 + index % 3);
        cancel_at(polls, Duration::ZERO, kit.locker.acquire(&name)).await;
        let name = kit.named(names + index);
        cancel_at(polls, Duration::ZERO, kit.locker.try_acquire(&name)).await;

        let name = kit.named(2 * names + index);
        let _holder = take(&kit.rival, &name).await;
        kit.assert_held(&name).await;
        drop(queue(&kit.locker, &name).await);
    }
    assert_nothing_left(kit).await;
}
