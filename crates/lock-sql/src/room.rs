//! A locker's room for held locks.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use lock_core::{LockError, Result};
use tokio::{sync::Semaphore, time::Instant};

use crate::{clock::Clock, sync::lock};

/// A full locker that releases nothing for this long is not going to.
const STANDSTILL: Duration = Duration::from_secs(5);

pub(crate) struct Room {
    /// First come, first served.
    free: Semaphore,
    limit: usize,
    /// When the room last filled up, or had a release while it was full.
    moved: Mutex<Instant>,
    clock: Clock,
}

/// Room for one lock, until it is dropped.
pub(crate) struct Slot(Arc<Room>);

impl Room {
    pub(crate) fn new(limit: usize, clock: Clock) -> Arc<Self> {
        let limit = limit.min(Semaphore::MAX_PERMITS);
        Arc::new(Self {
            free: Semaphore::new(limit),
            limit,
            moved: Mutex::new(clock.now()),
            clock,
        })
    }

    pub(crate) fn free(&self) -> usize {
        self.free.available_permits()
    }

    pub(crate) fn is_in_use(&self) -> bool {
        self.free() < self.limit
    }

    pub(crate) fn try_take(self: &Arc<Self>, name: &str) -> Result<Slot> {
        let permit = self.free.try_acquire();
        permit.map_err(|_| self.full(name, ""))?.forget();
        Ok(self.slot())
    }

    /// Waits its turn, for a caller that has wanted `name` since `began`.
    pub(crate) async fn take(self: &Arc<Self>, name: &str, began: Instant) -> Result<Slot> {
        if let Ok(permit) = self.free.try_acquire() {
            permit.forget();
            return Ok(self.slot());
        }
        let standstill = async {
            let deadline = || began.max(*lock(&self.moved)) + STANDSTILL;
            while deadline() > self.clock.now() {
                self.clock.sleep_until(deadline()).await;
            }
        };
        tokio::select! {
            biased;
            Ok(permit) = self.free.acquire() => permit.forget(),
            () = standstill => return Err(self.full(name, ", and has released none for 5 s")),
        }
        Ok(self.slot())
    }

    fn slot(self: &Arc<Self>) -> Slot {
        self.note_if_full();
        Slot(Arc::clone(self))
    }

    fn note_if_full(&self) {
        if self.free() == 0 {
            *lock(&self.moved) = self.clock.now();
        }
    }

    #[cold]
    fn full(&self, name: &str, besides: &str) -> LockError {
        let cause = format!(
            "this locker holds `max_held` = {} locks{besides}",
            self.limit
        );
        LockError::at_capacity(name, self.limit, cause)
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.0.note_if_full();
        self.0.free.add_permits(1);
    }
}
