//! Finds cycles among the waiting scopes of one process.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use lock_core::Result;

use crate::{error::deadlock, mode::Mode, sync::lock};

#[derive(Default)]
pub(super) struct Waits(Mutex<BTreeMap<usize, Arc<Wait>>>);

/// A scope that waits.
pub(super) struct Wait {
    pub(super) held: Vec<(String, Mode)>,
    pub(super) wanted: (String, Mode),
}

/// Dropped when the wait ends.
pub(super) struct Waiting<'a>(&'a Waits, Arc<Wait>);

impl Waits {
    /// Records `wait`, unless that closes a cycle.
    pub(super) fn add(&self, wait: Wait) -> Result<Waiting<'_>> {
        let mut waits = lock(&self.0);
        let mut unvisited: Vec<&Wait> = waits.values().map(|other| &**other).collect();
        let mut reached = vec![&wait];
        while let Some(waiter) = reached.pop() {
            if waiter.is_behind(&wait) {
                return Err(deadlock(
                    &wait.wanted.0,
                    "its holder waits for a lock of this scope",
                ));
            }
            reached.extend(unvisited.extract_if(.., |other| waiter.is_behind(other)));
        }
        let wait = Arc::new(wait);
        waits.insert(Arc::as_ptr(&wait).addr(), Arc::clone(&wait));
        Ok(Waiting(self, wait))
    }
}

impl Wait {
    fn is_behind(&self, other: &Self) -> bool {
        let (wanted, mode) = &self.wanted;
        let mut held = other.held.iter();
        held.any(|(name, held)| name == wanted && [*mode, *held].contains(&Mode::Exclusive))
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        lock(&self.0.0).remove(&Arc::as_ptr(&self.1).addr());
    }
}
