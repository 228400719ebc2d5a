//! `Permits` over the backend, within a locker and between two.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::future::{join_all, poll_immediate, try_join_all};
use lock_core::{Fence, Lease, Permit, Permits};
use tokio::{
    task::{JoinHandle, yield_now},
    time::sleep,
};

use crate::{
    Expires, Fixture, Loses,
    kit::{Kit, MOMENT, cancel_at, eventually, loss_of, soon},
};

fn permits<F>(kit: &Kit<F>, count: usize) -> [Permits; 2] {
    let permits = |locker: &Arc<_>| Permits::new(Arc::clone(locker), &kit.name, count).unwrap();
    kit.both().map(permits)
}

async fn take(permits: &Permits) -> Permit {
    soon("acquire", permits.acquire()).await.unwrap()
}

async fn take_many(permits: &Permits, count: usize) -> Vec<Permit> {
    join_all((0..count).map(|_| take(permits))).await
}

/// An `acquire` that was first polled now, and is still waiting a moment later.
async fn waiter(permits: &Permits) -> JoinHandle<Permit> {
    let permits = permits.clone();
    let mut waiter = Box::pin(async move { permits.acquire().await.unwrap() });
    assert!(poll_immediate(&mut waiter).await.is_none(), "one too many");
    let waiter = tokio::spawn(waiter);
    sleep(MOMENT).await;
    assert!(!waiter.is_finished(), "one too many");
    waiter
}

/// Clean-up may run in the background, so this allows it time.
async fn assert_all_free(permits: &Permits, count: usize) {
    let are_free = async || {
        let tries = (0..count).map(|_| permits.try_acquire());
        let held = Vec::from_iter(try_join_all(tries).await.unwrap().into_iter().flatten());
        try_join_all(held.iter().map(Lease::release)).await.unwrap();
        held.len() == count
    };
    eventually("freeing every slot", are_free).await;
}

pub async fn permits_that_are_tried_together_each_get_a_slot(kit: &Kit<impl Fixture>) {
    let both = permits(kit, 4);
    let _unrelated = kit.hold().await;
    let tries = both.iter().cycle().take(6).map(Permits::try_acquire);
    let tried = soon("try_acquire", try_join_all(tries)).await.unwrap();
    let mut slots: Vec<_> = tried.iter().flatten().map(Permit::slot).collect();
    slots.sort_unstable();
    assert_eq!(slots, [0, 1, 2, 3]);
}

pub async fn permits_never_overlap_and_each_slots_fence_rises(kit: &Kit<impl Fixture>) {
    let both = permits(kit, 3);
    // For each slot, whether it is in use, and its last fence.
    let slots = Arc::new(Mutex::new([(false, None::<Fence>); 3]));
    let tasks = both.iter().cycle().take(8).map(|permits| {
        let (permits, slots) = (permits.clone(), Arc::clone(&slots));
        tokio::spawn(async move {
            for round in 0..6 {
                let permit = permits.acquire().await.unwrap();
                let (slot, fence) = (permit.slot(), Some(permit.fence()));
                let (in_use, last) =
                    std::mem::replace(&mut slots.lock().unwrap()[slot], (true, fence));
                assert!(!in_use, "a slot was granted twice");
                assert!(fence > last, "the fence did not rise");
                yield_now().await;
                slots.lock().unwrap()[slot].0 = false;
                if round % 2 == 0 {
                    permit.release().await.unwrap();
                }
            }
        })
    });
    try_join_all(tasks).await.unwrap();
    assert_all_free(&both[0], 3).await;
}

pub async fn whichever_slot_is_freed_goes_to_the_waiter(kit: &Kit<impl Fixture>) {
    let both = permits(kit, 4);
    let mut held = take_many(&both[0], 4).await;
    for (index, permits) in (0..4).zip(both.iter().cycle()) {
        let waiter = waiter(permits).await;
        held[index].release().await.unwrap();
        let next = soon("the waiter", waiter).await.unwrap();
        assert_eq!(next.slot(), held[index].slot());
        held[index] = next;
    }
}

pub async fn permits_are_served_in_order(kit: &Kit<impl Fixture>) {
    let [permits, _] = permits(kit, 2);
    let mut held = take_many(&permits, 2).await;
    let mut waiters = Vec::new();
    for _ in 0..5 {
        waiters.push(waiter(&permits).await);
    }
    for waiter in waiters {
        held.remove(0).release().await.unwrap();
        let tried = soon("try_acquire", permits.try_acquire()).await.unwrap();
        assert!(tried.is_none(), "a try jumped the queue");
        held.push(soon("the oldest waiter", waiter).await.unwrap());
    }
}

pub async fn slots_freed_together_serve_as_many_waiters(kit: &Kit<impl Fixture>) {
    let both = permits(kit, 3);
    let held = take_many(&both[0], 3).await;
    let mut waiters = Vec::new();
    for permits in both.iter().cycle().take(4) {
        waiters.push(waiter(permits).await);
    }
    // The head of the queue gives up, too.
    waiters.remove(0).abort();
    drop(held);
    let next = soon("the waiters", try_join_all(waiters)).await.unwrap();
    assert_eq!(BTreeSet::from_iter(next.iter().map(Permit::slot)).len(), 3);
}

pub async fn a_wait_for_a_permit_can_be_dropped_at_every_poll(kit: &Kit<impl Fixture>) {
    let [permits, rival] = permits(kit, 2);
    for polls in 1.. {
        // With the first slot to be tried taken, the search goes on to the other.
        let held = take(&rival).await;
        let acquired = cancel_at(polls, Duration::ZERO, permits.acquire()).await;
        let tried = cancel_at(polls, Duration::ZERO, permits.try_acquire()).await;
        drop(held);
        assert_all_free(&rival, 2).await;
        if acquired && tried {
            break;
        }
    }
}

pub async fn a_permit_expires_and_a_long_wait_keeps_its_place<F: Expires>(kit: &Kit<F>) {
    let [permits, rival] = permits(kit, 1);
    let stalled = take(&permits).await;
    let (first, second) = (waiter(&rival).await, waiter(&permits).await);
    for _ in 0..6 {
        stalled.extend().await.unwrap();
        sleep(F::TTL / 2).await;
    }
    let next = soon("the first waiter", first).await.unwrap();
    assert!(!second.is_finished(), "a waiter jumped the queue");
    assert!(next.fence() > stalled.fence(), "the fence did not rise");
    loss_of(&stalled, stalled.release().await);
}

pub async fn a_lost_permit_frees_its_slot(kit: &Kit<impl Loses>) {
    let [permits, rival] = permits(kit, 1);
    let old = take(&permits).await;
    kit.fixture.lose(old.name()).await;
    loss_of(&old, Err(soon("lost()", old.lost()).await));
    let new = take(&rival).await;
    kit.assert_powerless(Box::new(old), Box::new(new)).await;
}
