//! Readers beside each other, and against a writer.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use lock_core::Lease;
use loom::{future::block_on, sync::atomic::AtomicU64};

use super::*;
use crate::clock::Clock;

fn try_read(locker: &LocalLocker) -> Option<LocalLease> {
    ready(locker.try_acquire_shared(NAME)).unwrap()
}

fn read(locker: &LocalLocker) -> Waiter {
    let locker = locker.clone();
    Box::pin(async move { locker.acquire_shared(NAME).await.unwrap() })
}

fn queue_reader(locker: &LocalLocker) -> Waiter {
    let mut reader = read(locker);
    assert!(poll(&mut reader).is_pending());
    reader
}

#[test]
fn a_writer_is_beside_nobody_and_fences_are_in_order() {
    const WRITING: u64 = u64::MAX;

    model(|locker| {
        // Relaxed: only the lock lets a reader see what the writer stored last.
        let written = Arc::new(AtomicU64::new(0));
        let readers = [(); 2].map(|()| {
            let written = Arc::clone(&written);
            spawn(&locker, move |locker| {
                let lease = block_on(read(&locker));
                (lease.fence().get(), written.load(Relaxed))
            })
        });
        let writer = block_on(acquire(&locker));
        let fence = writer.fence().get();
        written.store(WRITING, Relaxed);
        written.store(fence, Relaxed);
        drop(writer);
        for reader in readers {
            let (read_at, seen) = reader.join().unwrap();
            assert_eq!(seen, if read_at > fence { fence } else { 0 });
        }
        assert_no_entry(&locker);
    });
}

#[test]
fn the_last_of_two_readers_to_leave_wakes_the_writer() {
    model(|locker| {
        let readers = [(); 2].map(|()| try_read(&locker).unwrap());
        let readers = readers.map(|reader| spawn(&locker, move |_| drop(reader)));
        drop(block_on(acquire(&locker)));
        for reader in readers {
            reader.join().unwrap();
        }
        assert_no_entry(&locker);
    });
}

#[test]
fn a_cancelled_writer_lets_in_a_reader_that_is_just_arriving() {
    model(|locker| {
        let holder = try_read(&locker).unwrap();
        let writer = queue(&locker);
        let reader = spawn(&locker, |locker| drop(block_on(read(&locker))));
        drop(writer);
        reader.join().unwrap();
        ready(holder.release()).unwrap();
        assert_no_entry(&locker);
    });
}

#[test]
fn a_writer_cancelled_as_it_is_handed_the_name_passes_it_to_every_reader() {
    model(|locker| {
        let holder = try_read(&locker).unwrap();
        let writer = queue(&locker);
        let readers = [(); 2].map(|()| queue_reader(&locker));
        let cancel = spawn(&locker, |_| drop(writer));
        drop(holder);
        let readers = readers.map(block_on);
        cancel.join().unwrap();
        assert!(try_take(&locker).is_none());
        drop(readers);
        assert_no_entry(&locker);
    });
}

#[test]
fn a_writer_extends_or_else_its_expiry_lets_every_reader_in() {
    model(|locker| {
        let writer = hold(&locker);
        let mut readers = [(); 2].map(|()| queue_reader(&locker));
        Clock.set(TTL - 1);
        let reaper = spawn(&locker, |locker| {
            Clock.set(TTL);
            shard(&locker).reap();
        });
        let extended = ready(writer.extend()).is_ok();
        reaper.join().unwrap();
        for reader in &mut readers {
            assert_eq!(poll(reader).is_pending(), extended);
        }
    });
}

#[test]
fn a_reader_extends_or_else_a_writer_takes_over_from_all() {
    model(|locker| {
        let [_stalled, reader] = [(); 2].map(|()| try_read(&locker).unwrap());
        Clock.set(TTL - 1);
        let writer = spawn(&locker, |locker| {
            Clock.set(TTL);
            try_take(&locker)
        });
        let extended = ready(reader.extend()).is_ok();
        assert_eq!(writer.join().unwrap().is_none(), extended);
    });
}

#[test]
fn a_reader_hears_of_its_own_release_while_another_leaves() {
    model(|locker| {
        let first = try_read(&locker).unwrap();
        let second = Arc::new(try_read(&locker).unwrap());
        let watched = Arc::clone(&second);
        let watcher = spawn(&locker, move |_| drop(block_on(watched.lost())));
        drop(first);
        ready(second.release()).unwrap();
        watcher.join().unwrap();
        assert_no_entry(&locker);
    });
}
