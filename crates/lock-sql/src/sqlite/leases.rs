//! Leases: those of a file or local locker, with a limit on their number and a close.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, Weak},
};

use async_trait::async_trait;
use futures_util::FutureExt;
use lock_core::{
    Cause, Deadliner, Fence, Holder, Lease, LockError, Loss, Mode, NameInUse, Result,
    backend::{Events, check_name},
};
use lock_local::{NameQueue, Turn};
use sqlx::{Executor, SqlitePool};
use tokio::{sync::SetOnce, time::Instant};

use super::{
    deadlocks::Wait,
    location::{Backing, Location},
};
use crate::{
    error::{self, failed},
    leasing::Leasing,
    room::{Room, Slot},
    sync::lock,
};

#[derive(Clone)]
pub(super) struct SqliteLeases(Arc<Shared>);

struct Shared {
    pool: SqlitePool,
    /// A locker that connects later must find the in-process locks that are held.
    location: Arc<Location>,
    locker: Box<dyn Backing>,
    /// Keeps the callers for one name in order, until each has its grant.
    queue: NameQueue,
    room: Arc<Room>,
    /// The leases that a close has to end, by address.
    live: Mutex<HashMap<usize, Weak<Held>>>,
    closed: SetOnce<Cause>,
}

struct Held {
    /// Taken by whichever comes first of a release and a close.
    entry: Mutex<Option<Entry>>,
    was_closed: SetOnce<()>,
    lease: Box<dyn Lease>,
}

/// A granted lock's share of `max_held`, and its line in the snapshot.
pub(super) struct Entry {
    _slot: Slot,
    _turn: Turn,
}

fn granted(lease: Box<dyn Lease>, slot: Slot, turn: Turn) -> (Box<dyn Lease>, Entry) {
    turn.granted(lease.fence());
    turn.step_aside();
    (
        lease,
        Entry {
            _slot: slot,
            _turn: turn,
        },
    )
}

struct SqliteLease {
    held: Arc<Held>,
    leases: SqliteLeases,
}

impl SqliteLeases {
    pub(super) fn new(
        pool: SqlitePool,
        location: Arc<Location>,
        locker: Box<dyn Backing>,
        room: Arc<Room>,
    ) -> Self {
        Self(Arc::new(Shared {
            pool,
            location,
            locker,
            queue: NameQueue::default(),
            room,
            live: Mutex::default(),
            closed: SetOnce::new(),
        }))
    }

    pub(super) fn location(&self) -> &Location {
        &self.0.location
    }

    pub(super) fn holds(&self, name: &str) -> bool {
        let live: Vec<_> = lock(&self.0.live)
            .values()
            .filter_map(Weak::upgrade)
            .collect();
        live.iter()
            .any(|held| held.lease.name() == name && lock(&held.entry).is_some())
    }

    pub(super) fn check_open(&self, operation: &'static str, name: Option<&str>) -> Result<()> {
        let closed = |cause: &Cause| LockError::backend_failed(operation, name, cause.clone());
        self.0.closed.get().map(closed).map_or(Ok(()), Err)
    }

    /// A lock that no close ends, since it is a scope's. Calls `queued` before it waits for another.
    pub(super) async fn wait(
        &self,
        name: &str,
        mode: Mode,
        mut queued: impl FnMut(),
    ) -> Result<(Box<dyn Lease>, Entry)> {
        let Shared {
            queue,
            room,
            locker,
            closed,
            ..
        } = &*self.0;
        let began = Instant::now();
        let wait = async {
            let mut waiting = self.events().waiting_once(name);
            let behind = || {
                waiting();
                queued();
            };
            let turn = queue.enter_as(name, mode, behind).await?;
            // The inner locker counts its own waiters.
            drop(waiting);
            let slot = room.take(name, began).await?;
            if let Some(lease) = self.try_inner(name, mode).await? {
                return Ok(granted(lease, slot, turn));
            }
            // A waiter takes no room. Once granted, it keeps the lock until there is some.
            drop(slot);
            queued();
            let lease = match mode {
                Mode::Exclusive => locker.acquire(name).await?,
                Mode::Shared => locker.acquire_shared(name).await?,
            };
            Ok(granted(lease, room.take(name, began).await?, turn))
        };
        tokio::select! {
            biased;
            cause = closed.wait() => Err(LockError::backend_failed("acquire", name, cause.clone())),
            granted = wait => granted,
        }
    }

    /// As [`wait`](Self::wait), if the name is free.
    pub(super) async fn try_once(
        &self,
        name: &str,
        mode: Mode,
    ) -> Result<Option<(Box<dyn Lease>, Entry)>> {
        check_name(name)?;
        self.check_open("acquire", Some(name))?;
        let slot = self.0.room.try_take(name)?;
        let Some(turn) = self.0.queue.try_enter_as(name, mode)? else {
            return Ok(None);
        };
        let lease = self.try_inner(name, mode).await?;
        Ok(lease.map(|lease| granted(lease, slot, turn)))
    }

    async fn try_inner(&self, name: &str, mode: Mode) -> Result<Option<Box<dyn Lease>>> {
        match mode {
            Mode::Exclusive => self.0.locker.try_acquire(name).await,
            Mode::Shared => self.0.locker.try_acquire_shared(name).await,
        }
    }

    fn register(&self, (lease, entry): (Box<dyn Lease>, Entry)) -> Result<Box<dyn Lease>> {
        let held = Arc::new(Held {
            entry: Mutex::new(Some(entry)),
            was_closed: SetOnce::new(),
            lease,
        });
        lock(&self.0.live).insert(Arc::as_ptr(&held).addr(), Arc::downgrade(&held));
        let lease = SqliteLease {
            held,
            leases: self.clone(),
        };
        // Registered first, so that a close which this misses finds the lease.
        self.check_open("acquire", Some(lease.name()))?;
        Ok(Box::new(lease))
    }

    fn close_because(&self, cause: Cause) {
        let _ = self.0.closed.set(cause);
        let live = std::mem::take(&mut *lock(&self.0.live));
        for held in live.values().filter_map(Weak::upgrade) {
            let entry = lock(&held.entry)
                .take()
                .inspect(|_| _ = held.was_closed.set(()));
            if entry.is_some() {
                // File and local leases are released at the first poll.
                let _ = held.lease.release().now_or_never();
            }
        }
    }
}

#[async_trait]
impl Leasing for SqliteLeases {
    fn events(&self) -> Events {
        Events("sqlite")
    }

    async fn acquire(&self, name: &str, mode: Mode) -> Result<Box<dyn Lease>> {
        let mut waiting = None;
        let queued = || {
            waiting.get_or_insert_with(|| {
                let (held, wanted) = (Vec::new(), (name.to_owned(), mode));
                self.location().waits.add(Wait { held, wanted })
            });
        };
        self.register(self.wait(name, mode, queued).await?)
    }

    async fn try_acquire(&self, name: &str, mode: Mode) -> Result<Option<Box<dyn Lease>>> {
        let granted = self.try_once(name, mode).await?;
        granted.map(|granted| self.register(granted)).transpose()
    }

    async fn holders(&self, name: &str) -> Result<Vec<Holder>> {
        check_name(name)?;
        self.check_open("holders", Some(name))?;
        self.0.locker.holders(name).await
    }

    fn snapshot(&self) -> Vec<NameInUse> {
        self.0.queue.snapshot()
    }

    async fn ping(&self) -> Result<()> {
        self.check_open("ping", None)?;
        let answer = self.0.pool.execute("SELECT 1 FROM fenced_lock_state").await;
        answer.map(drop).map_err(failed("ping", None))
    }

    fn pool_closed(&self) {
        if !self.0.room.is_in_use() {
            self.close_because(error::pool_closed());
        }
    }

    fn close(&self) {
        self.close_because(error::locker_closed());
    }

    async fn closed(&self) {}
}

impl SqliteLease {
    /// Puts a close in place of what the lease itself says, which is that it was released.
    fn unless_closed(&self, operation: &'static str, outcome: Result<()>) -> Result<()> {
        match self.held.was_closed.get() {
            Some(()) => Err(LockError::not_held(
                operation,
                self.name(),
                self.fence(),
                Loss::Closed,
            )),
            None => outcome,
        }
    }
}

#[async_trait]
impl Lease for SqliteLease {
    fn name(&self) -> &str {
        self.held.lease.name()
    }

    fn fence(&self) -> Fence {
        self.held.lease.fence()
    }

    fn deadliner(&self) -> Option<&dyn Deadliner> {
        None
    }

    async fn extend(&self) -> Result<()> {
        self.unless_closed("extend", self.held.lease.extend().await)
    }

    async fn release(&self) -> Result<()> {
        // First, so that the waiter that this lets in finds room.
        *lock(&self.held.entry) = None;
        self.unless_closed("release", self.held.lease.release().await)
    }

    async fn lost(&self) -> LockError {
        let loss = self.held.lease.lost().await;
        self.unless_closed("hold", Ok(())).err().unwrap_or(loss)
    }
}

impl Drop for SqliteLease {
    fn drop(&mut self) {
        lock(&self.leases.0.live).remove(&Arc::as_ptr(&self.held).addr());
    }
}
