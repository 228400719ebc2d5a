//! The life of one request's lease, from the first try to the release.

use std::{sync::Arc, time::Duration};

use futures_util::future::{BoxFuture, poll_immediate};
use lock_core::{Lease, LockError, Locker, Result, backend::while_held};
use tokio::time::{Instant, timeout_at};

use crate::{LockRejection, locked::Grant};

/// The time that the backend has to answer where the layer's own limits would leave it none.
const ONE_ANSWER: Duration = Duration::from_secs(1);

/// Takes `name` within `wait`. It tries before it waits, to tell a busy lock from a hung backend.
pub(crate) async fn acquire(
    locker: &dyn Locker,
    name: &str,
    wait: Duration,
) -> Result<Box<dyn Lease>> {
    let mut attempt = locker.try_acquire(name);
    let at_once = poll_immediate(&mut attempt).await;
    if let Some(Ok(Some(lease))) = at_once {
        return Ok(lease);
    }
    let deadline = Instant::now() + if wait.is_zero() { ONE_ANSWER } else { wait };
    let answer = match at_once {
        Some(answer) => answer,
        None => (timeout_at(deadline, attempt).await).map_err(|_| no_answer("acquire", name))?,
    };
    match answer? {
        Some(lease) => Ok(lease),
        None if wait.is_zero() => Err(LockError::timed_out(name, wait)),
        None => (timeout_at(deadline, locker.acquire(name)).await)
            .map_err(|_| LockError::timed_out(name, wait))?,
    }
}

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

    async fn ask(
        &self,
        operation: &'static str,
        mut call: BoxFuture<'_, Result<()>>,
    ) -> Result<(), LockRejection> {
        let answer = match poll_immediate(&mut call).await {
            Some(answer) => answer,
            None => {
                let deadline = self.until.max(Instant::now() + ONE_ANSWER);
                let answer = timeout_at(deadline, call).await;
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

fn no_answer(operation: &'static str, name: &str) -> LockError {
    LockError::backend_failed(operation, name, "the backend did not answer in time")
}
