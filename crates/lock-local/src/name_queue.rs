use std::fmt;

use compact_str::CompactString;
use lock_core::{Fence, NameInUse, Result, backend::check_name};

use crate::{
    entry::Key,
    inspect,
    owner::{Mode, Owner},
    shard::Shard,
    shards::Shards,
    sync::Arc,
    table::Grant,
};

/// The first-come, first-served queue of a [`LocalLocker`](crate::LocalLocker), without expiry,
/// fences or events. Other backends put it in front of their own locks, so that only one writer
/// of a process, or one run of its readers, competes for each name. Clones share their queues.
#[derive(Clone)]
pub struct NameQueue(Arc<Shards>);

/// The head of a name's queue, which readers can share. Dropping it lets the next waiter in.
#[must_use = "dropping a turn lets the next waiter in"]
pub struct Turn {
    shard: Arc<Shard>,
    name: CompactString,
    hash: u64,
    owner: Owner,
}

impl NameQueue {
    /// Waits for the turn at `name`, and calls `waiting` if that is not at once. A dropped future
    /// leaves the queue, and passes the turn on if it had it.
    ///
    /// # Errors
    ///
    /// [`NameRejected`](lock_core::LockError::NameRejected).
    pub async fn enter(&self, name: &str, waiting: impl FnMut()) -> Result<Turn> {
        self.enter_as(name, Mode::Exclusive, waiting).await
    }

    /// Takes the turn at `name` if nobody has it.
    ///
    /// # Errors
    ///
    /// [`NameRejected`](lock_core::LockError::NameRejected).
    pub fn try_enter(&self, name: &str) -> Result<Option<Turn>> {
        self.try_enter_as(name, Mode::Exclusive)
    }

    /// As [`enter`](Self::enter), in either mode. Readers share their turn, and wait only for the
    /// writers that came before them.
    ///
    /// # Errors
    ///
    /// [`NameRejected`](lock_core::LockError::NameRejected).
    pub async fn enter_as(&self, name: &str, mode: Mode, waiting: impl FnMut()) -> Result<Turn> {
        check_name(name)?;
        let key = self.0.key(name);
        let grant = match self.0.take(key, mode) {
            Ok(grant) => grant,
            Err(mut waiter) => waiter.wait(waiting).await,
        };
        Ok(self.turn(key, mode, grant))
    }

    /// As [`try_enter`](Self::try_enter), in either mode. A reader is refused only if a writer has the
    /// turn or waits for it.
    ///
    /// # Errors
    ///
    /// [`NameRejected`](lock_core::LockError::NameRejected).
    pub fn try_enter_as(&self, name: &str, mode: Mode) -> Result<Option<Turn>> {
        check_name(name)?;
        let key = self.0.key(name);
        let turn = |grant| self.turn(key, mode, grant);
        Ok(self.0.try_take(key, mode).map(turn))
    }

    /// The names in use, for a backend's [`snapshot`](lock_core::Inspect::snapshot). A turn counts as
    /// a waiter until it is [`granted`](Turn::granted), and then as a holder until it is dropped.
    pub fn snapshot(&self) -> Vec<NameInUse> {
        self.0.iter().flat_map(inspect::turns).collect()
    }

    fn turn(&self, key: Key, mode: Mode, grant: Grant) -> Turn {
        Turn {
            shard: Arc::clone(self.0.shard(key)),
            name: key.name.into(),
            hash: key.hash,
            owner: Owner::new(grant.fence.get(), mode),
        }
    }
}

impl Default for NameQueue {
    fn default() -> Self {
        Self(Arc::new(Shards::new(None)))
    }
}

impl Turn {
    /// The name whose turn this is.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether this is a reader's turn.
    pub fn is_shared(&self) -> bool {
        self.owner.is_shared()
    }

    /// Notes that the backend has granted its lock with `fence`, for [`NameQueue::snapshot`].
    pub fn granted(&self, fence: Fence) {
        let grant = (self.name.clone(), fence);
        (self.shard).with_table(|table| table.granted.insert(self.owner, grant));
    }

    /// Lets the next waiter in, as a drop does. A turn that was [`granted`](Self::granted) stays in
    /// the snapshot as a holder, so a reader's lease can keep it without holding up a writer.
    pub fn step_aside(&self) {
        self.shard.leave(self.key(), self.owner);
    }

    fn key(&self) -> Key<'_> {
        let (name, hash) = (self.name(), self.hash);
        Key { name, hash }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.shard.apply(self.key(), |table, effects| {
            table.granted.remove(&self.owner);
            table.leave(self.key(), self.owner, || self.shard.clock.now(), effects);
        });
    }
}

impl fmt::Debug for NameQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NameQueue").finish_non_exhaustive()
    }
}

impl fmt::Debug for Turn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Turn").field(&self.name()).finish()
    }
}
