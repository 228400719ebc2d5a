//! Shared leases, within a locker and between two.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use futures_util::future::{BoxFuture, poll_immediate, try_join_all};
use lock_core::{Lease, Leases, LockError, Loss, MAX_NAME_BYTES, SharedLocker};
use tokio::{
    task::{JoinHandle, yield_now},
    time::sleep,
};

use crate::{
    Expires, Loses, Shares,
    kit::{
        Kit, MOMENT, assert_code, assert_pending, cancel_at, eventually, loss_of, queue, soon, take,
    },
};

type Shared = Arc<dyn SharedLocker>;

async fn lockers(kit: &Kit<impl Shares>) -> [Shared; 2] {
    let first = kit.fixture.shared_locker().await;
    [Arc::new(first), Arc::new(kit.fixture.shared_locker().await)]
}

async fn read(locker: &Shared, name: &str) -> Box<dyn Lease> {
    let lease = soon("acquire_shared", locker.acquire_shared(name)).await;
    lease.unwrap()
}

async fn try_read(locker: &Shared, name: &str) -> Option<Box<dyn Lease>> {
    let lease = soon("try_acquire_shared", locker.try_acquire_shared(name)).await;
    lease.unwrap()
}

/// An `acquire_shared` that must wait, and has been polled once.
async fn queue_reader(locker: &Shared, name: &str) -> BoxFuture<'static, Box<dyn Lease>> {
    let (locker, name) = (Arc::clone(locker), name.to_owned());
    let mut reader = Box::pin(async move { locker.acquire_shared(&name).await.unwrap() });
    let early = poll_immediate(&mut reader).await;
    assert!(early.is_none(), "a reader jumped the queue: {early:?}");
    reader
}

/// A writer behind readers, once all of `lockers` have seen it wait.
async fn waiting_writer(
    locker: &Shared,
    lockers: &[Shared],
    name: &str,
) -> JoinHandle<Box<dyn Lease>> {
    let writer = tokio::spawn(queue(&(Arc::clone(locker) as _), name).await);
    for locker in lockers {
        let is_refused = async || match try_read(locker, name).await {
            Some(lease) => lease.release().await.is_err(),
            None => true,
        };
        eventually("refusing readers for a waiting writer", is_refused).await;
    }
    writer
}

pub async fn readers_exclude_writers_until_the_last_has_gone(kit: &Kit<impl Shares>) {
    let lockers = lockers(kit).await;
    let mut readers = Vec::new();
    for locker in &lockers {
        readers.push(read(locker, &kit.name).await);
        readers.push(try_read(locker, &kit.name).await.expect("readers share"));
    }
    for (index, reader) in readers.into_iter().enumerate() {
        kit.assert_held(&kit.name).await;
        for locker in &lockers {
            let writer = locker.try_acquire(&kit.name).await.unwrap();
            assert!(writer.is_none(), "a writer was let in beside a reader");
        }
        assert_eq!(reader.name(), kit.name);
        reader
            .extend()
            .await
            .expect("another reader's end is not this one's");
        if index % 2 == 0 {
            reader.release().await.unwrap();
        }
    }
    kit.assert_freed(&kit.name).await;
}

pub async fn a_writer_excludes_readers_and_then_lets_all_in(kit: &Kit<impl Shares>) {
    let lockers = lockers(kit).await;
    let writer = lockers[0].acquire(&kit.name).await.unwrap();
    let mut readers = Vec::new();
    for locker in lockers.iter().cycle().take(6) {
        let early = try_read(locker, &kit.name).await;
        assert!(early.is_none(), "a reader was let in beside a writer");
        readers.push(tokio::spawn(queue_reader(locker, &kit.name).await));
    }
    sleep(MOMENT).await;
    let waiting = readers.iter().all(|reader| !reader.is_finished());
    assert!(waiting, "a reader was let in beside a writer");
    writer.release().await.unwrap();
    for reader in soon("the readers", try_join_all(readers)).await.unwrap() {
        assert!(reader.fence() > writer.fence(), "the fence did not rise");
        reader.release().await.unwrap();
    }
}

pub async fn a_released_reader_frees_nothing_of_another(kit: &Kit<impl Shares>) {
    let [locker, _] = lockers(kit).await;
    let (first, second) = (
        read(&locker, &kit.name).await,
        read(&locker, &kit.name).await,
    );
    let mut second_lost = second.lost();
    assert_pending("lost()", &mut second_lost).await;
    for _ in 0..2 {
        first.release().await.unwrap();
    }
    assert_eq!(loss_of(&*first, first.extend().await), Loss::Released);
    loss_of(&*first, Err(soon("lost()", first.lost()).await));
    drop(first);
    assert_pending("the other reader's lost()", &mut second_lost).await;
    kit.assert_held(&kit.name).await;
    second.release().await.unwrap();
    let loss = soon("lost()", second_lost).await;
    assert_eq!(loss_of(&*second, Err(loss)), Loss::Released);
}

pub async fn a_readers_fence_lies_between_the_writers(kit: &Kit<impl Shares>) {
    let lockers = lockers(kit).await;
    let mut highest = None;
    for locker in lockers.iter().cycle().take(6) {
        let writer = soon("acquire", locker.acquire(&kit.name)).await.unwrap();
        assert!(Some(writer.fence()) > highest, "the fence did not rise");
        writer.release().await.unwrap();
        let mut readers = Vec::new();
        for locker in lockers.iter().cycle().take(4) {
            readers.push(read(locker, &kit.name).await);
        }
        for reader in readers {
            assert!(reader.fence() > writer.fence(), "the fence did not rise");
            highest = highest.max(Some(reader.fence()));
            reader.release().await.unwrap();
        }
    }
}

pub async fn readers_and_writers_are_served_in_order(kit: &Kit<impl Shares>) {
    let [locker, _] = lockers(kit).await;
    let mut holders = vec![locker.acquire(&kit.name).await.unwrap()];
    let mut groups = Vec::new();
    for readers in [2, 0, 1, 0, 0, 3] {
        let mut group = Vec::new();
        for _ in 0..readers {
            group.push(tokio::spawn(queue_reader(&locker, &kit.name).await));
        }
        if readers == 0 {
            let writer = queue(&(Arc::clone(&locker) as _), &kit.name).await;
            group.push(tokio::spawn(writer));
        }
        groups.push(group);
    }
    while !groups.is_empty() {
        sleep(MOMENT).await;
        let waiting = groups.iter().flatten().all(|waiter| !waiter.is_finished());
        assert!(waiting, "a waiter jumped the queue");
        holders.clear();
        let next = soon("the next in the queue", try_join_all(groups.remove(0)));
        holders = next.await.unwrap();
    }
}

pub async fn a_reader_does_not_pass_a_waiting_writer(kit: &Kit<impl Shares>) {
    let lockers = lockers(kit).await;
    for writing in &lockers {
        let holder = read(&lockers[0], &kit.name).await;
        let writer = waiting_writer(writing, &lockers, &kit.name).await;
        let mut late = Vec::new();
        for locker in &lockers {
            late.push(tokio::spawn(queue_reader(locker, &kit.name).await));
        }
        sleep(MOMENT).await;
        assert!(!writer.is_finished(), "a writer was let in beside a reader");
        let waiting = late.iter().all(|reader| !reader.is_finished());
        assert!(waiting, "a reader jumped the queue");
        holder.release().await.unwrap();
        let writer = soon("the writer", writer).await.unwrap();
        writer.release().await.unwrap();
        for reader in soon("the readers", try_join_all(late)).await.unwrap() {
            assert!(reader.fence() > writer.fence(), "a reader jumped the queue");
            reader.release().await.unwrap();
        }
    }
}

pub async fn a_cancelled_writer_lets_the_readers_behind_it_in(kit: &Kit<impl Shares>) {
    let lockers = lockers(kit).await;
    let holder = read(&lockers[0], &kit.name).await;
    for writing in &lockers {
        let writer = waiting_writer(writing, &lockers, &kit.name).await;
        let mut late = Vec::new();
        for locker in &lockers {
            late.push(tokio::spawn(queue_reader(locker, &kit.name).await));
        }
        sleep(MOMENT).await;
        writer.abort();
        for reader in soon("the readers", try_join_all(late)).await.unwrap() {
            reader.release().await.unwrap();
        }
    }
    holder.release().await.unwrap();
    kit.assert_freed(&kit.name).await;
}

pub async fn busy_writers_do_not_starve_a_reader(kit: &Kit<impl Shares>) {
    let [writing, reading] = lockers(kit).await;
    let write = async || loop {
        let _lease = writing.acquire(&kit.name).await.unwrap();
        sleep(Duration::from_millis(2)).await;
    };
    let read_thrice = async {
        for _ in 0..3 {
            sleep(MOMENT / 5).await;
            read(&reading, &kit.name).await.release().await.unwrap();
        }
    };
    tokio::select! {
        _ = async { tokio::join!(write(), write()) } => {}
        () = read_thrice => {}
    }
}

pub async fn competing_readers_never_overlap_a_writer(kit: &Kit<impl Shares>) {
    const WRITER: usize = 1 << 16;

    let lockers = lockers(kit).await;
    // Who is inside, the last writer's fence, and the highest fence.
    let seen = Arc::new((AtomicUsize::new(0), AtomicU64::new(0), AtomicU64::new(0)));
    let tasks = (0..8).map(|task| {
        let locker = Arc::clone(&lockers[task % 2]);
        let (name, seen) = (kit.name.clone(), Arc::clone(&seen));
        tokio::spawn(async move {
            let (inside, written, highest) = &*seen;
            for round in 0..15 {
                let writes = (task + round) % 3 == 0;
                let (lease, weight) = match writes {
                    true => (locker.acquire(&name).await.unwrap(), WRITER),
                    false => (locker.acquire_shared(&name).await.unwrap(), 1),
                };
                let others = inside.fetch_add(weight, SeqCst);
                assert!(
                    others < if writes { 1 } else { WRITER },
                    "a writer is not alone"
                );
                let fence = lease.fence().get();
                let before = highest.fetch_max(fence, SeqCst);
                assert!(fence > written.load(SeqCst), "the fence did not rise");
                if writes {
                    assert!(fence > before, "the fence did not rise");
                    written.store(fence, SeqCst);
                }
                yield_now().await;
                inside.fetch_sub(weight, SeqCst);
                if round % 2 == 0 {
                    lease.release().await.unwrap();
                }
            }
        })
    });
    try_join_all(tasks).await.unwrap();
    kit.assert_freed(&kit.name).await;
}

pub async fn a_shared_acquire_can_be_dropped_at_every_poll(kit: &Kit<impl Shares>) {
    let [locker, _] = lockers(kit).await;
    for (beside_a_reader, linger) in [(false, Duration::ZERO), (false, MOMENT), (true, MOMENT)] {
        for polls in 1.. {
            let other = match beside_a_reader {
                true => Some(read(&locker, &kit.name).await),
                false => None,
            };
            let acquired = cancel_at(polls, linger, locker.acquire_shared(&kit.name)).await;
            let tried = cancel_at(polls, linger, locker.try_acquire_shared(&kit.name)).await;
            if let Some(other) = other {
                kit.assert_held(&kit.name).await;
                other.release().await.unwrap();
            }
            kit.assert_freed(&kit.name).await;
            if acquired && tried {
                break;
            }
        }
    }
}

pub async fn a_reader_dropped_around_the_release_holds_nothing(kit: &Kit<impl Shares>) {
    let lockers = lockers(kit).await;
    for locker in &lockers {
        for release_first in [false, true] {
            let writer = soon("acquire", lockers[0].acquire(&kit.name))
                .await
                .unwrap();
            let mut reader = queue_reader(locker, &kit.name).await;
            assert_pending("a reader behind a writer", &mut reader).await;
            if release_first {
                writer.release().await.unwrap();
                sleep(MOMENT).await;
            }
            drop((reader, writer));
            kit.assert_freed(&kit.name).await;
        }
    }
}

pub async fn readers_keep_the_name_rule(kit: &Kit<impl Shares>) {
    let [locker, _] = lockers(kit).await;
    for name in [String::new(), "x".repeat(MAX_NAME_BYTES + 1)] {
        assert_code(locker.acquire_shared(&name).await, "LOCK_NAME_REJECTED");
        assert_code(locker.try_acquire_shared(&name).await, "LOCK_NAME_REJECTED");
    }
}

pub async fn each_reader_expires_on_its_own<F: Shares + Expires>(kit: &Kit<F>) {
    let [locker, _] = lockers(kit).await;
    let (kept, stalled) = (
        read(&locker, &kit.name).await,
        read(&locker, &kit.name).await,
    );
    let writer = tokio::spawn(queue(&kit.rival, &kit.name).await);
    let work = kept.run(async {
        let loss = soon("lost()", stalled.lost()).await;
        assert_eq!(loss_of(&*stalled, Err(loss)), Loss::Expired);
        sleep(F::TTL).await;
        assert!(!writer.is_finished(), "a writer was let in beside a reader");
        Ok::<_, LockError>(())
    });
    work.await.unwrap();
    let writer = soon("the writer", writer).await.unwrap();
    kit.assert_powerless(stalled, writer).await;
}

pub async fn an_expired_writer_lets_the_readers_in(kit: &Kit<impl Shares + Expires>) {
    let [locker, other] = lockers(kit).await;
    let writer = kit.hold().await;
    let (first, second) = tokio::join!(read(&locker, &kit.name), read(&other, &kit.name));
    first.release().await.unwrap();
    kit.assert_powerless(writer, second).await;
}

pub async fn a_lost_reader_is_told_and_cannot_disturb_the_writer(kit: &Kit<impl Shares + Loses>) {
    let [locker, _] = lockers(kit).await;
    let reader = read(&locker, &kit.name).await;
    kit.fixture.lose(&kit.name).await;
    let reason = loss_of(&*reader, Err(soon("lost()", reader.lost()).await));
    assert_ne!(reason, Loss::Released);
    let writer = take(&kit.rival, &kit.name).await;
    kit.assert_powerless(reader, writer).await;
}
