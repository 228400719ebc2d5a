//! Seeded runs of the rules, with no server.

mod world;

use std::{collections::BTreeSet, time::Duration};

use lock_core::Mode;

use super::{Limits, Rules};
use world::{World, key};

#[test]
fn no_run_has_two_holders_or_leaves_anything_behind() {
    for seed in 0..48 {
        let (connections, pooled) = ([1, 2, 4][seed as usize % 3], seed % 4 == 3);
        let mut world = World::new(seed, 3, connections, pooled);
        world.has_faults = seed % 8 > 1;
        world.run_for(Duration::from_secs(8), World::act_at_random);
        assert!(world.grants.len() > 5, "seed {seed}");

        for caller in world.callers.keys().copied().collect::<Vec<_>>() {
            world.leave(caller);
        }
        // A wait that was cut off can still win, and then holds its lock until the server's timeout.
        for _ in 0..40 {
            world.run_for(Duration::from_secs(2), |_| ());
            let is_at_rest = |rules: &Rules| rules.links.len() <= 1 && rules.claims.is_empty();
            if world.holders.is_empty() && world.lockers.iter().all(is_at_rest) {
                break;
            }
        }
        assert_eq!(world.holders, BTreeSet::new(), "seed {seed}");
        for rules in &world.lockers {
            let kept =
                rules.claims.len() + rules.by_key.len() + rules.untried.len() + rules.waiters.len();
            assert_eq!(
                (kept, rules.links.len().min(2)),
                (0, rules.links.len().min(1)),
                "seed {seed}"
            );
        }
    }
}

#[test]
fn lockers_are_served_in_the_order_of_their_arrival() {
    for seed in 0..8 {
        let mut world = World::new(seed, 8, 4, seed % 2 == 1);
        let mut order: Vec<_> = (0..8).collect();
        world.random.shuffle(&mut order);
        world.hold = Duration::from_secs(4);
        for &locker in &order {
            world.claim(locker, key(0), true);
            world.run_for(Duration::from_millis(400), |_| ());
            world.hold = Duration::from_millis(10);
        }
        world.run_for(Duration::from_secs(2), |_| ());
        assert!(world.grants.iter().map(|(locker, _)| *locker).eq(order));
    }
}

/// Two lockers keep a key from ever being free. The third has all of its connections taken up: by
/// waits for long holds, by long leases that came from the queue, or by having only one.
#[test]
fn a_waiter_without_a_connection_of_its_own_still_gets_its_turn() {
    for (connections, becomes_leader) in [(4, false), (4, true), (1, false)] {
        let mut world = World::new(1, 3, 4, false);
        let limits = Limits {
            max_connections: connections,
            ..world.limits
        };
        world.lockers[2] = Rules::new(limits, world.now);
        world.hold = Duration::from_secs(3600);
        let leaders: Vec<_> = (1..=20).map(|n| world.claim(0, key(n), true)).collect();
        world.run_for(Duration::from_millis(100), |_| ());
        (1..=20).for_each(|n| _ = world.claim(2, key(n), true));
        world.run_for(Duration::from_secs(1), |_| ());
        for &id in leaders.iter().filter(|_| becomes_leader) {
            world.leave((0, id));
        }
        world.run_for(Duration::from_secs(1), |_| ());

        world.hold = Duration::from_millis(20);
        let keep_busy = |world: &mut World| {
            for locker in [0, 1] {
                if !world.has_caller(locker, key(0)) {
                    world.claim(locker, key(0), true);
                }
            }
        };
        world.run_for(Duration::from_secs(1), keep_busy);
        let waiter = world.claim(2, key(0), true);
        world.run_for(Duration::from_secs(15), keep_busy);
        assert!(
            !world.callers.contains_key(&(2, waiter)),
            "{connections} {becomes_leader}"
        );
    }
}

#[test]
fn claims_that_are_cancelled_behind_a_silent_server_are_forgotten() {
    let mut world = World::new(1, 1, 4, false);
    world.claim(0, key(0), true);
    world.run_for(Duration::from_millis(100), |_| ());
    world
        .backends
        .values_mut()
        .for_each(|backend| backend.is_cut_off = true);
    for n in 0..10_000_u32 {
        let id = world.claim(0, key(n as u8), true);
        world.leave((0, id));
    }
    assert_eq!(
        world.lockers[0].claims.len(),
        1,
        "only the one that was sent"
    );
}

#[test]
fn overlapping_readers_do_not_starve_a_writer_here_or_elsewhere() {
    for (writing, connections) in [(0, 4), (1, 4), (0, 2), (1, 1)] {
        let mut world = World::new(1, 2, connections, false);
        let shared = key(0).in_mode(Mode::Shared);
        let keep_reading = |world: &mut World| {
            if world.callers.len() < 8 && !world.has_caller(0, shared) {
                world.claim(0, shared, true);
            }
        };
        world.hold = Duration::from_millis(30);
        world.run_for(Duration::from_millis(500), keep_reading);
        let writer = world.claim(writing, key(0), true);
        world.run_for(Duration::from_secs(2), keep_reading);
        assert!(
            !world.callers.contains_key(&(writing, writer)),
            "{writing} {connections}"
        );
    }
}

#[test]
fn readers_that_share_a_place_in_the_queue_go_in_together_ahead_of_a_later_writer() {
    for seed in 0..64 {
        let mut world = World::new(seed, 3, 2, false);
        world.hold = Duration::from_millis(200 + 7 * seed);
        world.claim(0, key(0), true);
        world.run_for(Duration::from_millis(50), |_| ());
        world.hold = Duration::from_millis(10);
        (0..20).for_each(|_| _ = world.claim(1, key(0).in_mode(Mode::Shared), true));
        world.run_for(Duration::from_millis(50), |_| ());
        world.claim(2, key(0), true);
        world.run_for(Duration::from_secs(2), |_| ());
        let order: Vec<_> = world.grants.iter().map(|(locker, _)| *locker).collect();
        assert_eq!(order, [&[0][..], &[1; 20], &[2]].concat(), "seed {seed}");
    }
}
