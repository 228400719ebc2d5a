use std::{sync::Arc, time::Instant};

use lock_core::{Fence, LockError};

use crate::{EVENTS, failure::Result, lock_file::LockFile, store::Store};

/// A granted file lock, which a drop frees.
pub(crate) struct Hold {
    store: Arc<Store>,
    /// Taken only by the drop.
    lock: Option<Box<LockFile>>,
}

/// A hold, with what its lease reports.
pub(crate) struct Grant {
    pub(crate) hold: Hold,
    pub(crate) name: Arc<str>,
    pub(crate) fence: Fence,
    /// Readers who began to wait by then are ahead of every writer, and may share this grant.
    pub(crate) admits_until: Option<Instant>,
}

impl Grant {
    pub(crate) fn new(
        store: &Arc<Store>,
        lock: Box<LockFile>,
        fence: Fence,
        admits_until: Option<Instant>,
    ) -> Self {
        let (store, name) = (Arc::clone(store), Arc::clone(&lock.name));
        let hold = Hold {
            store,
            lock: Some(lock),
        };
        Self {
            hold,
            name,
            fence,
            admits_until,
        }
    }
}

impl Hold {
    pub(crate) fn has_waiters(&self) -> bool {
        self.lock.as_ref().is_some_and(|lock| lock.has_waiters())
    }

    /// Whether the name's path still leads to the locked file.
    pub(crate) fn in_place(&self) -> Result<bool> {
        (self.lock.as_ref()).map_or(Ok(false), |lock| lock.file.in_place())
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let Some(lock) = self.lock.take() else { return };
        // A waiter makes its marker and then tries the lock, so one of us sees the other.
        match lock.file.unlock() {
            // The file is not kept, which sends our next acquire to the back of the queue.
            Ok(()) if lock.has_waiters() => lock.file.wake_watchers(),
            Ok(()) => self.store.idle.keep(lock),
            Err(failure) => {
                EVENTS.failed(&LockError::backend_failed("release", &*lock.name, failure));
            }
        }
    }
}
