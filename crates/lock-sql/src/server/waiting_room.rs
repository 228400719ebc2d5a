//! Bounds how many of a locker's scopes wait on the server.
//!
//! A cancelled scope gives its place in the pool back at once, but its backend goes on waiting until
//! it notices the close. Without a bound, a storm of cancellations uses up the server's connections.

use std::{sync::Arc, time::Duration};

use sqlx::{Database, Pool};
use tokio::{
    runtime::Handle,
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{sleep, timeout},
};

/// How long MySQL takes to notice.
const LINGER: Duration = Duration::from_secs(1);

pub(super) struct WaitingRoom(Arc<Semaphore>);

/// Dropped, it stays taken for as long as the backend may linger.
pub(super) struct Seat(Option<OwnedSemaphorePermit>);

impl WaitingRoom {
    /// Seats for the whole pool, and for as many again that have been cancelled.
    pub(super) fn new<DB: Database>(pool: &Pool<DB>) -> Self {
        let seats = (pool.options().get_max_connections() as usize).saturating_mul(2);
        Self(Arc::new(Semaphore::new(seats.min(Semaphore::MAX_PERMITS))))
    }

    pub(super) async fn enter(&self, wait: Duration) -> Option<Seat> {
        let seat = timeout(wait, Arc::clone(&self.0).acquire_owned()).await;
        Some(Seat(Some(seat.ok()?.ok()?)))
    }
}

impl Seat {
    /// The server has answered.
    pub(super) fn leave(mut self) {
        self.0 = None;
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        if let (Some(seat), Ok(runtime)) = (self.0.take(), Handle::try_current()) {
            runtime.spawn(async move {
                sleep(LINGER).await;
                drop(seat);
            });
        }
    }
}
