//! The one renewal loop, which every helper shares.

use std::{future::pending, time::Duration};

use tokio::time::{Instant, sleep};

use crate::{Lease, LockError, backend::HELPERS};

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
            Err(error) => HELPERS.warn_of(&error),
        }
    }
}
