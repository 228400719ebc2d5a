//! How the readers of one locker share a file lock, its fence and a place in the queue.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Instant,
};

use lock_local::NameQueue;
use tokio::sync::oneshot;

use crate::{acquire, failure::Result, hold::Grant, locked, os::Mode, store::Store};

/// No [`SharedGrant`] may be dropped under the mutex of `holding`, which its drop takes.
#[derive(Default)]
pub(crate) struct Readers {
    /// The reader with a name's turn waits for the file lock, on behalf of all.
    turns: NameQueue,
    /// The latest grant of each name.
    holding: Mutex<HashMap<Arc<str>, Weak<SharedGrant>>>,
    waiting: Mutex<BTreeMap<Arrival, oneshot::Sender<Arc<SharedGrant>>>>,
    arrivals: AtomicU64,
}

/// A name, when a reader began to wait for it, and a number to tell readers apart.
type Arrival = (Arc<str>, Instant, u64);

/// A shared file lock, which the last of its leases frees.
pub(crate) struct SharedGrant {
    pub(crate) grant: Grant,
    readers: Arc<Readers>,
}

/// Takes a reader off the list of those waiting when it is dropped.
struct Waiter<'a>(&'a Readers, Arrival);

impl Readers {
    /// Calls `waiting` whenever it has to wait for another process.
    pub(crate) async fn wait_for(
        self: &Arc<Self>,
        store: &Arc<Store>,
        name: &str,
        waiting: impl FnMut(),
    ) -> Result<Arc<SharedGrant>> {
        if let Some(shared) = self.join(name)? {
            return Ok(shared);
        }
        let (sender, mut admitted) = oneshot::channel();
        let arrival = (
            name.into(),
            Instant::now(),
            self.arrivals.fetch_add(1, Relaxed),
        );
        locked(&self.waiting).insert(arrival.clone(), sender);
        let waiter = Waiter(self, arrival);
        let lead = async {
            // The name has been checked, so this cannot fail.
            let _turn = self.turns.enter(name, || ()).await;
            if let Some(shared) = self.join(name)? {
                return Ok(shared);
            }
            let grant = acquire::wait_for(store, name, Mode::Shared, waiting).await?;
            drop(waiter);
            Ok(self.share(grant))
        };
        tokio::select! {
            biased;
            Ok(shared) = &mut admitted => Ok(shared),
            outcome = lead => outcome,
        }
    }

    pub(crate) async fn try_for(
        self: &Arc<Self>,
        store: &Arc<Store>,
        name: &str,
    ) -> Result<Option<Arc<SharedGrant>>> {
        if let Some(shared) = self.join(name)? {
            return Ok(Some(shared));
        }
        let grant = acquire::try_for(store, name, Mode::Shared).await?;
        Ok(grant.map(|grant| self.share(grant)))
    }

    /// The lock that other readers here hold, unless joining them could pass a writer.
    fn join(&self, name: &str) -> Result<Option<Arc<SharedGrant>>> {
        let shared = locked(&self.holding).get(name).and_then(Weak::upgrade);
        match shared {
            Some(it) if !it.grant.hold.has_waiters() && it.grant.hold.in_place()? => Ok(Some(it)),
            _ => Ok(None),
        }
    }

    /// Offers a grant to later readers, and hands it to those who came before the next writer.
    fn share(self: &Arc<Self>, grant: Grant) -> Arc<SharedGrant> {
        let (name, until) = (Arc::clone(&grant.name), grant.admits_until);
        let readers = Arc::clone(self);
        let shared = Arc::new(SharedGrant { grant, readers });
        locked(&self.holding).insert(Arc::clone(&name), Arc::downgrade(&shared));
        if let Some(until) = until {
            let (mut waiting, last) = (locked(&self.waiting), (name, until, u64::MAX));
            let earlier = waiting.range(..=&last).rev().map(|(arrival, _)| arrival);
            let earlier: Vec<_> = earlier.take_while(|it| it.0 == last.0).cloned().collect();
            let senders: Vec<_> = earlier.iter().flat_map(|it| waiting.remove(it)).collect();
            drop(waiting);
            for sender in senders {
                let _ = sender.send(Arc::clone(&shared));
            }
        }
        shared
    }
}

impl Drop for SharedGrant {
    fn drop(&mut self) {
        let (mut holding, name) = (locked(&self.readers.holding), &self.grant.name);
        if (holding.get(name)).is_some_and(|latest| latest.strong_count() == 0) {
            holding.remove(name);
        }
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        let _sender = locked(&self.0.waiting).remove(&self.1);
    }
}
