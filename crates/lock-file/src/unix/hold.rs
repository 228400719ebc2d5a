use std::sync::Arc;

use lock_core::{Fence, LockError};

use super::{lock_file::LockFile, store::Store};
use crate::{EVENTS, failure::Result};

/// A granted `flock`, which a drop frees.
pub(crate) struct Hold {
    store: Arc<Store>,
    name: Arc<str>,
    fence: Fence,
    /// Taken only by the drop.
    file: Option<Box<LockFile>>,
}

impl Hold {
    pub(super) fn new(store: &Arc<Store>, file: Box<LockFile>, fence: Fence) -> Self {
        Self {
            store: Arc::clone(store),
            name: Arc::clone(&file.name),
            fence,
            file: Some(file),
        }
    }

    pub(crate) fn name(&self) -> Arc<str> {
        Arc::clone(&self.name)
    }

    pub(crate) fn fence(&self) -> Fence {
        self.fence
    }

    /// Whether the name's path still leads to the locked file.
    pub(crate) fn in_place(&self) -> Result<bool> {
        (self.file.as_ref()).map_or(Ok(false), |file| file.opened.in_place())
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let Some(file) = self.file.take() else { return };
        match file.opened.unlock() {
            // Closing the file wakes the waiter, and sends our next acquire to the line.
            Ok(()) if file.dir.has(&file.line) => {}
            Ok(()) => self.store.park(file),
            Err(failure) => {
                EVENTS.failed(&LockError::backend_failed("release", &*self.name, failure));
            }
        }
    }
}
