//! The deadline comes while the old holder is acting.

use lock_core::Lease;

use super::*;
use crate::clock::Clock;

/// Brings the first deadline, and tries to take the name.
fn take_over(locker: &LocalLocker) -> JoinHandle<Option<LocalLease>> {
    spawn(locker, |locker| {
        Clock.set(TTL);
        try_take(&locker)
    })
}

fn assert_sole_holder(locker: &LocalLocker, lease: LocalLease) {
    assert!(try_take(locker).is_none(), "the holder's lock was freed");
    ready(lease.release()).expect("the holder keeps its lock");
    assert_no_entry(locker);
}

#[test]
fn either_the_extend_or_the_take_over_wins() {
    model(|locker| {
        let old = hold(&locker);
        Clock.set(TTL - 1);
        let new = take_over(&locker);
        match (ready(old.extend()), new.join().unwrap()) {
            (Ok(()), None) => assert_sole_holder(&locker, old),
            (Err(_), Some(new)) => assert_sole_holder(&locker, new),
            both_or_neither => panic!("{both_or_neither:?}"),
        }
    });
}

#[test]
fn a_release_frees_nothing_of_a_take_over() {
    model(|locker| {
        let old = hold(&locker);
        let new = take_over(&locker);
        let released = ready(old.release()).is_ok();
        let new = new.join().unwrap().expect("released or expired");
        assert_eq!(ready(old.release()).is_ok(), released, "the answer changed");
        assert_sole_holder(&locker, new);
    });
}

#[test]
fn a_drop_frees_nothing_of_a_take_over() {
    model(|locker| {
        let old = hold(&locker);
        let new = take_over(&locker);
        drop(old);
        assert_sole_holder(&locker, new.join().unwrap().expect("dropped or expired"));
    });
}

#[test]
fn the_reaper_and_a_release_hand_over_once() {
    model(|locker| {
        let old = hold(&locker);
        Clock.set(TTL - 1);
        let (first, mut second) = (queue(&locker), queue(&locker));
        let reaper = spawn(&locker, |locker| {
            Clock.set(TTL);
            shard(&locker).reap();
        });
        drop(ready(old.release()));
        reaper.join().unwrap();
        assert!(poll(&mut second).is_pending(), "handed over twice");
        ready(ready(first).release()).unwrap();
        assert_sole_holder(&locker, ready(second));
    });
}

#[test]
fn a_claim_races_the_lapse_of_its_grant() {
    model(|locker| {
        let holder = hold(&locker);
        let (mut first, mut second) = (queue(&locker), queue(&locker));
        drop(holder);
        Clock.set(TTL - 1);
        let reaper = spawn(&locker, |locker| {
            Clock.set(TTL);
            shard(&locker).reap();
        });
        let claim = poll(&mut first);
        reaper.join().unwrap();
        let (winner, loser) = match (claim, poll(&mut second)) {
            (Poll::Ready(lease), Poll::Pending) => (lease, second),
            (Poll::Pending, Poll::Ready(lease)) => (lease, first),
            both_or_neither => panic!("{both_or_neither:?}"),
        };
        ready(winner.release()).unwrap();
        assert_sole_holder(&locker, ready(loser));
    });
}
