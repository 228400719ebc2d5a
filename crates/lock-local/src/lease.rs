use std::{fmt, sync::atomic::Ordering::Relaxed, time::Duration};

use async_trait::async_trait;
use compact_str::CompactString;
use lock_core::{Deadliner, Fence, Lease, LockError, Loss, Result, backend::Events};
use tokio::time::Instant;

use crate::{
    effects::Effects,
    entry::Key,
    owner::{Mode, NEVER, Owner, Tick},
    shard::Shard,
    sync::{Arc, AtomicI64, AtomicU32},
    table::{Grant, Table},
};

const HELD: u32 = 0;
const RELEASED: u32 = 1;
const EXPIRED: u32 = 2;

/// A lease from a [`LocalLocker`](crate::LocalLocker). Its methods are those of [`Lease`].
#[must_use = "dropping a lease releases its lock"]
pub struct LocalLease {
    shard: Arc<Shard>,
    name: CompactString,
    hash: u64,
    fence: Fence,
    /// With `state` it fills one word, so that a lease moves in whole words.
    mode: Mode,
    granted: Tick,
    // Both change only while the table is locked, which is what orders them.
    deadline: AtomicI64,
    state: AtomicU32,
}

impl LocalLease {
    #[inline(always)]
    pub(crate) fn new(shard: &Arc<Shard>, key: Key, mode: Mode, grant: Grant) -> Self {
        Self {
            name: key.name.into(),
            hash: key.hash,
            fence: grant.fence,
            mode,
            granted: grant.at,
            deadline: AtomicI64::new(grant.deadline),
            state: AtomicU32::new(HELD),
            shard: Arc::clone(shard),
        }
    }

    /// Apart from `new`, which can then build the lease in its caller's place.
    #[cold]
    pub(crate) fn announced(
        shard: &Arc<Shard>,
        key: Key,
        mode: Mode,
        grant: Grant,
        waited: Duration,
    ) -> Self {
        // First, so that a subscriber that panics cannot leak the lock.
        let lease = Self::new(shard, key, mode, grant);
        shard.events.granted(key.name, lease.fence, waited);
        lease
    }

    #[inline]
    fn key(&self) -> Key<'_> {
        Key {
            name: &self.name,
            hash: self.hash,
        }
    }

    #[inline]
    fn owner(&self) -> Owner {
        Owner::new(self.fence.get(), self.mode)
    }

    #[inline]
    fn expiry(&self) -> Option<Tick> {
        Some(self.deadline.load(Relaxed)).filter(|deadline| *deadline != NEVER)
    }

    /// The time, unless it makes no difference to this lease.
    #[inline]
    fn now(&self) -> Tick {
        if self.expiry().is_some() || Events::debug_wanted() {
            self.shard.clock.now()
        } else {
            self.granted
        }
    }

    /// Runs a rule that gives `None` if this lease no longer has the name, and says why then.
    fn apply<R>(
        &self,
        rule: impl FnOnce(&mut Table, Tick, &mut Effects) -> Option<R>,
    ) -> Result<R, Loss> {
        let now = self.now();
        let (result, before, after) = self.shard.apply(self.key(), |table, effects| {
            let before = self.state.load(Relaxed);
            let result = rule(table, now, effects);
            if result.is_none() && before == HELD {
                self.state.store(EXPIRED, Relaxed);
            }
            (result, before, self.state.load(Relaxed))
        });
        let reason = match after {
            RELEASED => Loss::Released,
            _ => Loss::Expired,
        };
        if after != before {
            let held = Duration::from_nanos((now - self.granted).try_into().unwrap_or(0));
            self.shard
                .events
                .ended(&self.name, self.fence, reason, held);
        }
        result.ok_or(reason)
    }

    fn end(&self) -> Result<(), Loss> {
        self.apply(|table, now, effects| {
            table.release(self.key(), self.owner(), now, effects)?;
            self.state.store(RELEASED, Relaxed);
            Some(())
        })
    }

    fn not_held(&self, operation: &'static str, reason: Loss) -> LockError {
        LockError::not_held(operation, &self.name, self.fence, reason)
    }
}

#[async_trait]
impl Lease for LocalLease {
    fn name(&self) -> &str {
        &self.name
    }

    fn fence(&self) -> Fence {
        self.fence
    }

    fn deadliner(&self) -> Option<&dyn Deadliner> {
        self.expiry().and(Some(self))
    }

    async fn extend(&self) -> Result<()> {
        self.apply(|table, now, effects| {
            let deadline = table.extend(self.key(), self.owner(), now, effects)?;
            self.deadline.store(deadline, Relaxed);
            Some(())
        })
        .map_err(|reason| self.not_held("extend", reason))
    }

    async fn release(&self) -> Result<()> {
        match self.end() {
            Ok(()) | Err(Loss::Released) => Ok(()),
            Err(reason) => Err(self.not_held("release", reason)),
        }
    }

    async fn lost(&self) -> LockError {
        let watchers = self.apply(|table, now, effects| {
            let entry = table.held(self.key(), self.owner(), now, effects)?;
            Some(entry.watchers(self.owner()))
        });
        let reason = match watchers {
            Err(reason) => reason,
            Ok(watchers) => loop {
                // Listen, then check. The timer is our own, because a lease can outlive its locker.
                let ended = watchers.notified();
                let deadline = self.apply(|table, now, effects| {
                    table.held(self.key(), self.owner(), now, effects)?;
                    Some(self.expiry())
                });
                match deadline {
                    Err(reason) => break reason,
                    Ok(deadline) => tokio::select! {
                        biased;
                        () = ended => {}
                        () = self.shard.clock.sleep_until(deadline) => {}
                    },
                }
            },
        };
        self.not_held("hold", reason)
    }
}

impl Deadliner for LocalLease {
    fn deadline(&self) -> Instant {
        self.shard.clock.instant(self.deadline.load(Relaxed))
    }
}

impl Drop for LocalLease {
    #[inline]
    fn drop(&mut self) {
        if self.state.load(Relaxed) != HELD {
            return;
        }
        // Only an event needs the time, and a warning only if the deadline is near.
        let is_near = |deadline| self.shard.clock.is_near(deadline);
        let needs_time =
            Events::debug_wanted() || Events::warn_wanted() && self.expiry().is_some_and(is_near);
        if needs_time || !self.shard.leave(self.key(), self.owner()) {
            let _ = self.end();
        }
    }
}

impl fmt::Debug for LocalLease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        <dyn Lease>::fmt(self, f)
    }
}
