//! Finding a free slot among many, at a cost that any backend can bear.

use std::{
    fmt::Display,
    future::pending,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::future::join_all;
use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout},
};

use crate::{Lease, LockError, Locker, Result, backend::HELPERS, together::Together};

/// The most slots that are tried, or waited for, at once. A wait can cost two file descriptors.
const AT_ONCE: usize = 64;

/// By how much a search widens after a miss.
const GROWTH: usize = 4;

/// The pauses between searches of the slots that are not waited for.
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

/// A slot that is free at each of `LOOKS` looks over this long is wanted by no running waiter.
const NEGLECT: Duration = Duration::from_secs(1);
const LOOKS: u32 = 4;

/// A slot that has been won.
pub(super) struct Slot {
    pub(super) number: usize,
    pub(super) lease: Box<dyn Lease>,
}

pub(super) struct Slots {
    pub(super) locker: Arc<dyn Locker>,
    pub(super) name: String,
    pub(super) count: usize,
    /// The slot to try first: the last one freed here, or the one after the last taken.
    likely_free: AtomicUsize,
    freed: Notify,
}

impl Slots {
    pub(super) fn new(locker: Arc<dyn Locker>, name: &str, count: usize) -> Self {
        Self {
            locker,
            name: name.to_owned(),
            count,
            likely_free: AtomicUsize::new(0),
            freed: Notify::new(),
        }
    }

    /// Processes of every version must agree on these. The user's name comes last, and `part` has no
    /// slash, so no two are the same.
    pub(super) fn lock_name(&self, part: impl Display) -> String {
        format!("fenced-lock/permits/{part}/{}", self.name)
    }

    pub(super) fn note_taken(&self, number: usize) {
        self.likely_free.store((number + 1) % self.count, Relaxed);
    }

    pub(super) fn note_freed(&self, number: usize) {
        self.likely_free.store(number, Relaxed);
        self.freed.notify_one();
    }

    /// Takes a slot if one is free.
    pub(super) async fn try_any(&self) -> Result<Option<Slot>> {
        let first = self.likely_free.load(Relaxed);
        if let Some(slot) = self.try_take(first).await? {
            return Ok(Some(slot));
        }
        // In random order, since the taken slots tend to lie side by side.
        let mut untried: Vec<_> = (0..self.count).filter(|number| *number != first).collect();
        fastrand::shuffle(&mut untried);
        let mut width = GROWTH;
        while !untried.is_empty() {
            let batch = untried.split_off(untried.len().saturating_sub(width));
            let tries = join_all(batch.iter().map(|number| self.try_take(*number))).await;
            let (mut won, mut taken, mut full) = (Vec::new(), 0, None);
            for (number, tried) in batch.into_iter().zip(tries) {
                match tried {
                    Ok(Some(slot)) => won.push(slot),
                    Ok(None) => taken += 1,
                    Err(error @ LockError::AtCapacity { .. }) => {
                        untried.push(number);
                        full = Some(error);
                    }
                    Err(error) => return Err(error),
                }
            }
            if let Some(slot) = won.pop() {
                // Not just dropped: the next caller must find them free.
                join_all(won.iter().map(|spare| give_back(&*spare.lease))).await;
                return Ok(Some(slot));
            }
            // Tries in flight take up a locker's room, so a batch can be too wide for it.
            width = match full {
                None => AT_ONCE.min(width * GROWTH),
                Some(full) if taken == 0 => return Err(full),
                Some(_) => taken,
            };
        }
        Ok(None)
    }

    /// Waits for whichever slot is freed first.
    pub(super) async fn take_any(&self) -> Result<Slot> {
        // Waiting for slots that are free would win them all.
        if let Some(slot) = if_room(self.try_any().await)? {
            return Ok(slot);
        }
        let waits = (0..self.count.min(AT_ONCE)).map(|number| self.take(number));
        let mut waits = Together::from_iter(waits);
        tokio::select! {
            biased;
            slot = waits.first() => slot,
            slot = self.keep_searching() => slot,
        }
    }

    /// Covers the slots that are too many to wait for.
    async fn keep_searching(&self) -> Result<Slot> {
        if self.count <= AT_ONCE {
            return pending().await;
        }
        let start = Instant::now();
        loop {
            let pause = (start.elapsed() / 8).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
            let _ = timeout(pause, self.freed.notified()).await;
            if let Some(slot) = if_room(self.try_any().await)? {
                return Ok(slot);
            }
        }
    }

    /// Waits for a slot that stays free, although the head of the queue should have taken it.
    pub(super) async fn take_neglected(&self) -> Result<Slot> {
        loop {
            sleep(NEGLECT).await;
            let mut free = if_room(self.try_any().await)?;
            for _ in 0..LOOKS {
                let Some(slot) = free else { break };
                give_back(&*slot.lease).await;
                sleep(NEGLECT / LOOKS).await;
                free = if_room(self.try_take(slot.number).await)?;
            }
            if let Some(slot) = free {
                return Ok(slot);
            }
        }
    }

    async fn take(&self, number: usize) -> Result<Slot> {
        let lease = self.locker.acquire(&self.lock_name(number)).await?;
        Ok(Slot { number, lease })
    }

    async fn try_take(&self, number: usize) -> Result<Option<Slot>> {
        let lease = self.locker.try_acquire(&self.lock_name(number)).await?;
        Ok(lease.map(|lease| Slot { number, lease }))
    }
}

/// For a caller that goes on to wait, a full locker is one more reason to.
pub(super) fn if_room<T>(tried: Result<Option<T>>) -> Result<Option<T>> {
    match tried {
        Err(LockError::AtCapacity { .. }) => Ok(None),
        tried => tried,
    }
}

/// Releases a lock that protected nothing, so that a failure is only logged.
pub(super) async fn give_back(lease: &dyn Lease) {
    if let Err(error) = lease.release().await {
        HELPERS.warn_of(&error);
    }
}
