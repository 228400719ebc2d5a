//! The further owners of a name that is shared.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    owner::{Owner, Tick},
    sync::{Arc, Notify},
};

pub(crate) struct Reader {
    pub(crate) deadline: Tick,
    /// Shared by this reader's `lost()` futures.
    pub(crate) watchers: Option<Arc<Notify>>,
}

/// Readers that can be found by owner and by deadline, each in logarithmic time.
#[derive(Default)]
pub(crate) struct Readers {
    by_owner: BTreeMap<Owner, Reader>,
    by_deadline: BTreeSet<(Tick, Owner)>,
}

impl Readers {
    pub(crate) fn contains(&self, owner: Owner) -> bool {
        self.by_owner.contains_key(&owner)
    }

    /// Each with its deadline.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (Owner, Tick)> {
        self.by_deadline.iter().map(|&(at, owner)| (owner, at))
    }

    pub(crate) fn watchers(&mut self, owner: Owner) -> Option<&mut Option<Arc<Notify>>> {
        Some(&mut self.by_owner.get_mut(&owner)?.watchers)
    }

    pub(crate) fn insert(&mut self, owner: Owner, reader: Reader) {
        self.by_deadline.insert((reader.deadline, owner));
        self.by_owner.insert(owner, reader);
    }

    pub(crate) fn remove(&mut self, owner: Owner) -> Option<Reader> {
        let reader = self.by_owner.remove(&owner)?;
        self.by_deadline.remove(&(reader.deadline, owner));
        Some(reader)
    }

    pub(crate) fn earliest(&self) -> Option<Tick> {
        self.by_deadline.first().map(|(deadline, _)| *deadline)
    }

    /// Removes the reader whose deadline comes first.
    #[inline]
    pub(crate) fn pop_earliest(&mut self) -> Option<(Owner, Reader)> {
        let &(_, owner) = self.by_deadline.first()?;
        Some((owner, self.remove(owner)?))
    }
}
