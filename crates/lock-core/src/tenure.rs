use std::{sync::Arc, time::Duration};

use tokio::sync::SetOnce;

use crate::{
    Fence, LockError, Loss, Result,
    events::{Events, Stopwatch},
    meter::HeldLease,
};

/// One grant of a name, from its `granted` event to its end.
///
/// It has what every lease does once it is over: the first end is the one that counts, its event
/// is emitted once, a successful release can be repeated, and every other call gives the loss.
/// The metrics count it as held until it ends or is dropped.
#[derive(Debug)]
pub struct Tenure {
    name: Arc<str>,
    fence: Fence,
    events: Events,
    held: Stopwatch,
    count: HeldLease,
    end: SetOnce<Loss>,
}

impl Tenure {
    /// Records a grant that was waited for so long, and emits `granted`.
    pub fn begin(events: Events, name: Arc<str>, fence: Fence, waited: Duration) -> Self {
        events.granted(&name, fence, waited);
        Self {
            name,
            fence,
            events,
            held: Stopwatch::start(),
            count: HeldLease::new(events.0),
            end: SetOnce::new(),
        }
    }

    /// The name that was locked.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The fence of the grant.
    pub fn fence(&self) -> Fence {
        self.fence
    }

    /// Ends the tenure and emits `released` or `lost`, unless it has ended. Says how it has.
    pub fn end(&self, reason: Loss) -> Loss {
        // First, so that whoever learns of the end finds the gauge lowered.
        self.count.end();
        if self.end.set(reason).is_ok() {
            let held = self.held.elapsed();
            self.events.ended(&self.name, self.fence, reason, held);
        }
        self.loss().unwrap_or(reason)
    }

    /// How the tenure has ended, if it has.
    pub fn loss(&self) -> Option<Loss> {
        self.end.get().copied()
    }

    /// Waits for the end. Cancel safe.
    pub async fn ended(&self) -> Loss {
        *self.end.wait().await
    }

    /// The error of an `operation` that finds the tenure ended for `reason`.
    pub fn not_held(&self, operation: &'static str, reason: Loss) -> LockError {
        LockError::not_held(operation, &self.name, self.fence, reason)
    }

    /// Checks that the tenure has not ended.
    ///
    /// # Errors
    ///
    /// [`LockError::NotHeld`] if it has, by release too.
    pub fn check(&self, operation: &'static str) -> Result<()> {
        self.loss()
            .map_or(Ok(()), |reason| Err(self.not_held(operation, reason)))
    }

    /// Ends the tenure as released, and gives the result of [`Lease::release`](crate::Lease::release).
    ///
    /// # Errors
    ///
    /// [`LockError::NotHeld`] if it was lost first.
    pub fn release(&self) -> Result<()> {
        match self.end(Loss::Released) {
            Loss::Released => Ok(()),
            reason => Err(self.not_held("release", reason)),
        }
    }
}
