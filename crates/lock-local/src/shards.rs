//! The tables of one locker, and the wait for a name.

use std::{future::poll_fn, hash::BuildHasher, task::Poll};

use lock_core::{
    Fence, Result,
    backend::{Events, check_name},
};
use smol_str::SmolStr;
use tokio::task::coop;

use crate::{
    clock::Clock,
    entry::{Key, Owner, Tick},
    reaper::Reaper,
    shard::Shard,
    sync::{Arc, Hasher, Notify, SHARDS},
    table::Grant,
};

pub(crate) struct Shards {
    /// Each has a count of its own, so that leases on different names share no cache line.
    shards: [Arc<Shard>; SHARDS],
    reaper: Reaper,
    clock: Clock,
    pub(crate) ttl: Option<Tick>,
    hasher: Hasher,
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
        }
    }

    #[inline]
    pub(crate) fn key(&self, name: &str) -> Result<Key> {
        check_name(name)?;
        Ok(Key {
            hash: self.hasher.hash_one(name),
            name: SmolStr::new(name),
        })
    }

    #[inline]
    pub(crate) fn shard(&self, key: &Key) -> &Arc<Shard> {
        // The table uses the lowest and the highest bits of the hash.
        &self.shards[(key.hash >> 32) as usize % SHARDS]
    }

    /// Takes the name if it is free.
    #[inline]
    pub(crate) fn try_take(&self, key: &Key) -> Option<Grant> {
        self.take_or(key, None, None).ok()
    }

    /// Takes the name, after those who already wait for it. `waiting` is called if there is a wait.
    #[inline]
    pub(crate) async fn take(&self, key: &Key, waiting: impl FnOnce()) -> Grant {
        // A loop of uncontended grants must not keep its thread from other tasks. A caller that has
        // to wait yields anyway, and so keeps the place that its first poll gives it.
        poll_fn(|cx| match coop::poll_proceed(cx) {
            Poll::Ready(budget) => {
                budget.made_progress();
                Poll::Ready(())
            }
            Poll::Pending if self.is_taken(key) => Poll::Ready(()),
            Poll::Pending => Poll::Pending,
        })
        .await;
        if let Some(grant) = self.try_take(key) {
            return grant;
        }
        waiting();
        self.wait(key).await
    }

    async fn wait(&self, key: &Key) -> Grant {
        let signal = Arc::new(Notify::new());
        let mut place = Place {
            shard: self.shard(key),
            key,
            ticket: None,
        };
        loop {
            // Refused after a signal means that the hand-over lapsed unclaimed: queue again.
            match self.take_or(key, place.ticket.take(), Some(&signal)) {
                Ok(grant) => return grant,
                Err(ticket) => place.ticket = ticket,
            }
            if self.ttl.is_some() {
                self.reaper.run_here();
            }
            signal.notified().await;
        }
    }

    /// Takes the name, or else joins its queue if there is a `signal` to be woken by.
    #[inline]
    fn take_or(
        &self,
        key: &Key,
        ticket: Option<Owner>,
        signal: Option<&Arc<Notify>>,
    ) -> Result<Grant, Option<Owner>> {
        let now = self.now();
        let (outcome, call_reaper) = self.shard(key).apply(key, |table, effects| {
            let grant = table.take(key, ticket, now, effects);
            let queue = || signal.map(|signal| table.enqueue(key, Arc::clone(signal), effects));
            (grant.ok_or_else(queue), effects.call_reaper)
        });
        if call_reaper {
            self.reaper.call();
        }
        outcome
    }

    /// The time, unless neither a deadline nor an event depends on it.
    #[inline]
    fn now(&self) -> Tick {
        if self.ttl.is_some() || Events::debug_wanted() {
            self.clock.now()
        } else {
            0
        }
    }

    #[cold]
    fn is_taken(&self, key: &Key) -> bool {
        self.shard(key)
            .with_table(|table| table.entry(key).is_some())
    }
}

/// A waiter's place in a queue. Dropped, it leaves, and passes on the name if it was handed that.
struct Place<'a> {
    shard: &'a Shard,
    key: &'a Key,
    ticket: Option<Owner>,
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket {
            self.shard.leave(self.key, ticket);
        }
    }
}
