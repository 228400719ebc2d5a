//! A `flock` that is taken on the blocking pool for a future that may be dropped meanwhile.

use std::sync::{Arc, Mutex};

use super::opened::Opened;
use crate::{failure::Result, locked};

/// The future's end. Dropping it frees the lock at once, and keeps it from being taken later.
#[derive(Default)]
pub(super) struct Claimant(Claim);

/// The blocking step's end.
#[derive(Clone, Default)]
pub(super) struct Claim(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    holding: Option<Arc<Opened>>,
    abandoned: bool,
}

impl Claimant {
    pub(super) fn claim(&self) -> Claim {
        self.0.clone()
    }

    /// Leaves the lock held.
    pub(super) fn keep(self) {
        locked(&self.0.0).holding = None;
    }
}

impl Drop for Claimant {
    fn drop(&mut self) {
        locked(&self.0.0).abandoned = true;
        let _ = self.0.unlock();
    }
}

impl Claim {
    pub(super) fn try_lock(&self, file: &Arc<Opened>) -> Result<bool> {
        let mut state = locked(&self.0);
        let taken = !state.abandoned && file.try_lock()?;
        state.holding = taken.then(|| Arc::clone(file));
        Ok(taken)
    }

    /// Returns only once the lock is free, whichever end gets to free it.
    pub(super) fn unlock(&self) -> Result<()> {
        let mut state = locked(&self.0);
        state.holding.take().map_or(Ok(()), |file| file.unlock())
    }
}
