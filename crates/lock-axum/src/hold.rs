//! The life of one request's lease, from the first try to the release.

use std::{pin::pin, sync::Arc, time::Duration};

use futures_util::future::{BoxFuture, poll_immediate};
use lock_core::{Lease, LockError, Locker, Result, backend::while_held};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::{LockRejection, locked::Grant};

/// The time that the backend has to answer where the layer's own limits would leave it none.
const ONE_ANSWER: Duration = Duration::from_secs(1);

/// Takes `name` within `wait`.
pub(crate) async fn acquire(
    locker: &dyn Locker,
    name: &str,
    wait: Duration,
) -> Result<Box<dyn Lease>> {
    let (busy, hung) = (
        || LockError::timed_out(name, wait),
        || no_answer("acquire", name),
    );
    if wait.is_zero() {
        let answer = timeout(ONE_ANSWER, locker.try_acquire(name)).await;
        return answer.map_err(|_| hung())??.ok_or_else(busy);
    }
    let mut acquire = locker.acquire(name);
    if let Some(lease) = poll_immediate(&mut acquire).await {
        return lease;
    }
    // Beside the wait, which keeps its place, one try tells a busy lock from a hung backend.
    let (mut probe, mut answered) = (locker.try_acquire(name), false);
    let mut limit = pin!(sleep(wait));
    loop {
        tokio::select! {
            biased;
            lease = &mut acquire => return lease,
            answer = &mut probe, if !answered => match answer? {
                Some(lease) => return Ok(lease),
                None => answered = true,
            },
            () = &mut limit => return Err(if answered { busy() } else { hung() }),
        }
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
