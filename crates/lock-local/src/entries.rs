//! The entries of one table, in memory that follows their number.

use std::{cell::Cell, ops::Range};

use hashbrown::HashTable;

use crate::{
    entry::{Entry, Key},
    owner::Owner,
    sync::Hasher,
};

/// A hash table this small is not shrunk, so that a few names can come and go without allocating.
const SMALL: usize = 16;

#[repr(C)]
pub(crate) struct Entries {
    /// Most tables have one name at a time, which then touches no other cache line.
    first: Option<Entry>,
    rest: HashTable<Entry>,
    hasher: Hasher,
    /// How often an entry has moved to another slot.
    moves: Cell<u64>,
}

impl Entries {
    pub(crate) fn new(hasher: Hasher) -> Self {
        Self {
            first: None,
            rest: HashTable::with_capacity(3),
            hasher,
            moves: Cell::new(0),
        }
    }

    pub(crate) fn key<'a>(&self, name: &'a str) -> Key<'a> {
        Key::new(name, &self.hasher)
    }

    #[inline(always)]
    pub(crate) fn named(&mut self, key: Key) -> Option<&mut Entry> {
        self.find(key, |entry| entry.name == key.name)
    }

    /// The entry whose first owner this is. Quicker than [`named`](Self::named), since it compares no text.
    #[inline(always)]
    pub(crate) fn owned(&mut self, key: Key, owner: Owner) -> Option<&mut Entry> {
        self.find(key, |entry| entry.owner == owner)
    }

    #[inline(always)]
    fn find(&mut self, key: Key, is: impl Fn(&Entry) -> bool) -> Option<&mut Entry> {
        match &mut self.first {
            Some(first) if is(first) => Some(first),
            _ if self.rest.is_empty() => None,
            _ => self.rest.find_mut(key.hash, is),
        }
    }

    /// Adds the entry of a name that has none.
    #[inline(always)]
    pub(crate) fn insert(&mut self, key: Key, entry: Entry) {
        match &mut self.first {
            first @ None => *first = Some(entry),
            Some(_) => self.insert_in_rest(key, entry),
        }
    }

    #[inline(always)]
    pub(crate) fn remove(&mut self, key: Key, owner: Owner) {
        match &self.first {
            Some(first) if first.owner == owner => self.first = None,
            _ => self.remove_from_rest(key, owner),
        }
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Entry> {
        self.first.iter().chain(&self.rest)
    }

    /// An entry keeps its slot for as long as this stays the same.
    pub(crate) fn layout(&self) -> u64 {
        self.moves.get()
    }

    pub(crate) fn slots(&self) -> usize {
        1 + self.rest.num_buckets()
    }

    pub(crate) fn in_slots(&self, slots: Range<usize>) -> impl Iterator<Item = &Entry> {
        let slots = slots.start..slots.end.min(self.slots());
        slots.filter_map(|slot| match slot.checked_sub(1) {
            None => self.first.as_ref(),
            Some(bucket) => self.rest.get_bucket(bucket),
        })
    }

    fn insert_in_rest(&mut self, key: Key, entry: Entry) {
        let rehash = rehash(&self.hasher, &self.moves);
        self.rest.insert_unique(key.hash, entry, rehash);
    }

    fn remove_from_rest(&mut self, key: Key, owner: Owner) {
        if let Ok(slot) = self.rest.find_entry(key.hash, |entry| entry.owner == owner) {
            slot.remove();
        }
        if self.rest.num_buckets() > SMALL.max(self.rest.len() * 8) {
            let rehash = rehash(&self.hasher, &self.moves);
            self.rest.shrink_to((self.rest.len() * 2).max(3), rehash);
        }
    }
}

/// The hash table calls this for each entry that it moves.
fn rehash(hasher: &Hasher, moves: &Cell<u64>) -> impl Fn(&Entry) -> u64 {
    |entry| {
        moves.set(moves.get() + 1);
        Key::new(&entry.name, hasher).hash
    }
}
