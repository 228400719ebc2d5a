//! The tables of one locker, and the wait for a name.

use std::{
    future::poll_fn,
    pin::pin,
    task::{Context, Waker},
};

use lock_core::{Fence, backend::Events};
use tokio::task::coop;

use crate::{
    clock::Clock,
    effects::Effects,
    entry::Key,
    marks::Marks,
    owner::{Mode, Owner, Tick},
    reaper::Reaper,
    shard::Shard,
    sync::{Arc, Hasher, SHARDS},
    table::{Grant, Place, Table},
};

/// Tokio's budget is made for operations like a socket read, which take as long as many grants.
const GRANTS_PER_BUDGET_UNIT: u64 = 32;

pub(crate) struct Shards {
    /// Each has a count of its own, so that leases on different names share no cache line.
    shards: [Arc<Shard>; SHARDS],
    reaper: Reaper,
    clock: Clock,
    pub(crate) ttl: Option<Tick>,
    hasher: Hasher,
    pub(crate) marks: Marks,
}

impl Shards {
    pub(crate) fn new(ttl: Option<Tick>) -> Self {
        let (floor, hasher, clock) = (Fence::from_clock(), Hasher::default(), Clock::start());
        let shards =
            std::array::from_fn(|_| Arc::new(Shard::new(ttl, floor, hasher.clone(), clock)));
        Self {
            reaper: Reaper::new(&shards, clock),
            shards,
            clock,
            ttl,
            hasher,
            marks: Marks::default(),
        }
    }

    #[inline(always)]
    pub(crate) fn key<'a>(&self, name: &'a str) -> Key<'a> {
        Key::new(name, &self.hasher)
    }

    #[inline(always)]
    pub(crate) fn shard(&self, key: Key) -> &Arc<Shard> {
        // The table uses the lowest and the highest bits of the hash.
        &self.shards[(key.hash >> 32) as usize % SHARDS]
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Shard> {
        self.shards.iter().map(|shard| &**shard)
    }

    /// Takes the name if it is free for `mode`.
    #[inline(always)]
    pub(crate) fn try_take(&self, key: Key, mode: Mode) -> Option<Grant> {
        self.take_or(key, mode, None, |_, _| ()).ok()
    }

    /// Takes the name if it is free for `mode`, and else joins its queue. Not async, since building and moving
    /// a future costs about as much as an uncontended grant.
    #[inline(always)]
    pub(crate) fn take<'a>(&'a self, key: Key<'a>, mode: Mode) -> Result<Grant, Waiter<'a>> {
        // A loop of uncontended grants must not keep its thread from other tasks. A caller that has
        // to wait yields anyway, and so keeps the place that its first poll gives it.
        let place = if coop::has_budget_remaining() || self.must_wait(key, mode) {
            match self.take_or_queue(key, mode, None) {
                Ok(grant) => {
                    if grant.fence.get().is_multiple_of(GRANTS_PER_BUDGET_UNIT) {
                        spend_budget();
                    }
                    return Ok(grant);
                }
                Err(place) => Some(place),
            }
        } else {
            None
        };
        Err(Waiter {
            shards: self,
            key,
            mode,
            place,
        })
    }

    #[inline(always)]
    fn take_or_queue(&self, key: Key, mode: Mode, ticket: Option<Owner>) -> Result<Grant, Place> {
        self.take_or(key, mode, ticket, |table, effects| {
            table.enqueue(key, mode, effects)
        })
    }

    /// Takes the name, or else runs `refused` in the same step.
    #[inline(always)]
    fn take_or<R>(
        &self,
        key: Key,
        mode: Mode,
        ticket: Option<Owner>,
        refused: impl FnOnce(&mut Table, &mut Effects) -> R,
    ) -> Result<Grant, R> {
        let now = self.now();
        let (outcome, call_reaper) = self.shard(key).apply(
            key,
            #[inline(always)]
            |table, effects| {
                let grant = table.take(key, mode, ticket, now, effects);
                (
                    grant.ok_or_else(|| refused(table, effects)),
                    effects.call_reaper,
                )
            },
        );
        if call_reaper {
            self.reaper.call();
        }
        outcome
    }

    /// The time, unless neither a deadline nor an event depends on it.
    #[inline(always)]
    fn now(&self) -> Tick {
        if self.ttl.is_some() || Events::debug_wanted() {
            self.clock.now()
        } else {
            0
        }
    }

    #[cold]
    fn must_wait(&self, key: Key, mode: Mode) -> bool {
        self.shard(key)
            .with_table(|table| table.entry(key).is_some_and(|entry| !entry.admits(mode)))
    }
}

fn spend_budget() {
    let budget = coop::poll_proceed(&mut Context::from_waker(Waker::noop()));
    let _ = budget.map(|budget| budget.made_progress());
}

/// A caller that did not get its name at once. Dropped, it leaves the queue, and passes the name on
/// if it was handed that.
pub(crate) struct Waiter<'a> {
    shards: &'a Shards,
    pub(crate) key: Key<'a>,
    mode: Mode,
    /// `None` for one that only has to let other tasks run first.
    place: Option<Place>,
}

impl Waiter<'_> {
    /// Waits for the name, and calls `waiting` on taking a place in its queue.
    pub(crate) async fn wait(&mut self, mut waiting: impl FnMut()) -> Grant {
        loop {
            if let Some(place) = &self.place {
                waiting();
                let mut signal = pin!(place.signal.notified());
                poll_fn(|cx| {
                    let poll = signal.as_mut().poll(cx);
                    // At every poll, since a future can move to another runtime.
                    if poll.is_pending() && self.shards.ttl.is_some() {
                        self.shards.reaper.run_here();
                    }
                    poll
                })
                .await;
            } else {
                coop::consume_budget().await;
            }
            // This is refused if the hand-over lapsed unclaimed, and the waiter then queues again.
            let ticket = self.place.take().map(|place| place.ticket);
            match self.shards.take_or_queue(self.key, self.mode, ticket) {
                Ok(grant) => return grant,
                Err(place) => self.place = Some(place),
            }
        }
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        if let Some(place) = &self.place {
            self.shards.shard(self.key).leave(self.key, place.ticket);
        }
    }
}
