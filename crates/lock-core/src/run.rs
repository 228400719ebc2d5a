//! Running work under leases: what `run`, `with_lock` and `while_held` share.

use std::{future::poll_fn, pin::pin, task::Poll};

use futures_util::{FutureExt, future::poll_immediate};
use tokio::{task::coop::unconstrained, time::Instant};

use crate::{
    Lease, LockError, Loss, Result, backend::HELPERS, renew::until_lost, together::Together,
};

/// As [`run_under`], for leases that the caller has had, and may still use.
pub(crate) async fn run_checked<T, E: From<LockError>>(
    leases: Vec<&dyn Lease>,
    work: impl Future<Output = Result<T, E>>,
) -> Result<T, E> {
    let checked = async {
        check_held(&leases)?;
        let value = work.await?;
        // A release can be repeated, so the last one would not reveal one made meanwhile.
        check_held(&leases)?;
        Ok(value)
    };
    run_under(&leases, checked).await
}

/// Runs `work` under `leases`, renewing them, and releases them. `Ok` means held throughout.
pub(crate) async fn run_under<T, E: From<LockError>>(
    leases: &[&dyn Lease],
    work: impl Future<Output = Result<T, E>>,
) -> Result<T, E> {
    // The block drops the work before a lock is freed, or as soon as one is lost.
    let outcome = {
        let mut work = pin!(work);
        // Work that never waits needs no timer.
        match poll_immediate(&mut work).await {
            Some(outcome) => Ok(outcome),
            // Boxed, to keep the timers out of the future of every call.
            None => Box::pin(while_all_held(leases, work)).await,
        }
    };
    let (error, released) = match outcome {
        Ok(Ok(value)) => return Ok(release(leases).await.map(|()| value)?),
        Ok(Err(error)) => (error, release(leases).await),
        // The backend of a lost lease may never answer, so only the others are released.
        Err(loss) => (loss.into(), release(&still_held(leases)).await),
    };
    if let Err(also) = released {
        HELPERS.warn_of(&also);
    }
    Err(error)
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
    until_loss(&[lease], unconstrained(until_lost(lease)), work).await
}

async fn while_all_held<T>(leases: &[&dyn Lease], work: impl Future<Output = T>) -> Result<T> {
    if let [lease] = leases {
        return while_held(*lease, work).await;
    }
    let mut renewals = Together::from_iter(leases.iter().map(|lease| until_lost(*lease)));
    until_loss(leases, renewals.first(), work).await
}

/// Runs `work` until `loss`, which renews `leases`, resolves.
async fn until_loss<T>(
    leases: &[&dyn Lease],
    loss: impl Future<Output = LockError>,
    work: impl Future<Output = T>,
) -> Result<T> {
    let mut work = pin!(work);
    let mut deadline = earliest_deadline(leases);
    // A task that stalled past a deadline can be polled before the timer has fired.
    let work = poll_fn(|cx| {
        // Deadlines only move later, so the leases are asked again only once this one has passed.
        if has_passed(deadline) {
            deadline = earliest_deadline(leases);
            if has_passed(deadline) {
                return Poll::Pending;
            }
        }
        work.as_mut().poll(cx)
    });
    tokio::select! {
        biased;
        loss = loss => Err(loss),
        outcome = work => Ok(outcome),
    }
}

async fn release(leases: &[&dyn Lease]) -> Result<()> {
    if let [lease] = leases {
        return lease.release().await;
    }
    let releases = Together::from_iter(leases.iter().map(|lease| lease.release()));
    releases.finish().await
}

/// Fails if a lease is known to be over, without asking its backend.
fn check_held(leases: &[&dyn Lease]) -> Result<()> {
    leases.iter().try_for_each(|&lease| {
        if let Some(loss) = unconstrained(lease.lost()).now_or_never() {
            return Err(loss);
        }
        if has_passed(earliest_deadline(&[lease])) {
            let (name, fence) = (lease.name(), lease.fence());
            return Err(LockError::not_held("run", name, fence, Loss::Expired));
        }
        Ok(())
    })
}

fn still_held<'a>(leases: &[&'a dyn Lease]) -> Vec<&'a dyn Lease> {
    let held = leases.iter().filter(|&&lease| check_held(&[lease]).is_ok());
    held.copied().collect()
}

fn earliest_deadline(leases: &[&dyn Lease]) -> Option<Instant> {
    let deadliners = leases.iter().filter_map(|lease| lease.deadliner());
    deadliners.map(|lease| lease.deadline()).min()
}

fn has_passed(deadline: Option<Instant>) -> bool {
    deadline.is_some_and(|deadline| deadline <= Instant::now())
}
