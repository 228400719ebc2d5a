use std::{fmt, sync::Arc};

use async_trait::async_trait;

use super::slots::{Slot, Slots};
use crate::{Deadliner, Fence, Lease, LockError, Result};

/// A [`Lease`] on one slot of some [`Permits`](crate::Permits). Dropping it frees the slot.
///
/// Its name is that of the slot's own lock, and its fence is above that of the slot's earlier
/// holders. The fences of different slots are in no order, so fence one resource for each slot.
#[must_use = "dropping a permit frees its slot"]
pub struct Permit {
    // Dropped in this order: the slot is free before a waiter is told.
    lease: Box<dyn Lease>,
    notice: FreedNotice,
}

/// Tells the waiters of this process which slot to try.
struct FreedNotice {
    slots: Arc<Slots>,
    number: usize,
}

impl FreedNotice {
    fn send(&self) {
        self.slots.note_freed(self.number);
    }
}

impl Drop for FreedNotice {
    fn drop(&mut self) {
        self.send();
    }
}

impl Permit {
    pub(super) fn new(slots: &Arc<Slots>, Slot { number, lease }: Slot) -> Self {
        slots.note_taken(number);
        let slots = Arc::clone(slots);
        let notice = FreedNotice { slots, number };
        Self { lease, notice }
    }

    /// Which slot this is, from 0 to one less than the number of permits.
    pub fn slot(&self) -> usize {
        self.notice.number
    }
}

#[async_trait]
impl Lease for Permit {
    fn name(&self) -> &str {
        self.lease.name()
    }

    fn fence(&self) -> Fence {
        self.lease.fence()
    }

    fn deadliner(&self) -> Option<&dyn Deadliner> {
        self.lease.deadliner()
    }

    async fn extend(&self) -> Result<()> {
        self.lease.extend().await
    }

    async fn release(&self) -> Result<()> {
        let released = self.lease.release().await;
        self.notice.send();
        released
    }

    async fn lost(&self) -> LockError {
        self.lease.lost().await
    }
}

impl fmt::Debug for Permit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Permit").field(&self.lease).finish()
    }
}
