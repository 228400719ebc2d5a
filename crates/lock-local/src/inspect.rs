//! Reads tables for `holders` and `snapshot`, and changes nothing in them.

use std::{
    cmp::Reverse,
    ops::Bound::{Excluded, Unbounded},
};

use compact_str::CompactString;
use lock_core::{Fence, Holder, NameInUse};

use crate::{
    entry::{Entry, Key},
    owner::{Mode, Owner, Tick},
    shard::Shard,
    table::Table,
};

/// How many slots a snapshot reads before it unlocks the table: a few microseconds' worth.
const BATCH: usize = 128;

/// A [`NameInUse`] that can be made with no allocation, and so while a table is locked.
struct Usage {
    name: CompactString,
    fence: Option<Fence>,
    mode: Mode,
    waiters: usize,
}

/// The holders of a name, oldest first.
pub(crate) fn holders(shard: &Shard, key: Key) -> Vec<Holder> {
    let now = shard.clock.now();
    let mut owners: Vec<_> = shard.with_table(|table| {
        let entry = table.entry(key).map(|entry| &*entry);
        entry.into_iter().flat_map(Entry::owners).collect()
    });
    owners.sort_unstable();
    let pid = std::process::id();
    let holder = |(owner, deadline): (Owner, Tick)| {
        let mut holder = Holder::default();
        holder.fence = Some(owner.fence().filter(|_| deadline > now)?);
        (holder.mode, holder.pid) = (owner.mode(), Some(pid));
        Some(holder)
    };
    owners.into_iter().filter_map(holder).collect()
}

/// The names of a locker's table.
pub(crate) fn leases(shard: &Shard) -> Vec<NameInUse> {
    let now = shard.clock.now();
    one_for_each_name(scan(shard, |_, entry| {
        let in_time = || entry.owners().filter(|(_, deadline)| *deadline > now);
        let fence = in_time().filter_map(|(owner, _)| owner.fence()).max();
        let unclaimed = in_time()
            .filter(|(owner, _)| owner.fence().is_none())
            .count();
        let mode = match (fence, unclaimed) {
            (None, 0) => entry.first_waiter()?.mode(),
            _ => entry.owner.mode(),
        };
        Some(Usage {
            name: entry.name.clone(),
            fence,
            mode,
            waiters: unclaimed + entry.queue_len(),
        })
    }))
}

/// The names of a name queue's table. There, an owner still waits until its backend grants the lock.
pub(crate) fn turns(shard: &Shard) -> Vec<NameInUse> {
    let mut found = scan(shard, |table, entry| {
        let is_waiting = |(owner, _): &(Owner, Tick)| !table.granted.contains_key(owner);
        let waiters = entry.owners().filter(is_waiting).count() + entry.queue_len();
        (waiters > 0).then(|| Usage {
            name: entry.name.clone(),
            fence: None,
            mode: entry.owner.mode(),
            waiters,
        })
    });
    // Second, so that a waiter whose lock is granted meanwhile is not missed by both.
    let (mut batch, mut after) = (Vec::with_capacity(BATCH), Unbounded);
    loop {
        shard.with_table(|table| {
            for (owner, (name, fence)) in table.granted.range((after, Unbounded)).take(BATCH) {
                after = Excluded(*owner);
                batch.push(Usage {
                    name: name.clone(),
                    fence: Some(*fence),
                    mode: owner.mode(),
                    waiters: 0,
                });
            }
        });
        let is_last = batch.len() < BATCH;
        found.extend(batch.drain(..).map(NameInUse::from));
        if is_last {
            return one_for_each_name(found);
        }
    }
}

/// Describes, a batch at a time, every entry that lasts through the scan, and maybe others.
fn scan(shard: &Shard, describe: impl Fn(&Table, &Entry) -> Option<Usage>) -> Vec<NameInUse> {
    let (mut found, mut batch) = (Vec::new(), Vec::with_capacity(BATCH));
    let (mut start, mut size, mut layout) = (0, BATCH, None);
    loop {
        let is_last = shard.with_table(|table| {
            let entries = table.entries();
            if layout
                .replace(entries.layout())
                .is_some_and(|old| old != entries.layout())
            {
                // Entries have moved, so start again. Larger batches make sure that this ends.
                (start, size) = (0, size * 2);
            }
            let slots = entries.in_slots(start..start + size);
            batch.extend(slots.filter_map(|entry| describe(table, entry)));
            start += size;
            start >= entries.slots()
        });
        found.extend(batch.drain(..).map(NameInUse::from));
        if is_last {
            return found;
        }
    }
}

/// Merges what was seen of one name more than once, and keeps the latest holder.
fn one_for_each_name(mut found: Vec<NameInUse>) -> Vec<NameInUse> {
    found.sort_unstable_by(|a, b| (&a.name, Reverse(a.fence)).cmp(&(&b.name, Reverse(b.fence))));
    found.dedup_by(|other, kept| {
        let is_same = other.name == kept.name;
        if is_same {
            kept.waiters = kept.waiters.max(other.waiters);
        }
        is_same
    });
    found
}

impl From<Usage> for NameInUse {
    fn from(usage: Usage) -> Self {
        Self::new(usage.name, usage.fence, usage.mode, usage.waiters)
    }
}
