//! Exclusion, names, fences and order.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use futures_util::future::join_all;
use lock_core::{Fence, MAX_NAME_BYTES};
use tokio::{
    task::{JoinSet, yield_now},
    time::sleep,
};

use crate::{
    Fixture,
    kit::{Kit, assert_code, assert_pending, queue, soon, take},
};

pub async fn a_held_name_is_refused_until_released(kit: &Kit<impl Fixture>) {
    let mut lease = kit.hold().await;
    for locker in [&kit.rival, &kit.locker, &kit.locker] {
        assert_eq!(lease.name(), kit.name);
        kit.assert_held(&kit.name).await;
        lease.release().await.unwrap();
        let next = locker.try_acquire(&kit.name).await.unwrap();
        lease = next.expect("a released name is free at once");
    }
}

pub async fn acquire_waits_for_the_holder(kit: &Kit<impl Fixture>) {
    for locker in kit.both() {
        let holder = kit.hold().await;
        let mut waiter = tokio::spawn(queue(locker, &kit.name).await);
        assert_pending("acquire", &mut waiter).await;
        holder.release().await.unwrap();
        let lease = soon("the waiter", waiter).await.unwrap();
        assert!(lease.fence() > holder.fence(), "the fence did not rise");
    }
}

pub async fn competing_tasks_never_overlap(kit: &Kit<impl Fixture>) {
    let shared = Arc::new((AtomicBool::new(false), AtomicU64::new(0)));
    let mut tasks = JoinSet::new();
    for locker in kit.both().repeat(4) {
        let (locker, name, shared) = (Arc::clone(locker), kit.name.clone(), Arc::clone(&shared));
        tasks.spawn(async move {
            let (inside, highest) = &*shared;
            for round in 0..25 {
                let lease = match locker.try_acquire(&name).await.unwrap() {
                    Some(lease) => lease,
                    None => locker.acquire(&name).await.unwrap(),
                };
                assert!(!inside.swap(true, SeqCst), "two holders at once");
                let fence = lease.fence().get();
                assert!(
                    highest.swap(fence, SeqCst) < fence,
                    "the fence did not rise"
                );
                yield_now().await;
                inside.store(false, SeqCst);
                if round % 2 == 0 {
                    lease.release().await.unwrap();
                }
            }
        });
    }
    tasks.join_all().await;
}

pub async fn names_are_compared_byte_for_byte(kit: &Kit<impl Fixture>) {
    let padding = "x".repeat(MAX_NAME_BYTES - kit.named("a").len());
    let (long_a, long_b) = (format!("{padding}a"), format!("{padding}b"));
    let (wide_a, wide_b) = ("ж".repeat(20), "ж".repeat(19) + "з");
    let alike = ["", "a", "A", "a ", "a\0", "a\0b", "\u{e9}", "e\u{301}", "e"];
    let awkward = [
        "/../x", "\\", "'; --", "\"", "%", "?", "$1", "\r\n", "🔒", "🔑",
    ];
    let large = [&*long_a, &long_b, &wide_a, &wide_b];

    let mut leases = Vec::new();
    for suffix in alike.into_iter().chain(awkward).chain(large) {
        let name = kit.named(suffix);
        let lease = kit.locker.try_acquire(&name).await.unwrap();
        let lease = lease.unwrap_or_else(|| panic!("another name excludes {suffix:?}"));
        assert_eq!(lease.name(), name);
        leases.push(lease);
    }
    // Each is free for the rival while all the later ones are still held.
    for lease in leases {
        kit.assert_held(lease.name()).await;
        lease.release().await.unwrap();
        let next = kit.rival.try_acquire(lease.name()).await.unwrap();
        assert!(next.is_some(), "another name excludes {lease:?}");
    }
}

pub async fn the_shortest_names_work(kit: &Kit<impl Fixture>) {
    // Other runs may be using these too, so wait for each and hold only one at a time.
    for name in ["a", ".", "..", "/", "\0", " "] {
        let lease = take(&kit.locker, name).await;
        kit.assert_held(name).await;
        lease.release().await.unwrap();
    }
}

pub async fn empty_and_overlong_names_are_rejected(kit: &Kit<impl Fixture>) {
    let wide = "ж".repeat(MAX_NAME_BYTES / 2 + 1);
    for name in ["", &"x".repeat(MAX_NAME_BYTES + 1), &wide] {
        assert_code(kit.locker.acquire(name).await, "LOCK_NAME_REJECTED");
        assert_code(kit.locker.try_acquire(name).await, "LOCK_NAME_REJECTED");
    }
}

pub async fn fences_rise_with_every_grant(kit: &Kit<impl Fixture>) {
    let mut highest = None;
    // Runs of several lengths, for backends that reserve fences in blocks.
    for (run, locker) in kit.both().repeat(4).into_iter().enumerate() {
        for grant in 0..=run {
            let lease = take(locker, &kit.name).await;
            assert!(Some(lease.fence()) > highest, "the fence did not rise");
            highest = Some(lease.fence());
            if grant % 2 == 0 {
                lease.release().await.unwrap();
            }
        }
    }
    let newcomer: Arc<dyn lock_core::Locker> = Arc::new(kit.fixture.locker().await);
    let fence = take(&newcomer, &kit.name).await.fence();
    assert!(Some(fence) > highest, "the fence did not rise");
}

pub async fn fences_start_at_the_wall_clock(kit: &Kit<impl Fixture>) {
    // Enough for a slow set-up, and for a server whose clock is not quite ours.
    const TEN_MINUTES: u64 = 600_000_000;
    let (fence, clock) = (kit.hold().await.fence(), Fence::from_clock());
    let apart = fence.get().abs_diff(clock.get());
    assert!(apart < TEN_MINUTES, "fence {fence} is far from {clock}");
}

pub async fn waiters_are_served_in_order(kit: &Kit<impl Fixture>) {
    for holder in kit.both() {
        let holder = take(holder, &kit.name).await;
        let mut waiters = Vec::new();
        for _ in 0..8 {
            waiters.push(queue(&kit.locker, &kit.name).await);
        }
        // Started last first, so that the scheduler's order cannot pass for the queue's.
        let tasks = waiters.into_iter().rev();
        let tasks: Vec<_> = tasks
            .map(|waiter| tokio::spawn(async { waiter.await.fence() }))
            .collect();
        holder.release().await.unwrap();
        let fences = soon("the queue", join_all(tasks)).await;
        let fences: Vec<_> = fences.into_iter().map(Result::unwrap).collect();
        assert!(fences.is_sorted_by(|a, b| a > b), "served out of order");
    }
}

pub async fn try_acquire_does_not_jump_the_queue(kit: &Kit<impl Fixture>) {
    let holder = kit.hold().await;
    let waiter = queue(&kit.locker, &kit.name).await;
    holder.release().await.unwrap();
    let jumper = kit.locker.try_acquire(&kit.name).await.unwrap();
    assert!(jumper.is_none(), "try_acquire jumped the queue");
    soon("the waiter", waiter).await.release().await.unwrap();
}

pub async fn a_busy_locker_does_not_starve_another(kit: &Kit<impl Fixture>) {
    let first = kit.hold().await;
    let mut loops = JoinSet::new();
    for _ in 0..2 {
        let mut next = queue(&kit.locker, &kit.name).await;
        let (locker, name) = (Arc::clone(&kit.locker), kit.name.clone());
        loops.spawn(async move {
            let mut lease = next.as_mut().await;
            loop {
                sleep(Duration::from_millis(1)).await;
                lease.release().await.unwrap();
                lease = locker.acquire(&name).await.unwrap();
            }
        });
    }
    drop(first);
    for _ in 0..3 {
        sleep(Duration::from_millis(10)).await;
        take(&kit.rival, &kit.name).await.release().await.unwrap();
    }
    assert!(loops.try_join_next().is_none(), "a loop failed");
}
