//! The state of one name that is in use.

use std::{collections::BTreeMap, hash::BuildHasher, iter::once, mem::replace};

use compact_str::CompactString;

use crate::{
    owner::{Mode, Owner, Tick},
    readers::{Reader, Readers},
    sync::{Arc, Hasher, Notify},
};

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
    /// The holder, or the waiter that was handed the name and has yet to claim it. Of several
    /// readers, the one whose deadline comes first.
    pub(crate) owner: Owner,
    pub(crate) deadline: Tick,
    /// Boxed, because most names never have any.
    pub(crate) audience: Option<Box<Audience>>,
}

/// Everyone with an interest in a name, besides its first owner.
#[derive(Default)]
pub(crate) struct Audience {
    /// The waiters by ticket, and so oldest first.
    pub(crate) queue: BTreeMap<Owner, Arc<Notify>>,
    /// The owners that share the name with the first.
    pub(crate) readers: Readers,
    /// Shared by the first owner's `lost()` futures.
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

    pub(crate) fn queue_len(&self) -> usize {
        self.audience.as_ref().map_or(0, |it| it.queue.len())
    }

    pub(crate) fn first_waiter(&self) -> Option<Owner> {
        self.audience.as_ref()?.queue.keys().next().copied()
    }

    /// Each with its deadline, which may have passed.
    pub(crate) fn owners(&self) -> impl Iterator<Item = (Owner, Tick)> {
        let readers = self.audience.iter().flat_map(|it| it.readers.iter());
        once((self.owner, self.deadline)).chain(readers)
    }

    /// Whether a newcomer can have the name at once, beside its owners.
    #[inline(always)]
    pub(crate) fn admits(&self, mode: Mode) -> bool {
        mode == Mode::Shared && self.owner.is_shared() && !self.has_waiters()
    }

    pub(crate) fn has_owner(&self, owner: Owner) -> bool {
        let audience = self.audience.as_ref();
        self.owner == owner || audience.is_some_and(|audience| audience.readers.contains(owner))
    }

    /// What wakes the `lost()` futures of `owner`, which has the name.
    pub(crate) fn watchers(&mut self, owner: Owner) -> Arc<Notify> {
        let audience = self.audience.get_or_insert_default();
        let watchers = audience.readers.watchers(owner);
        let watchers = watchers.unwrap_or(&mut audience.watchers);
        Arc::clone(watchers.get_or_insert_with(|| Arc::new(Notify::new())))
    }

    /// Makes `owner` one more reader of a name that is shared.
    pub(crate) fn add_reader(&mut self, owner: Owner, deadline: Tick) {
        let watchers = None;
        let reader = Reader { deadline, watchers };
        self.audience().readers.insert(owner, reader);
        self.put_earliest_first();
    }

    /// Replaces the owner `old` by `new`, with a deadline no earlier than `deadline`, and gives that.
    #[inline(always)]
    pub(crate) fn renew(&mut self, old: Owner, new: Owner, deadline: Tick) -> Option<Tick> {
        // Two calls can read the clock in one order and get here in the other.
        let deadline = if self.owner == old {
            (self.owner, self.deadline) = (new, self.deadline.max(deadline));
            self.deadline
        } else {
            let readers = &mut self.audience.as_mut()?.readers;
            let reader = readers.remove(old)?;
            let deadline = reader.deadline.max(deadline);
            readers.insert(new, Reader { deadline, ..reader });
            deadline
        };
        if new.is_shared() {
            self.put_earliest_first();
        }
        Some(deadline)
    }

    /// Puts the next reader in the first owner's place, if there is one, and gives the old owner.
    pub(crate) fn promote_reader(&mut self) -> Option<(Owner, Reader)> {
        let audience = self.audience.as_mut()?;
        let (owner, reader) = audience.readers.pop_earliest()?;
        let old = Reader {
            deadline: replace(&mut self.deadline, reader.deadline),
            watchers: replace(&mut audience.watchers, reader.watchers),
        };
        Some((replace(&mut self.owner, owner), old))
    }

    fn put_earliest_first(&mut self) {
        let audience = self.audience.as_ref();
        let next = audience.and_then(|audience| audience.readers.earliest());
        if next.is_some_and(|(next, _)| next < self.deadline)
            && let Some((owner, reader)) = self.promote_reader()
        {
            self.audience().readers.insert(owner, reader);
        }
    }
}
