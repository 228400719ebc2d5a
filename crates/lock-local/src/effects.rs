//! What a rule leaves to be done once the table is unlocked.

use lock_core::Fence;

use crate::sync::{Arc, Notify};

pub(crate) enum Effect {
    /// A waiter was handed the name.
    WakeWaiter(Arc<Notify>),
    /// A lease that has `lost()` futures ended.
    WakeWatchers(Arc<Notify>),
    /// A lease was ended by its deadline.
    ReportExpiry(Fence),
}

#[derive(Default)]
pub(crate) struct Effects {
    /// Apart from the rest, so that a plain hand-over allocates nothing.
    pub(crate) first: Option<Effect>,
    pub(crate) rest: Vec<Effect>,
    /// The name went straight to another owner.
    pub(crate) taken: bool,
    /// The reaper must come sooner than it knows.
    pub(crate) call_reaper: bool,
}

impl Effects {
    #[inline(always)]
    pub(crate) fn push(&mut self, effect: Effect) {
        match &mut self.first {
            first @ None => *first = Some(effect),
            Some(_) => self.rest.push(effect),
        }
    }
}
