//! The one renewal loop, which every helper shares.

use std::{
    future::{pending, poll_fn},
    pin::pin,
    task::Poll,
    time::Duration,
};

use futures_util::future::poll_immediate;
use tokio::time::{Instant, sleep};

use crate::{Lease, LockError, Result, backend::HELPERS};

/// Renews `lease` until it is over, and says why it is.
pub(crate) async fn until_lost(lease: &dyn Lease) -> LockError {
    tokio::select! {
        biased;
        loss = lease.lost() => loss,
        loss = renew(lease) => loss,
    }
}

async fn renew(lease: &dyn Lease) -> LockError {
    let Some(deadliner) = lease.deadliner() else {
        return pending().await;
    };
    loop {
        // A third of what is left: after a failure, the tries come closer as the deadline does.
        let left = deadliner.deadline().duration_since(Instant::now());
        // Never zero, or this would spin, and a paused clock would never reach the deadline.
        sleep((left / 3).max(Duration::from_nanos(1))).await;
        match lease.extend().await {
            Ok(()) => {}
            Err(loss @ LockError::NotHeld { .. }) => return loss,
            Err(error) => HELPERS.failed(&error),
        }
    }
}

/// Runs `work` under `lease`, renewing it whenever the work awaits. It does not release:
/// only a later `Ok` from [`Lease::release`] or [`Lease::extend`] proves the lock held throughout.
///
/// # Errors
///
/// [`LockError::NotHeld`] as soon as the lease is lost. The work has then been dropped.
///
/// # Cancel safety
///
/// Dropping the future drops the work and stops the renewal.
pub async fn while_held<T>(lease: &dyn Lease, work: impl Future<Output = T>) -> Result<T> {
    let mut work = pin!(work);
    tokio::select! {
        biased;
        loss = until_lost(lease) => Err(loss),
        // A task that stalled past the deadline can be polled before the timer has fired.
        outcome = poll_fn(|cx| match lease.deadliner() {
            Some(lease) if lease.deadline() <= Instant::now() => Poll::Pending,
            _ => work.as_mut().poll(cx),
        }) => Ok(outcome),
    }
}

/// Runs `work` under a fresh `lease`, renewing it, and releases it. `Ok` means held throughout.
pub(crate) async fn run_under<T, E: From<LockError>>(
    lease: &dyn Lease,
    work: impl Future<Output = Result<T, E>>,
) -> Result<T, E> {
    // The block drops the work before the lock is freed, or as soon as it is lost.
    let outcome = {
        let mut work = pin!(work);
        // Work that never waits needs no timer.
        match poll_immediate(&mut work).await {
            Some(outcome) => outcome,
            None => while_held(lease, work).await?,
        }
    };
    match outcome {
        Ok(value) => Ok(lease.release().await.map(|()| value)?),
        Err(error) => {
            if let Err(also) = lease.release().await {
                HELPERS.failed(&also);
            }
            Err(error)
        }
    }
}
