use std::sync::PoisonError;

use lock_core::{
    Fence,
    backend::{Events, LeaseEvents},
};

use crate::{
    clock::Clock,
    effects::{Effects, MoreEffects},
    entry::Key,
    owner::{Owner, Tick},
    sync::{Hasher, Mutex},
    table::Table,
};

pub(crate) const EVENTS: Events = Events("local");

/// One table behind its mutex, which is the only lock in this crate that a lease takes.
#[repr(C)]
pub(crate) struct Shard {
    table: Mutex<Table>,
    pub(crate) clock: Clock,
    pub(crate) events: LeaseEvents,
}

impl Shard {
    pub(crate) fn new(ttl: Option<Tick>, floor: Fence, hasher: Hasher, clock: Clock) -> Self {
        let table = Mutex::new(Table::new(ttl, floor, hasher));
        let events = LeaseEvents::new(EVENTS);
        Self {
            table,
            clock,
            events,
        }
    }

    #[inline(always)]
    pub(crate) fn with_table<R>(&self, rule: impl FnOnce(&mut Table) -> R) -> R {
        // No rule runs foreign code or panics, so a poisoned table is still whole.
        rule(&mut self.table.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Runs a rule on one name, unlocks, and then wakes whom the rule says.
    #[inline(always)]
    pub(crate) fn apply<R>(&self, key: Key, rule: impl FnOnce(&mut Table, &mut Effects) -> R) -> R {
        let mut effects = Effects::default();
        let result = self.with_table(
            #[inline(always)]
            |table| rule(table, &mut effects),
        );
        self.carry_out(key.name, effects);
        result
    }

    /// See [`Table::leave`].
    #[inline(always)]
    pub(crate) fn leave(&self, key: Key, owner: Owner) -> bool {
        self.apply(key, |table, effects| {
            table.leave(key, owner, || self.clock.now(), effects)
        })
    }

    /// See [`Table::reap`].
    pub(crate) fn reap(&self) -> Tick {
        let now = self.clock.now();
        let (reaped, due) = self.with_table(|table| table.reap(now));
        for (name, effects) in reaped {
            self.carry_out(&name, effects);
        }
        due
    }

    #[inline(always)]
    fn carry_out(&self, name: &str, effects: Effects) {
        if let Some(watchers) = effects.watchers {
            watchers.notify_waiters();
        }
        if let Some(waiter) = effects.waiter {
            waiter.notify_one();
        }
        if let Some(more) = effects.more {
            self.carry_out_more(name, more, effects.taken);
        }
    }

    #[cold]
    #[allow(clippy::boxed_local, reason = "unboxing belongs on this cold path")]
    fn carry_out_more(&self, name: &str, more: Box<MoreEffects>, taken: bool) {
        for watchers in more.watchers {
            watchers.notify_waiters();
        }
        for waiter in more.waiters {
            waiter.notify_one();
        }
        // Last, so that a subscriber that panics costs nobody a wake-up.
        for fence in more.expired {
            self.events.expired(name, fence, taken);
        }
    }
}
