//! The counter that a directory's fences come from, which is a [register](crate::register).

use std::{io::ErrorKind, ops::Range, sync::Arc, time::Instant};

use lock_core::Fence;

use super::state::State;
use crate::{
    failure::{Failure, Result},
    names::LEDGER,
    os::Dir,
    register::{self, Value, read},
};

const MAX_EXTRA: u64 = 63;

/// One locker's view of the ledger.
pub(crate) struct Ledger {
    dir: Dir,
    /// As this locker left it.
    state: State,
    /// Fences for any name. They are the highest of all for as long as the state stays as it was.
    spare: Range<u64>,
    /// How many spare fences to reserve next. It grows while no other locker comes between.
    extra: u64,
    /// A ceiling that this locker synced itself. One that it merely read may not be on the disk.
    synced: u64,
    /// A counter that was ahead of the wall clock, and when it was seen.
    ahead: (u64, Instant),
}

impl Ledger {
    /// Opens or creates the ledger, and lifts it to its ceiling, the wall clock and `floor`.
    pub(crate) fn open(parent: &Dir, floor: u64) -> Result<Self> {
        let dir = register::open(parent, LEDGER)?;
        let state = dir.guard_renames().and_then(|_guard| read(&dir))?;
        dir.update_permissions();
        let mut ledger = Self {
            state,
            dir,
            spare: 0..0,
            extra: 0,
            synced: 0,
            ahead: (0, Instant::now()),
        };
        ledger.update(|ledger| ledger.state.lifted(floor.max(Fence::from_clock().get())))?;
        // Whoever created it may have died before doing so. Only a reservation leaves the counter
        // below the ceiling, and whoever made that had passed this point.
        if state.counter == state.ceiling {
            parent.sync()?;
        }
        Ok(ledger)
    }

    /// Reserves from one to `wanted` fences, above all earlier ones and safe from a power loss.
    pub(crate) fn reserve(
        &mut self,
        parent: impl FnOnce() -> Result<Arc<Dir>>,
        wanted: u64,
    ) -> Result<Range<u64>> {
        match self.reserve_here(wanted) {
            Err(failure) if failure.kind() == ErrorKind::NotFound => {
                *self = Self::open(&*parent()?, self.state.counter)?;
                self.reserve_here(wanted)
            }
            done => done,
        }
    }

    fn reserve_here(&mut self, wanted: u64) -> Result<Range<u64>> {
        if self.spare.end - self.spare.start < wanted || !self.dir.has(&self.state.file_name()) {
            self.refill(wanted)?;
        }
        // Last, so that any ledger that replaces this one is younger than these fences.
        if !self.dir.in_place()? {
            return Err(Failure::removed(self.dir.path()));
        }
        let start = self.spare.start;
        self.spare.start = self.spare.end.min(start + wanted);
        Ok(start..self.spare.start)
    }

    fn refill(&mut self, wanted: u64) -> Result<()> {
        self.spare = 0..0;
        let left = self.state;
        let found = self.update(|ledger| {
            let extra = if ledger.state == left {
                ledger.extra
            } else {
                0
            };
            let clock = ledger.clock();
            ledger.state.reserved(wanted + extra, clock)
        })?;
        self.extra = if found == left {
            MAX_EXTRA.min(self.extra * 2 + 1)
        } else {
            0
        };
        if self.state.counter > self.synced {
            self.dir.sync()?;
            self.synced = self.state.ceiling;
        }
        self.spare = found.counter + 1..self.state.counter + 1;
        Ok(())
    }

    /// Swaps the state for the one that `next` makes of it, and gives the old one.
    fn update(&mut self, next: impl Fn(&mut Self) -> State) -> Result<State> {
        let _guard = self.dir.guard_renames()?;
        loop {
            let (old, new) = (self.state, next(self));
            let path = self.dir.path();
            if Fence::new(new.ceiling).is_none() {
                return Err(Failure::refused(path, "the ledger has no fences left"));
            }
            match self.dir.rename(&old.file_name(), &new.file_name()) {
                Ok(()) => {
                    self.state = new;
                    return Ok(old);
                }
                Err(failure) if failure.kind() == ErrorKind::NotFound => {
                    match read::<State>(&self.dir)? {
                        // An old copy was put back, which is as good as another ledger.
                        found if found.counter < old.counter => return Err(Failure::removed(path)),
                        found => self.state = found,
                    }
                }
                Err(failure) => return Err(failure),
            }
        }
    }

    /// The wall clock in microseconds. While that is set back, a clock that runs on from the
    /// counter, or else every grant would need a sync.
    fn clock(&mut self) -> u64 {
        let (start, since) = self.ahead;
        let running = start.saturating_add(since.elapsed().as_micros() as u64);
        let clock = running.max(Fence::from_clock().get());
        if self.state.counter > clock {
            self.ahead = (self.state.counter, Instant::now());
        }
        clock
    }
}
