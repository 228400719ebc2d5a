use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use lock_core::{Deadliner, Fence, Lease, LockError, Result};

use super::site::Site;
use crate::{engine::Slot, lock};

/// A file or local lease, which counts towards `max_held` until it is released.
pub(super) struct SqliteLease {
    slot: Mutex<Option<Slot>>,
    lease: Box<dyn Lease>,
    /// A locker that connects later must find the in-process locks that this is one of.
    _site: Arc<Site>,
}

impl SqliteLease {
    pub(super) fn new(lease: Box<dyn Lease>, slot: Slot, site: Arc<Site>) -> Self {
        Self {
            slot: Mutex::new(Some(slot)),
            lease,
            _site: site,
        }
    }
}

#[async_trait]
impl Lease for SqliteLease {
    fn name(&self) -> &str {
        self.lease.name()
    }

    fn fence(&self) -> Fence {
        self.lease.fence()
    }

    fn deadliner(&self) -> Option<&dyn Deadliner> {
        None
    }

    async fn extend(&self) -> Result<()> {
        self.lease.extend().await
    }

    async fn release(&self) -> Result<()> {
        // First, so that the waiter that this lets in finds room.
        *lock(&self.slot) = None;
        self.lease.release().await
    }

    async fn lost(&self) -> LockError {
        self.lease.lost().await
    }
}
