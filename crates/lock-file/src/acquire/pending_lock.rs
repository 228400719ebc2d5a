//! A lock that is taken on the blocking pool for a future that may be dropped meanwhile.

use std::sync::{Arc, Mutex};

use crate::{
    failure::Result,
    locked,
    os::{Mode, OpenFile},
};

/// The future's end. Dropping it frees the lock at once, and keeps it from being taken later.
#[derive(Default)]
pub(super) struct CancelGuard(pub(super) PendingLock);

/// A file lock that is not yet a lease, or none so far.
#[derive(Clone, Default)]
pub(super) struct PendingLock(Arc<Mutex<State>>);

#[derive(Default)]
enum State {
    #[default]
    Unlocked,
    Locked(Arc<OpenFile>),
    Cancelled,
}

impl CancelGuard {
    /// Leaves the file locked.
    pub(super) fn disarm(self) {
        *locked(&self.0.0) = State::Unlocked;
    }
}

impl Drop for CancelGuard {
    fn drop(&mut self) {
        let _ = self.0.unlock_and_become(State::Cancelled);
    }
}

impl PendingLock {
    pub(super) fn is_locked(&self) -> bool {
        matches!(*locked(&self.0), State::Locked(_))
    }

    /// A lock that it already has stays as it is.
    pub(super) fn try_lock(&self, file: &Arc<OpenFile>, mode: Mode) -> Result<bool> {
        let mut state = locked(&self.0);
        if matches!(*state, State::Unlocked) && file.try_lock_as(mode)? {
            *state = State::Locked(Arc::clone(file));
        }
        Ok(matches!(*state, State::Locked(_)))
    }

    /// Returns only once the lock is free, whichever end gets to free it.
    pub(super) fn unlock(&self) -> Result<()> {
        self.unlock_and_become(State::Unlocked)
    }

    fn unlock_and_become(&self, next: State) -> Result<()> {
        let mut state = locked(&self.0);
        match std::mem::replace(&mut *state, next) {
            State::Unlocked => {}
            State::Locked(file) => {
                file.unlock()?;
                // The first waiter may have found it locked, and gone back to sleep.
                file.wake_watchers();
            }
            State::Cancelled => *state = State::Cancelled,
        }
        Ok(())
    }
}
