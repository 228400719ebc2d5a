//! A lease on a server.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Instant,
};

use async_trait::async_trait;
use lock_core::{Deadliner, Fence, Lease, LockError, Result, backend::Tenure};

use super::{
    claim::{Claim, Grant},
    driver::{Driver, Sender},
    rules::Id,
};
use crate::sync::lock;

/// A claim that the driver knows of. Dropped, it gives up whatever that has won or is about to win.
pub(super) struct ClaimGuard {
    pub(super) driver: Arc<Driver>,
    pub(super) claim: Arc<Claim>,
    id: Id,
    has_left: AtomicBool,
}

impl ClaimGuard {
    pub(super) fn new(driver: &Arc<Driver>, claim: Arc<Claim>, id: Id) -> Self {
        Self {
            driver: Arc::clone(driver),
            claim,
            id,
            has_left: AtomicBool::new(false),
        }
    }

    /// Queues the unlock, and only then lets the next caller in this process ask.
    fn leave(&self, is_heard: bool, sender: Sender) {
        if !self.has_left.swap(true, SeqCst) && !self.claim.is_over() {
            self.driver.leave(self.id, is_heard, sender);
            drop(self.claim.vacate());
        }
    }

    /// Whether the claim is over. A process that was stopped can get here before the timer does.
    pub(super) fn is_over(&self, grant: &Grant) -> bool {
        if *lock(&grant.deadline) <= Instant::now() {
            self.driver.catch_up();
            // Another thread may have ended the claim, and have yet to say so.
            return *lock(&grant.deadline) <= Instant::now();
        }
        self.claim.is_over()
    }
}

impl Drop for ClaimGuard {
    fn drop(&mut self) {
        self.leave(false, Sender::Runtime);
    }
}

pub(super) struct ServerLease {
    pub(super) guard: ClaimGuard,
    pub(super) grant: Grant,
    pub(super) tenure: Arc<Tenure>,
}

#[async_trait]
impl Lease for ServerLease {
    fn name(&self) -> &str {
        self.tenure.name()
    }

    fn fence(&self) -> Fence {
        self.tenure.fence()
    }

    fn deadliner(&self) -> Option<&dyn Deadliner> {
        Some(self)
    }

    async fn extend(&self) -> Result<()> {
        self.tenure.check("extend")?;
        let confirmed = self.guard.driver.confirm(self.grant.link).await;
        if confirmed.is_ok() && !self.guard.has_left.load(SeqCst) {
            return self.tenure.check("extend");
        }
        Err(self.tenure.not_held("extend", self.tenure.ended().await))
    }

    async fn release(&self) -> Result<()> {
        self.guard.leave(true, Sender::ThisThread);
        self.tenure.ended().await;
        self.tenure.release()
    }

    async fn lost(&self) -> LockError {
        self.guard.is_over(&self.grant);
        self.tenure.not_held("hold", self.tenure.ended().await)
    }
}

impl Deadliner for ServerLease {
    fn deadline(&self) -> tokio::time::Instant {
        let deadline = *lock(&self.grant.deadline);
        let (before, callers, now) = (Instant::now(), tokio::time::Instant::now(), Instant::now());
        if (before..=now).contains(&callers.into_std()) {
            return deadline.into();
        }
        // The caller's clock is paused, so the time that is left is counted from where that stands.
        callers + deadline.saturating_duration_since(now)
    }
}

impl Drop for ServerLease {
    fn drop(&mut self) {
        self.guard.leave(true, Sender::Runtime);
    }
}
