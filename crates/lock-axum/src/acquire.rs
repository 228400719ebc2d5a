//! A request's wait for its lock, and what it is told if the lock does not come.

use std::{future::pending, pin::pin, time::Duration};

use futures_util::future::{BoxFuture, poll_immediate};
use lock_core::{Lease, LockError, Locker, Result};
use tokio::time::{sleep, timeout};

use crate::{
    hold::{ONE_ANSWER, no_answer},
    upload::Upload,
    waiters::Waiters,
};

/// One request's claim to `name`. A lock that is busy gives [`LockError::TimedOut`].
pub(crate) struct Acquire<'a> {
    pub(crate) locker: &'a dyn Locker,
    pub(crate) name: &'a str,
    pub(crate) wait: Duration,
    pub(crate) waiters: &'a Waiters,
}

impl Acquire<'_> {
    /// Takes the lock within `wait`, and reads `upload` ahead meanwhile.
    pub(crate) async fn run(&self, upload: Option<&mut Upload>) -> Result<Box<dyn Lease>> {
        // The boxes keep the state of a wait out of the future of every request.
        if self.wait.is_zero() || self.waiters.limit() == 0 {
            return Box::pin(self.try_once()).await;
        }
        let mut queued = self.locker.acquire(self.name);
        match poll_immediate(&mut queued).await {
            Some(lease) => lease,
            None => Box::pin(self.wait_for(queued, upload)).await,
        }
    }

    async fn wait_for(
        &self,
        mut queued: BoxFuture<'_, Result<Box<dyn Lease>>>,
        upload: Option<&mut Upload>,
    ) -> Result<Box<dyn Lease>> {
        let mut waiter = self.waiters.join(self.name).ok_or_else(|| self.busy())?;
        let mut limit = pin!(sleep(self.wait));
        // A pending `acquire` may mean a busy lock, a full locker or a hung backend. A try beside
        // it tells which. It comes late, so that its answer is fresh and most waits need none.
        let mut probe = pin!(async {
            if self.wait > ONE_ANSWER {
                sleep(self.wait - ONE_ANSWER).await;
            }
            self.try_once().await
        });
        let mut make_way = pin!(async {
            match upload {
                Some(upload) => upload.until_in_the_way(&mut waiter).await,
                None => pending().await,
            }
            self.try_once().await
        });
        let mut refusal = None;
        loop {
            tokio::select! {
                biased;
                lease = &mut queued => return lease,
                answer = &mut probe, if refusal.is_none() => match answer {
                    Ok(lease) => return Ok(lease),
                    // It only explains a wait that fails: the lock, or room for it, may yet come.
                    Err(error) => refusal = Some(error),
                },
                () = &mut limit => return Err(refusal.unwrap_or_else(|| self.hung())),
                answer = &mut make_way => return answer,
            }
        }
    }

    async fn try_once(&self) -> Result<Box<dyn Lease>> {
        let answer = timeout(ONE_ANSWER, self.locker.try_acquire(self.name)).await;
        answer.map_err(|_| self.hung())??.ok_or_else(|| self.busy())
    }

    fn busy(&self) -> LockError {
        LockError::timed_out(self.name, self.wait)
    }

    fn hung(&self) -> LockError {
        no_answer("acquire", self.name)
    }
}
