//! Finds cycles among the waiting scopes of one process.

use std::{collections::BTreeMap, sync::Mutex};

use lock_core::{Mode, Result};

use crate::{error::deadlock, sync::lock};

/// By numbers that are in the order of arrival.
#[derive(Default)]
pub(super) struct Waits(Mutex<BTreeMap<u64, Wait>>);

/// A scope that waits, or a lease, which holds nothing but can stand in a reader's way.
pub(super) struct Wait {
    pub(super) held: Vec<(String, Mode)>,
    pub(super) wanted: (String, Mode),
}

/// Dropped when the wait ends.
pub(super) struct Waiting<'a>(&'a Waits, u64);

impl Waits {
    /// Records `wait`, unless that closes a cycle.
    pub(super) fn add(&self, wait: Wait) -> Result<Waiting<'_>> {
        let mut waits = lock(&self.0);
        let number = waits.last_key_value().map_or(0, |(last, _)| last + 1);
        let new = (&number, &wait);
        // Nobody is behind a newcomer that holds nothing.
        if !wait.held.is_empty() {
            let (mut unvisited, mut reached) = (Vec::from_iter(waits.iter()), vec![new]);
            while let Some(waiter) = reached.pop() {
                if is_behind(waiter, new) {
                    let why = "its holder waits for a lock of this scope";
                    return Err(deadlock(&wait.wanted.0, why));
                }
                reached.extend(unvisited.extract_if(.., |other| is_behind(waiter, *other)));
            }
        }
        waits.insert(number, wait);
        Ok(Waiting(self, number))
    }
}

fn is_behind((number, wait): (&u64, &Wait), (earlier, other): (&u64, &Wait)) -> bool {
    let (wanted, mode) = &wait.wanted;
    let excludes = |(name, other): &(String, Mode)| {
        name == wanted && [*mode, *other].contains(&Mode::Exclusive)
    };
    // A writer is behind every holder anyway, so only for a reader does the queue add anything.
    let is_queued_behind = *mode == Mode::Shared && earlier < number && excludes(&other.wanted);
    is_queued_behind || other.held.iter().any(excludes)
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        lock(&self.0.0).remove(&self.1);
    }
}
