//! The further owners of a name that is shared.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use crate::{
    owner::{Owner, Tick},
    sync::{Arc, Notify},
};

pub(crate) struct Reader {
    pub(crate) deadline: Tick,
    /// Shared by this reader's `lost()` futures.
    pub(crate) watchers: Option<Arc<Notify>>,
}

/// How many readers are kept in a plain list, which is quicker than trees while it is short.
const SHORT: usize = 128;

/// Readers that can be found by owner and by deadline, each in logarithmic time.
#[derive(Default)]
pub(crate) struct Readers {
    /// In the order of their deadlines, which is the order in which most come, and leave.
    list: VecDeque<(Owner, Reader)>,
    /// Those that found the list full, or came out of order.
    by_owner: BTreeMap<Owner, Reader>,
    by_deadline: BTreeSet<(Tick, Owner)>,
}

impl Readers {
    pub(crate) fn contains(&self, owner: Owner) -> bool {
        self.position(owner).is_some() || self.by_owner.contains_key(&owner)
    }

    /// Each with its deadline.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (Owner, Tick)> {
        let listed = self.list.iter().map(|(owner, it)| (*owner, it.deadline));
        listed.chain(self.by_deadline.iter().map(|&(at, owner)| (owner, at)))
    }

    pub(crate) fn watchers(&mut self, owner: Owner) -> Option<&mut Option<Arc<Notify>>> {
        let reader = match self.position(owner) {
            Some(index) => &mut self.list.get_mut(index)?.1,
            None => self.by_owner.get_mut(&owner)?,
        };
        Some(&mut reader.watchers)
    }

    pub(crate) fn insert(&mut self, owner: Owner, reader: Reader) {
        let last = self.list.back().map(|(_, last)| last.deadline);
        if self.list.len() < SHORT && last <= Some(reader.deadline) {
            return self.list.push_back((owner, reader));
        }
        self.by_deadline.insert((reader.deadline, owner));
        self.by_owner.insert(owner, reader);
    }

    pub(crate) fn remove(&mut self, owner: Owner) -> Option<Reader> {
        if let Some(index) = self.position(owner) {
            return self.list.remove(index).map(|(_, reader)| reader);
        }
        let reader = self.by_owner.remove(&owner)?;
        self.by_deadline.remove(&(reader.deadline, owner));
        Some(reader)
    }

    /// The first deadline, and whose it is.
    pub(crate) fn earliest(&self) -> Option<(Tick, Owner)> {
        let listed = self.list.front().map(|(owner, it)| (it.deadline, *owner));
        listed
            .into_iter()
            .chain(self.by_deadline.first().copied())
            .min()
    }

    /// Removes the reader whose deadline comes first.
    #[inline]
    pub(crate) fn pop_earliest(&mut self) -> Option<(Owner, Reader)> {
        let (_, owner) = self.earliest()?;
        Some((owner, self.remove(owner)?))
    }

    fn position(&self, owner: Owner) -> Option<usize> {
        self.list.iter().position(|(listed, _)| *listed == owner)
    }
}
