//! Whoever should run next is woken.

use std::sync::Arc;

use lock_core::{Lease, LockError, Loss};
use loom::future::block_on;

use super::*;
use crate::{clock::Clock, reaper::Reaper, sync::Notify};

fn reason(loss: LockError) -> Loss {
    match loss {
        LockError::NotHeld { reason, .. } => reason,
        other => panic!("{other}"),
    }
}

fn watch(lease: &Arc<LocalLease>) -> JoinHandle<Loss> {
    let lease = Arc::clone(lease);
    thread::spawn(move || reason(block_on(lease.lost())))
}

#[test]
fn a_release_wakes_a_waiter_that_is_just_arriving() {
    model(|locker| {
        let holder = hold(&locker);
        let waiter = spawn(&locker, |locker| drop(block_on(acquire(&locker))));
        ready(holder.release()).unwrap();
        waiter.join().unwrap();
        assert_no_entry(&locker);
    });
}

#[test]
fn a_cancelled_waiter_passes_on_what_it_was_handed() {
    model(|locker| {
        let holder = hold(&locker);
        let (first, second) = (queue(&locker), queue(&locker));
        let threads = [
            thread::spawn(move || drop(first)),
            thread::spawn(move || drop(holder)),
        ];
        drop(block_on(second));
        threads
            .into_iter()
            .for_each(|thread| thread.join().unwrap());
        assert_no_entry(&locker);
    });
}

#[test]
fn a_waiter_cancelled_during_a_take_over_leaves_nothing() {
    model(|locker| {
        let _old = hold(&locker);
        let waiter = queue(&locker);
        Clock.set(TTL);
        let reaper = spawn(&locker, |locker| shard(&locker).reap());
        drop(waiter);
        reaper.join().unwrap();
        assert_no_entry(&locker);
    });
}

#[test]
fn the_reaper_wakes_a_waiter_at_the_deadline() {
    model(|locker| {
        let done = Arc::new(Notify::new());
        let stop = Arc::clone(&done);
        let reaper = spawn(&locker, move |locker| {
            block_on(async {
                tokio::select! {
                    biased;
                    () = stop.notified() => {}
                    () = Reaper::run(shard(&locker)) => {}
                }
            });
        });
        let old = hold(&locker);
        let waiter = queue(&locker);
        Clock.set(TTL);
        assert!(block_on(waiter).fence() > old.fence());
        done.notify_one();
        reaper.join().unwrap();
    });
}

#[test]
fn a_release_wakes_every_watcher() {
    model(|locker| {
        let lease = Arc::new(hold(&locker));
        let watchers = [watch(&lease), watch(&lease)];
        ready(lease.release()).unwrap();
        for watcher in watchers {
            assert_eq!(watcher.join().unwrap(), Loss::Released);
        }
    });
}

#[test]
fn a_watcher_wakes_at_the_extended_deadline_and_no_sooner() {
    model(|locker| {
        let lease = Arc::new(hold(&locker));
        Clock.set(1);
        let watcher = watch(&lease);
        ready(lease.extend()).unwrap();
        Clock.set(TTL);
        assert!(try_take(&locker).is_none(), "it ended early");
        Clock.set(TTL + 1);
        assert_eq!(watcher.join().unwrap(), Loss::Expired);
    });
}

#[test]
fn a_watcher_and_a_late_release_agree() {
    model(|locker| {
        let lease = Arc::new(hold(&locker));
        let watcher = watch(&lease);
        let clock = thread::spawn(|| Clock.set(TTL));
        let expected = ready(lease.release()).map_or_else(reason, |()| Loss::Released);
        assert_eq!(watcher.join().unwrap(), expected);
        clock.join().unwrap();
    });
}
