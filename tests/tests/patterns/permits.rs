use std::time::Duration;

use lock_core::Fence;
use lock_tests::child::Child;
use tokio::process::Command;

use crate::{Store, WORKER, on_every_store, start};

/// Long enough for a worker to have joined the queue, on a loaded machine.
const ARRIVAL: Duration = Duration::from_secs(1);

async fn permit(worker: &mut Child) -> (usize, Fence) {
    let line = worker.recv().await;
    let parsed = line.split_once(' ');
    let parsed = parsed.and_then(|(slot, fence)| slot.parse().ok().zip(fence.parse().ok()));
    parsed.unwrap_or_else(|| panic!("{line}"))
}

async fn holder(store: &Store, command: &str) -> (Child, (usize, Fence)) {
    let mut worker = store.worker().await;
    worker.send(command).await;
    let permit = permit(&mut worker).await;
    (worker, permit)
}

async fn waiter(store: &Store, command: &str) -> Child {
    let mut worker = store.worker().await;
    worker.send(command).await;
    assert_eq!(worker.recv_within(ARRIVAL).await, None);
    worker
}

on_every_store!(a_killed_holders_slot_goes_to_a_waiter);
async fn a_killed_holders_slot_goes_to_a_waiter(store: Store) {
    let mut holders = Vec::new();
    for _ in 0..3 {
        holders.push(holder(&store, "permit 3").await);
    }
    waiter(&store, "permit 3").await.kill().await;
    for (holder, (slot, fence)) in holders.iter_mut().rev() {
        let mut next = waiter(&store, "permit 3").await;
        holder.kill().await;
        let (next_slot, next_fence) = permit(&mut next).await;
        assert_eq!(next_slot, *slot);
        assert!(next_fence > *fence);
        *holder = next;
    }
}

on_every_store!(processes_are_served_in_order);
async fn processes_are_served_in_order(store: Store) {
    let (mut holder, _) = holder(&store, "permit 1").await;
    let mut waiters = Vec::new();
    for _ in 0..5 {
        waiters.push(waiter(&store, "permit 1").await);
    }
    for waiter in waiters {
        holder.kill().await;
        holder = waiter;
        permit(&mut holder).await;
    }
}

on_every_store!(a_stopped_waiter_does_not_keep_the_others_from_a_free_slot);
async fn a_stopped_waiter_does_not_keep_the_others_from_a_free_slot(store: Store) {
    let (mut holder, (_, fence)) = holder(&store, "permit 1").await;
    let stopped = waiter(&store, "permit 1").await;
    let mut next = waiter(&store, "permit 1").await;
    stopped.stop();
    holder.kill().await;
    assert!(permit(&mut next).await.1 > fence);
}

#[tokio::test]
async fn a_waiter_for_many_slots_needs_few_descriptors() {
    let dir = tempfile::tempdir().unwrap();
    let with_descriptors = |limit: &str| {
        let mut command = Command::new("sh");
        command.args(["-c", r#"ulimit -n "$0" && exec "$@""#, limit, WORKER]);
        command.arg(dir.path());
        command
    };
    let mut holder = start(&mut with_descriptors("1024")).await;
    assert_eq!(holder.ask("fill 400").await, "400");
    let mut waiter = start(&mut with_descriptors("256")).await;
    waiter.send("permit 400").await;
    assert_eq!(waiter.recv_within(ARRIVAL).await, None);
    holder.kill().await;
    permit(&mut waiter).await;
}
