//! The life of one request's lease, from the grant to the release.

use std::{sync::Arc, time::Duration};

use futures_util::future::{BoxFuture, poll_immediate};
use lock_core::{
    Lease, LockError, Result,
    backend::{Events, while_held},
};
use tokio::time::{Instant, timeout, timeout_at};

use crate::{LockRejection, locked::Grant};

/// The time that the backend has to answer where the layer's own limits would leave it none.
pub(crate) const ONE_ANSWER: Duration = Duration::from_secs(1);

/// Counts the failures that the layer itself finds. The locker counts its own.
pub(crate) const EVENTS: Events = Events("axum");

/// A lease, with the time by which it must end.
pub(crate) struct Hold {
    pub(crate) grant: Arc<Grant>,
    lease: Box<dyn Lease>,
    until: Instant,
}

impl Hold {
    pub(crate) fn new(
        name: String,
        lease: Box<dyn Lease>,
        outer: Option<Arc<Grant>>,
        max_hold: Duration,
    ) -> Self {
        Self {
            grant: Arc::new(Grant::new(name, lease.fence(), outer)),
            lease,
            until: Instant::now() + max_hold,
        }
    }

    /// Runs `work` and renews the lease. A loss or `max_hold` drops the work.
    pub(crate) async fn during<T>(
        &self,
        work: impl Future<Output = T>,
    ) -> Result<T, LockRejection> {
        match timeout_at(self.until, while_held(&*self.lease, work)).await {
            Ok(outcome) => outcome.map_err(|loss| self.lost(loss)),
            Err(_) => Err(LockRejection::HeldTooLong.logged(Some(self.lease.name()))),
        }
    }

    /// Checks with the backend that the lock is still held.
    pub(crate) async fn confirm(&self) -> Result<(), LockRejection> {
        self.ask("extend", self.lease.extend()).await
    }

    /// Releases the lock. `outcome` stays `Ok` only if the lock was held throughout.
    pub(crate) async fn end<T>(
        self,
        outcome: Result<T, LockRejection>,
    ) -> Result<T, LockRejection> {
        // First, so that the work is told before another can hold the lock.
        self.grant.end();
        let released = self.ask("release", self.lease.release()).await;
        outcome.and_then(|value| released.map(|()| value))
    }

    /// Frees the lock of a request that found all `limit` places for handlers taken.
    pub(crate) async fn turn_away(self, limit: usize) -> LockRejection {
        // No handler has started, so a release that fails changes nothing for the client.
        let _ = timeout(ONE_ANSWER, self.lease.release()).await;
        let cause = format!("the layer is running {limit} handlers, which is its `max_handlers`");
        let full = LockError::at_capacity(self.lease.name(), limit, cause);
        LockRejection::refused(EVENTS.counted(full))
    }

    async fn ask(
        &self,
        operation: &'static str,
        mut call: BoxFuture<'_, Result<()>>,
    ) -> Result<(), LockRejection> {
        let answer = match poll_immediate(&mut call).await {
            Some(answer) => answer,
            None => {
                let deadline = self.until.max(Instant::now() + ONE_ANSWER);
                // Boxed, to keep a timer out of the future of every request.
                let answer = Box::pin(timeout_at(deadline, call)).await;
                answer.unwrap_or_else(|_| Err(no_answer(operation, self.lease.name())))
            }
        };
        answer.map_err(|error| self.lost(error))
    }

    fn lost(&self, error: LockError) -> LockRejection {
        LockRejection::Lost(error).logged(Some(self.lease.name()))
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.grant.end();
    }
}

pub(crate) fn no_answer(operation: &'static str, name: &str) -> LockError {
    let cause = "the backend did not answer in time";
    EVENTS.counted(LockError::backend_failed(operation, name, cause))
}
