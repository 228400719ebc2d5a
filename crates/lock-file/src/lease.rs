use std::{
    fmt, mem,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use async_trait::async_trait;
use lock_core::{
    Deadliner, Fence, Lease, LockError, Loss, Result,
    backend::{Events, Stopwatch},
};
use lock_local::Turn;
use tokio::sync::Notify;

use crate::{EVENTS, locked, sys::Hold};

/// How often `lost` looks at the lock file.
const WATCH_INTERVAL: Duration = Duration::from_millis(200);

/// A lease from a [`FileLocker`](crate::FileLocker). Its methods are those of [`Lease`].
///
/// It is lost only if its lock file is removed or replaced. Dropping it frees the lock before the
/// drop returns, on any thread.
#[must_use = "dropping a lease releases its lock"]
pub struct FileLease {
    name: Arc<str>,
    fence: Fence,
    held: Stopwatch,
    state: Mutex<State>,
    ended: Notify,
}

enum State {
    // In this order, so that the file is unlocked before the next task has its turn.
    Held { hold: Hold, _turn: Turn },
    Ended(Loss),
}

impl FileLease {
    pub(crate) fn new(hold: Hold, turn: Turn, waited: Duration) -> Self {
        let lease = Self {
            name: hold.name(),
            fence: hold.fence(),
            held: Stopwatch::start(),
            state: Mutex::new(State::Held { hold, _turn: turn }),
            ended: Notify::new(),
        };
        EVENTS.granted(&lease.name, lease.fence, waited);
        lease
    }

    /// Gives the state if the lease is still held. Ends the lease if its file has gone.
    fn confirm(&self, operation: &'static str) -> Result<MutexGuard<'_, State>> {
        let state = locked(&self.state);
        let reason = match &*state {
            State::Ended(reason) => *reason,
            State::Held { hold, .. } => match hold.in_place() {
                Ok(true) => return Ok(state),
                Ok(false) => {
                    self.end(state, Loss::FileRemoved);
                    Loss::FileRemoved
                }
                Err(failure) => {
                    return Err(LockError::backend_failed(operation, self.name(), failure));
                }
            },
        };
        let (name, fence) = (self.name(), self.fence);
        Err(LockError::not_held(operation, name, fence, reason))
    }

    fn end(&self, mut state: MutexGuard<'_, State>, reason: Loss) {
        let State::Held { hold, _turn: turn } = mem::replace(&mut *state, State::Ended(reason))
        else {
            return;
        };
        // Under the mutex, so that a second `release` cannot report a lock free that is not yet.
        drop(hold);
        drop(state);
        drop(turn);
        self.ended.notify_waiters();
        EVENTS.ended(&self.name, self.fence, reason, self.held.elapsed());
    }
}

#[async_trait]
impl Lease for FileLease {
    fn name(&self) -> &str {
        &self.name
    }

    fn fence(&self) -> Fence {
        self.fence
    }

    fn deadliner(&self) -> Option<&dyn Deadliner> {
        None
    }

    async fn extend(&self) -> Result<()> {
        self.confirm("extend").map(drop)
    }

    async fn release(&self) -> Result<()> {
        match self.confirm("release") {
            Ok(state) => self.end(state, Loss::Released),
            Err(LockError::NotHeld {
                reason: Loss::Released,
                ..
            }) => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    async fn lost(&self) -> LockError {
        loop {
            // Listen, then check.
            let ended = self.ended.notified();
            match self.confirm("hold").map(drop) {
                Ok(()) => {}
                Err(lost @ LockError::NotHeld { .. }) => return lost,
                Err(error) => EVENTS.failed(&error),
            }
            let _ = tokio::time::timeout(WATCH_INTERVAL, ended).await;
        }
    }
}

impl Drop for FileLease {
    fn drop(&mut self) {
        // Dropping the fields frees the lock. Only an event needs to know if it was still held.
        if !Events::warn_wanted() || matches!(*locked(&self.state), State::Ended(_)) {
            return;
        }
        match self.confirm("drop") {
            Ok(state) => self.end(state, Loss::Released),
            Err(LockError::NotHeld { .. }) => {}
            Err(error) => EVENTS.failed(&error),
        }
    }
}

impl fmt::Debug for FileLease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        <dyn Lease>::fmt(self, f)
    }
}
