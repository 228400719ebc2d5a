//! Exclusion and the order of fences.

use std::sync::Arc;

use lock_core::Lease;
use loom::{future::block_on, sync::atomic::AtomicUsize};

use super::*;
use crate::clock::Clock;

#[test]
fn holders_never_overlap() {
    use std::sync::atomic::Ordering::Relaxed;

    model(|locker| {
        // A load and then a store, both relaxed: only the lock keeps an update from being lost.
        let count = Arc::new(AtomicUsize::new(0));
        let add =
            |count: &AtomicUsize, _: LocalLease| count.store(count.load(Relaxed) + 1, Relaxed);
        let waiters = [(); 2].map(|()| {
            let count = Arc::clone(&count);
            spawn(&locker, move |locker| {
                add(&count, block_on(acquire(&locker)))
            })
        });
        let tried = try_take(&locker).map(|lease| add(&count, lease));
        waiters
            .into_iter()
            .for_each(|waiter| waiter.join().unwrap());
        assert_eq!(count.load(Relaxed), 2 + usize::from(tried.is_some()));
        assert_no_entry(&locker);
    });
}

#[test]
fn fences_rise_in_the_order_of_the_grants() {
    model(|locker| {
        // Not loom's mutex, so that it orders nothing.
        let fences = Arc::new(std::sync::Mutex::new(Vec::new()));
        let threads = [(); 2].map(|()| {
            let fences = Arc::clone(&fences);
            spawn(&locker, move |locker| {
                for _ in 0..2 {
                    let lease = block_on(acquire(&locker));
                    fences.lock().unwrap().push(lease.fence());
                }
            })
        });
        threads
            .into_iter()
            .for_each(|thread| thread.join().unwrap());
        assert!(fences.lock().unwrap().is_sorted_by(|a, b| a < b));
    });
}

#[test]
fn only_one_of_two_takes_over_and_its_fence_is_higher() {
    model(|locker| {
        let old = hold(&locker);
        Clock.set(TTL);
        let other = spawn(&locker, |locker| try_take(&locker));
        match (try_take(&locker), other.join().unwrap()) {
            (Some(new), None) | (None, Some(new)) => assert!(new.fence() > old.fence()),
            both_or_neither => panic!("{both_or_neither:?}"),
        }
    });
}
