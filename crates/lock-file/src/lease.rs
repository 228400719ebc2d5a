use std::{
    fmt,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use async_trait::async_trait;
use lock_core::{
    Deadliner, Fence, Lease, LockError, Loss, Result,
    backend::{Events, Tenure},
};
use lock_local::Turn;
use tokio::time::timeout;

use crate::{
    EVENTS, failed, failure,
    hold::{Grant, Hold},
    locked,
    readers::SharedGrant,
};

/// How often `lost` looks at the lock file.
const WATCH_INTERVAL: Duration = Duration::from_millis(200);

/// A lease from a [`FileLocker`](crate::FileLocker). Its methods are those of [`Lease`].
///
/// It is lost only if its lock file is removed or replaced. Dropping it frees the lock before the
/// drop returns, on any thread.
#[must_use = "dropping a lease releases its lock"]
pub struct FileLease {
    tenure: Tenure,
    held: Mutex<Option<Held>>,
}

enum Held {
    /// In this order, so that the file is unlocked before the next task has its turn.
    Exclusive { hold: Hold, _turn: Turn },
    Shared {
        shared: Arc<SharedGrant>,
        _turn: Turn,
    },
}

impl Held {
    fn in_place(&self) -> failure::Result<bool> {
        match self {
            Self::Exclusive { hold, .. } => hold.in_place(),
            Self::Shared { shared, .. } => shared.grant.hold.in_place(),
        }
    }
}

impl FileLease {
    pub(crate) fn exclusive(grant: Grant, turn: Turn, waited: Duration) -> Self {
        turn.granted(grant.fence);
        let hold = grant.hold;
        Self {
            held: Mutex::new(Some(Held::Exclusive { hold, _turn: turn })),
            tenure: Tenure::begin(EVENTS, grant.name, grant.fence, waited),
        }
    }

    pub(crate) fn shared(shared: Arc<SharedGrant>, turn: Turn, waited: Duration) -> Self {
        let (name, fence) = (Arc::clone(&shared.grant.name), shared.grant.fence);
        turn.granted(fence);
        // So that a writer of this locker goes on to wait where all processes see it.
        turn.step_aside();
        Self {
            held: Mutex::new(Some(Held::Shared {
                shared,
                _turn: turn,
            })),
            tenure: Tenure::begin(EVENTS, name, fence, waited),
        }
    }

    /// Ends the lease if its file has gone, and otherwise if asked to `release`.
    fn update(&self, operation: &'static str, release: bool) -> Result<()> {
        let held = locked(&self.held);
        match held.as_ref().map(Held::in_place) {
            Some(Ok(false)) => self.end(held, Loss::FileRemoved),
            Some(Ok(true)) if release => self.end(held, Loss::Released),
            Some(Ok(true)) | None => {}
            Some(Err(failure)) => {
                return Err(failed(operation, self.name(), failure));
            }
        }
        Ok(())
    }

    /// Under the mutex, so that no other call finds the lock freed and the tenure not ended.
    fn end(&self, mut held: MutexGuard<'_, Option<Held>>, reason: Loss) {
        *held = None;
        self.tenure.end(reason);
    }
}

#[async_trait]
impl Lease for FileLease {
    fn name(&self) -> &str {
        self.tenure.name()
    }

    fn fence(&self) -> Fence {
        self.tenure.fence()
    }

    fn deadliner(&self) -> Option<&dyn Deadliner> {
        None
    }

    async fn extend(&self) -> Result<()> {
        self.update("extend", false)?;
        self.tenure.check("extend")
    }

    async fn release(&self) -> Result<()> {
        self.update("release", true)?;
        self.tenure.release()
    }

    async fn lost(&self) -> LockError {
        loop {
            if let Err(error) = self.update("hold", false) {
                EVENTS.warn_of(&error);
            }
            if let Ok(reason) = timeout(WATCH_INTERVAL, self.tenure.ended()).await {
                return self.tenure.not_held("hold", reason);
            }
        }
    }
}

impl Drop for FileLease {
    fn drop(&mut self) {
        // Dropping the fields frees the lock. Only an event needs to know if it was still held.
        if Events::warn_wanted()
            && let Err(error) = self.update("drop", true)
        {
            EVENTS.warn_of(&error);
        }
    }
}

impl fmt::Debug for FileLease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        <dyn Lease>::fmt(self, f)
    }
}
