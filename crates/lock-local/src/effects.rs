//! What a rule leaves to be done once the table is unlocked.

use lock_core::Fence;

use crate::sync::{Arc, Notify};

#[derive(Default)]
pub(crate) struct Effects {
    /// A waiter that was handed the name.
    pub(crate) waiter: Option<Arc<Notify>>,
    /// The watchers of a lease that ended.
    pub(crate) watchers: Option<Arc<Notify>>,
    /// Boxed, because only readers and deadlines lead to more.
    pub(crate) more: Option<Box<MoreEffects>>,
    /// The name went straight to another owner.
    pub(crate) taken: bool,
    /// The reaper must come sooner than it knows.
    pub(crate) call_reaper: bool,
}

#[derive(Default)]
pub(crate) struct MoreEffects {
    pub(crate) waiters: Vec<Arc<Notify>>,
    pub(crate) watchers: Vec<Arc<Notify>>,
    /// The fences of the leases that were ended by their deadlines.
    pub(crate) expired: Vec<Fence>,
}

impl Effects {
    #[inline(always)]
    pub(crate) fn wake_waiter(&mut self, signal: Arc<Notify>) {
        match &mut self.waiter {
            waiter @ None => *waiter = Some(signal),
            Some(_) => self.more().waiters.push(signal),
        }
    }

    #[inline(always)]
    pub(crate) fn wake_watchers(&mut self, signal: Arc<Notify>) {
        match &mut self.watchers {
            watchers @ None => *watchers = Some(signal),
            Some(_) => self.more().watchers.push(signal),
        }
    }

    pub(crate) fn report_expiry(&mut self, fence: Fence) {
        self.more().expired.push(fence);
    }

    #[cold]
    fn more(&mut self) -> &mut MoreEffects {
        self.more.get_or_insert_default()
    }
}
