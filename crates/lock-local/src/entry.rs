//! The state of one name that is in use.

use std::{collections::BTreeMap, hash::BuildHasher};

use compact_str::CompactString;
use lock_core::Fence;

use crate::sync::{Arc, Hasher, Notify};

/// Nanoseconds since the locker was built: half the size of an `Instant`, and fits an atomic.
pub(crate) type Tick = i64;

/// The deadline of a lease that cannot expire.
pub(crate) const NEVER: Tick = Tick::MAX;

/// A lease's fence or a waiter's ticket. Tickets start above the highest possible fence.
pub(crate) type Owner = u64;

pub(crate) const FIRST_TICKET: Owner = 1 << 63;

/// A name and its hash.
#[derive(Clone, Copy)]
pub(crate) struct Key<'a> {
    pub(crate) name: &'a str,
    pub(crate) hash: u64,
}

impl<'a> Key<'a> {
    #[inline]
    pub(crate) fn new(name: &'a str, hasher: &Hasher) -> Self {
        let hash = hasher.hash_one(name);
        Self { name, hash }
    }
}

pub(crate) struct Entry {
    /// Inline up to 24 bytes.
    pub(crate) name: CompactString,
    /// The holder, or the waiter that was handed the name and has yet to claim it.
    pub(crate) owner: Owner,
    pub(crate) deadline: Tick,
    /// Boxed, because most names never have any.
    pub(crate) audience: Option<Box<Audience>>,
}

/// Those who wait for the current owner's time to end.
#[derive(Default)]
pub(crate) struct Audience {
    /// The waiters by ticket, and so oldest first.
    pub(crate) queue: BTreeMap<Owner, Arc<Notify>>,
    /// Shared by the holder's `lost()` futures.
    pub(crate) watchers: Option<Arc<Notify>>,
    /// When the reaper will look at this name.
    pub(crate) timer: Option<Tick>,
}

impl Entry {
    pub(crate) fn audience(&mut self) -> &mut Audience {
        self.audience.get_or_insert_default()
    }

    pub(crate) fn has_waiters(&self) -> bool {
        let audience = self.audience.as_ref();
        audience.is_some_and(|audience| !audience.queue.is_empty())
    }
}

/// What a rule leaves to be done once the table is unlocked.
#[derive(Default)]
pub(crate) struct Effects {
    /// The waiter that was handed the name.
    pub(crate) next: Option<Arc<Notify>>,
    /// The watchers of the lease that ended.
    pub(crate) watchers: Option<Arc<Notify>>,
    /// The fence of a lease that was ended by its deadline.
    pub(crate) expired: Option<Fence>,
    /// The name went straight to another owner.
    pub(crate) taken: bool,
    /// The reaper must come sooner than it knows.
    pub(crate) call_reaper: bool,
}
