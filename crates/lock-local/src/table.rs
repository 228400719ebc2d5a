//! The lock rules, as synchronous code that is told the time and says whom to wake.
//!
//! 1. A name has an entry exactly while it has owners: one writer, or any number of readers.
//!    Waiters of both modes queue behind them. A reader joins readers only if nobody waits.
//! 2. When the last owner's time ends, the oldest waiter becomes the owner in the same step, so
//!    nobody can jump the queue. It has one lifetime in which to claim a fence and a fresh deadline.
//!    Readers at the head of the queue likewise become owners as soon as only readers own the name.
//! 3. Every rule that is told the time first ends the owners whose deadlines have come. The reaper
//!    only makes sure that somebody looks.
//! 4. A name with waiters has a timer, at or before its first deadline. Other names are swept lazily,
//!    so that an uncontended grant sets no timer.

use std::collections::{BTreeMap, BTreeSet};

use compact_str::CompactString;
use lock_core::Fence;

use crate::{
    effects::Effects,
    entries::Entries,
    entry::{Entry, Key},
    owner::{FIRST_TICKET, Mode, NEVER, Owner, Tick},
    sync::{Arc, Hasher, Notify},
};

/// A name won: its fence, and its lifetime.
#[derive(Clone, Copy)]
pub(crate) struct Grant {
    pub(crate) fence: Fence,
    pub(crate) at: Tick,
    pub(crate) deadline: Tick,
}

/// A place in a queue.
pub(crate) struct Place {
    pub(crate) ticket: Owner,
    /// Given when the name is handed to this ticket.
    pub(crate) signal: Arc<Notify>,
}

// The fields that every grant touches come first, to share a cache line with the mutex.
#[repr(C)]
pub(crate) struct Table {
    fence: Fence,
    entries: Entries,
    /// When the reaper has been asked to come.
    due: Tick,
    sweep_at: Tick,
    ttl: Option<Tick>,
    next_ticket: u64,
    timers: BTreeSet<(Tick, CompactString)>,
    /// Only for a name queue's snapshot: the turns that got their backend's lock, and its fence.
    pub(crate) granted: BTreeMap<Owner, (CompactString, Fence)>,
}

impl Table {
    pub(crate) fn new(ttl: Option<Tick>, floor: Fence, hasher: Hasher) -> Self {
        Self {
            fence: floor,
            entries: Entries::new(hasher),
            due: NEVER,
            sweep_at: NEVER,
            ttl,
            next_ticket: FIRST_TICKET,
            timers: BTreeSet::new(),
            granted: BTreeMap::new(),
        }
    }

    /// Grants the name if it is free for `mode`, or was handed to `ticket`.
    #[inline(always)]
    pub(crate) fn take(
        &mut self,
        key: Key,
        mode: Mode,
        ticket: Option<Owner>,
        now: Tick,
        effects: &mut Effects,
    ) -> Option<Grant> {
        // `Fence::from_clock` leaves more room to count in than centuries of grants can use.
        let fence = Fence::new(self.fence.get() + 1)?;
        let owner = Owner::new(fence.get(), mode);
        let mut deadline = self.lifetime_from(now);
        match self.entries.named(key) {
            None => {
                let entry = Entry {
                    name: key.name.into(),
                    owner,
                    deadline,
                    audience: None,
                };
                self.entries.insert(key, entry);
            }
            Some(entry) if entry.deadline <= now => {
                return self.take_over(key, mode, ticket, now, effects);
            }
            Some(entry) => match ticket.and_then(|ticket| entry.renew(ticket, owner, deadline)) {
                Some(claimed) => deadline = claimed,
                None if entry.admits(mode) => entry.add_reader(owner, deadline),
                None => return None,
            },
        }
        self.fence = fence;
        // An overdue reaper may be on a runtime that stands idle, so this one is asked too.
        if deadline < self.due || self.due < now {
            self.sweep_at = self.sweep_at.min(deadline);
            (self.due, effects.call_reaper) = (deadline, true);
        } else if deadline < self.sweep_at {
            self.sweep_at = deadline;
        }
        Some(Grant {
            fence,
            at: now,
            deadline,
        })
    }

    #[cold]
    fn take_over(
        &mut self,
        key: Key,
        mode: Mode,
        ticket: Option<Owner>,
        now: Tick,
        effects: &mut Effects,
    ) -> Option<Grant> {
        self.expire(key, now, effects);
        let grant = self.take(key, mode, ticket, now, effects);
        effects.taken |= grant.is_some();
        grant
    }

    /// Joins the queue of a name that `take` has just refused.
    pub(crate) fn enqueue(&mut self, key: Key, mode: Mode, effects: &mut Effects) -> Place {
        let signal = Arc::new(Notify::new());
        let ticket = Owner::new(self.next_ticket, mode);
        self.next_ticket += 1;
        if let Some(entry) = self.entry(key) {
            entry.audience().queue.insert(ticket, Arc::clone(&signal));
        }
        if let Some(deadline) = self.set_timer(key) {
            self.call_reaper(deadline, effects);
        }
        Place { ticket, signal }
    }

    /// Frees the name, if `owner` still has it.
    #[inline(always)]
    pub(crate) fn release(
        &mut self,
        key: Key,
        owner: Owner,
        now: Tick,
        effects: &mut Effects,
    ) -> Option<()> {
        // No other owner's deadline comes before the first's.
        if self
            .entries
            .owned(key, owner)
            .is_none_or(|entry| entry.deadline <= now)
        {
            self.held(key, owner, now, effects)?;
        }
        self.leave(key, owner, || now, effects);
        Some(())
    }

    /// Gives up whatever `owner` has, the name or a place in its queue, and lets in the waiters that
    /// it kept out. The time is asked for only if there are any. False if it had nothing.
    #[inline(always)]
    pub(crate) fn leave(
        &mut self,
        key: Key,
        owner: Owner,
        now: impl Fn() -> Tick,
        effects: &mut Effects,
    ) -> bool {
        match self.entries.owned(key, owner) {
            Some(entry) if entry.audience.is_none() => self.entries.remove(key, owner),
            _ => return self.leave_company(key, owner, now, effects),
        }
        true
    }

    /// As [`leave`](Self::leave), where others have an interest in the name.
    #[inline(never)]
    fn leave_company(
        &mut self,
        key: Key,
        owner: Owner,
        now: impl Fn() -> Tick,
        effects: &mut Effects,
    ) -> bool {
        let ttl = self.ttl;
        let lifetime = || ttl.map_or(NEVER, |ttl| now() + ttl);
        let Some(entry) = self.entries.owned(key, owner) else {
            let entry = self.entry(key);
            return entry.is_some_and(|entry| leave_audience(entry, owner, lifetime, effects));
        };
        if let Some(watchers) = entry.audience().watchers.take() {
            effects.wake_watchers(watchers);
        }
        if owner.is_shared() && entry.promote_reader().is_some() {
            return true;
        }
        if let Some((ticket, signal)) = entry.audience().queue.pop_first() {
            (entry.owner, entry.deadline) = (ticket, lifetime());
            effects.wake_waiter(signal);
            effects.taken = true;
            admit_readers(entry, lifetime, effects);
            return true;
        }
        if let Some(timer) = entry.audience().timer {
            self.timers.remove(&(timer, key.name.into()));
        }
        self.entries.remove(key, owner);
        true
    }

    /// The entry, if `owner` still has the name.
    pub(crate) fn held(
        &mut self,
        key: Key,
        owner: Owner,
        now: Tick,
        effects: &mut Effects,
    ) -> Option<&mut Entry> {
        self.settle(key, now, effects);
        if owner.is_shared() {
            return self.entry(key).filter(|entry| entry.has_owner(owner));
        }
        self.entries.owned(key, owner)
    }

    /// Gives `owner` a full lifetime, if it still has the name, and returns the new deadline.
    pub(crate) fn extend(
        &mut self,
        key: Key,
        owner: Owner,
        now: Tick,
        effects: &mut Effects,
    ) -> Option<Tick> {
        let deadline = self.lifetime_from(now);
        let entry = self.held(key, owner, now, effects)?;
        entry.renew(owner, owner, deadline)
    }

    /// Ends the owners whose deadlines have come. Returns what that did, and when to come again.
    pub(crate) fn reap(&mut self, now: Tick) -> (Vec<(CompactString, Effects)>, Tick) {
        let mut names = Vec::new();
        while self.timers.first().is_some_and(|(at, _)| *at <= now) {
            names.extend(self.timers.pop_first().map(|(_, name)| name));
        }
        if self.sweep_at <= now {
            self.sweep(now, &mut names);
        }
        let reaped = names.into_iter().map(|name| {
            let (key, mut effects) = (self.entries.key(&name), Effects::default());
            if let Some(audience) = self.entry(key).and_then(|entry| entry.audience.as_mut()) {
                audience.timer.take_if(|at| *at <= now);
            }
            self.settle(key, now, &mut effects);
            self.set_timer(key);
            (name, effects)
        });
        let reaped = reaped.collect();
        let next_timer = self.timers.first().map_or(NEVER, |(at, _)| *at);
        self.due = self.sweep_at.min(next_timer);
        (reaped, self.due)
    }

    /// Notes that the reaper may not come after all, so that the next grant calls one.
    pub(crate) fn forget_reaper(&mut self) {
        self.due = NEVER;
    }

    pub(crate) fn entry(&mut self, key: Key) -> Option<&mut Entry> {
        self.entries.named(key)
    }

    pub(crate) fn entries(&self) -> &Entries {
        &self.entries
    }

    /// Lists the names past their deadline, and plans the next sweep.
    fn sweep(&mut self, now: Tick, expired: &mut Vec<CompactString>) {
        let renewed = self.lifetime_from(now);
        let mut earliest = NEVER;
        for entry in self.entries.iter() {
            if entry.deadline > now {
                earliest = earliest.min(entry.deadline);
                continue;
            }
            expired.push(entry.name.clone());
            // A waiter or another reader may own it next.
            if entry.audience.is_some() {
                earliest = earliest.min(renewed);
            }
        }
        // At most four sweeps a lifetime, so their cost stays in proportion to the grants.
        self.sweep_at = earliest.max(now + (renewed - now) / 4);
    }

    /// Ends the name's owners whose deadlines have come.
    #[inline(always)]
    fn settle(&mut self, key: Key, now: Tick, effects: &mut Effects) {
        if self.entry(key).is_some_and(|entry| entry.deadline <= now) {
            self.expire(key, now, effects);
        }
    }

    #[cold]
    fn expire(&mut self, key: Key, now: Tick, effects: &mut Effects) {
        while let Some(entry) = self.entry(key).filter(|entry| entry.deadline <= now) {
            let owner = entry.owner;
            self.leave(key, owner, || now, effects);
            if let Some(fence) = owner.fence() {
                effects.report_expiry(fence);
            }
        }
    }

    /// Gives the name a timer if it needs one and has none, and returns its time.
    fn set_timer(&mut self, key: Key) -> Option<Tick> {
        let entry = self.entry(key)?;
        let deadline = entry.deadline;
        if deadline == NEVER || !entry.has_waiters() || entry.audience().timer.is_some() {
            return None;
        }
        entry.audience().timer = Some(deadline);
        self.timers.insert((deadline, key.name.into()));
        Some(deadline)
    }

    fn call_reaper(&mut self, at: Tick, effects: &mut Effects) {
        effects.call_reaper |= at < self.due;
        self.due = self.due.min(at);
    }

    #[inline(always)]
    fn lifetime_from(&self, now: Tick) -> Tick {
        self.ttl.map_or(NEVER, |ttl| now + ttl)
    }
}

/// Takes a waiter, or a reader other than the first, out of `entry`. False if it is neither.
fn leave_audience(
    entry: &mut Entry,
    owner: Owner,
    lifetime: impl Fn() -> Tick,
    effects: &mut Effects,
) -> bool {
    let Some(audience) = &mut entry.audience else {
        return false;
    };
    if audience.queue.remove(&owner).is_some() {
        admit_readers(entry, lifetime, effects);
        return true;
    }
    let Some(reader) = audience.readers.remove(owner) else {
        return false;
    };
    if let Some(watchers) = reader.watchers {
        effects.wake_watchers(watchers);
    }
    true
}

/// Hands a name that readers own to the readers at the head of its queue too.
fn admit_readers(entry: &mut Entry, lifetime: impl Fn() -> Tick, effects: &mut Effects) {
    let mut deadline = None;
    while entry.owner.is_shared()
        && let Some(head) = entry.audience().queue.first_entry()
        && head.key().is_shared()
    {
        let (ticket, signal) = head.remove_entry();
        entry.add_reader(ticket, *deadline.get_or_insert_with(&lifetime));
        effects.wake_waiter(signal);
    }
}
