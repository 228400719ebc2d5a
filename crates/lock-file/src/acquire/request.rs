use std::{path::Path, sync::Arc, time::Instant};

use super::pending_lock::PendingLock;
use crate::{
    failure::{Failure, Result, retry_if_removed},
    fences::{Block, read_record},
    hold::Grant,
    lock_file::LockFile,
    os::{Changes, Mode, OpenFile},
    queue::{Place, Stall, Verdict},
    store::Store,
};

/// One call's attempts on a name. It moves to the blocking pool and back, with its descriptors.
pub(super) struct Request {
    store: Arc<Store>,
    pub(super) name: Arc<str>,
    mode: Mode,
    /// Whether it queues, as `acquire` does and `try_acquire` does not.
    waits: bool,
    lock: Option<Box<LockFile>>,
    place: Option<Place>,
    admits_until: Option<Instant>,
}

/// With a block, the pending lock is locked.
pub(super) type Outcome = std::result::Result<Block, Refusal>;

pub(super) enum Refusal {
    /// Somebody else has the lock.
    Busy,
    /// Nobody has a lease, but somebody is about to take one or to remove the file.
    Unsettled,
}

impl Request {
    pub(super) fn new(
        store: &Arc<Store>,
        name: &str,
        mode: Mode,
        lock: Option<Box<LockFile>>,
        waits: bool,
    ) -> Self {
        Self {
            store: Arc::clone(store),
            name: name.into(),
            mode,
            waits,
            lock,
            place: None,
            admits_until: None,
        }
    }

    /// Blocks on the file system, but never on a holder.
    pub(super) fn attempt(&mut self, pending: &PendingLock) -> Result<Outcome> {
        retry_if_removed(|| {
            let outcome = self.attempt_once(pending);
            if !matches!(outcome, Ok(Ok(_))) {
                pending.unlock()?;
            }
            outcome
        })
    }

    fn attempt_once(&mut self, pending: &PendingLock) -> Result<Outcome> {
        let lock = match self.lock.take() {
            Some(lock) if lock.file.in_place()? => lock,
            _ => pending
                .unlock()
                .and_then(|()| self.store.open_file(&self.name))?,
        };
        let lock = self.lock.insert(lock);
        self.place.take_if(|place| !place.is_in(&lock.dir));
        if self.place.is_none() && lock.has_waiters() {
            self.place = Some(Place::new(&lock.dir, &lock.entries, self.mode));
        }
        if let Some(place) = self.place.as_mut().filter(|_| !pending.is_locked()) {
            place.update(self.waits)?;
        }

        // One that is not first only looks whether the lock is free, of readers too.
        let is_behind = self.place.as_ref().is_some_and(|place| place.ahead() > 0);
        let mode = if is_behind {
            Mode::Exclusive
        } else {
            self.mode
        };
        if !pending.try_lock(&lock.file, mode)? {
            lock.stall.saw_taken(Instant::now());
            let size = lock.file.size_in_place()?;
            let size = size.ok_or_else(|| Failure::removed(&lock.file.path))?;
            if !self.waits && size == OpenFile::BEING_REMOVED {
                return Ok(Err(Refusal::Unsettled));
            }
            if let Some(place) = self.place.as_ref().filter(|_| mode != self.mode)
                && !self.waits
                && place.marker_is_leaving()?
            {
                return Ok(Err(Refusal::Unsettled));
            }
            if self.waits && self.place.is_none() {
                let place = Place::new(&lock.dir, &lock.entries, self.mode);
                self.place.insert(place).update(true)?;
            }
            return Ok(Err(Refusal::Busy));
        }
        if let Some(place) = self.place.as_mut().filter(|_| is_behind) {
            let record = read_record(&lock.file)?;
            match lock.stall.saw_free(record, place.ahead(), Instant::now()) {
                Verdict::Overtake => place.overtake()?,
                verdict => {
                    pending.unlock()?;
                    if verdict == Verdict::WakeAll {
                        place.wake_all();
                    }
                    return Ok(Err(Refusal::Unsettled));
                }
            }
        }

        if mode != self.mode {
            pending.unlock()?;
            if !pending.try_lock(&lock.file, self.mode)? {
                return Ok(Err(Refusal::Unsettled));
            }
        }
        if self.mode == Mode::Shared {
            let (now, place) = (Instant::now(), self.place.as_ref());
            let waited = place.map_or(Ok(None), Place::longest_writers_wait)?;
            self.admits_until = now.checked_sub(waited.unwrap_or_default());
        }

        let reserve = |wanted| self.store.reserve(wanted);
        let block = (lock.block).successor(&lock.file, self.mode, self.place.is_some(), reserve)?;
        self.place = None;
        Ok(Ok(block))
    }

    /// Hands over the file that the last attempt locked.
    pub(super) fn into_grant(mut self, block: Block) -> Option<Grant> {
        let mut lock = self.lock.take()?;
        (lock.block, lock.stall) = (block, Stall::default());
        let fence = lock.block.next_fence()?;
        Some(Grant::new(&self.store, lock, fence, self.admits_until))
    }

    /// After a refusal: whether another attempt could end differently. It makes no file.
    ///
    /// The second waiter moves up here, and the first keeps a lock that it finds free, so that a
    /// blocking pool that lags costs neither its turn. The others would get in the way of the
    /// first, so they look at the lock only if `overdue`.
    pub(super) fn has_news(&mut self, pending: &PendingLock, overdue: bool) -> Result<bool> {
        let (Some(lock), Some(place)) = (&mut self.lock, &mut self.place) else {
            return Ok(true);
        };
        place.take_marker()?;
        if place.ahead() == 0 && pending.try_lock(&lock.file, self.mode)? {
            return Ok(true);
        }
        if place.is_out_of_date()? {
            return Ok(true);
        }
        if place.ahead() > 0 && overdue {
            if pending.try_lock(&lock.file, Mode::Exclusive)? {
                pending.unlock()?;
                return Ok(true);
            }
            lock.stall.saw_taken(Instant::now());
        }
        Ok(!lock.file.in_place()?)
    }

    pub(super) fn is_first(&self) -> bool {
        self.place.as_ref().is_some_and(|place| place.ahead() == 0)
    }

    pub(super) fn watched(&self) -> Vec<(&Path, Changes)> {
        match (&self.lock, &self.place) {
            (Some(lock), Some(place)) => place.watched(&lock.file.path),
            _ => Vec::new(),
        }
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        // A file that a pending lock still has is only closed.
        if let Some(lock) = self.lock.take_if(|lock| Arc::strong_count(&lock.file) == 1) {
            self.store.idle.keep(lock);
        }
    }
}
