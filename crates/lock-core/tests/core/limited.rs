//! A local locker with limited room, which answers after a delay and counts its polls.

use std::{
    future::poll_fn,
    pin::pin,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use async_trait::async_trait;
use lock_core::{Deadliner, Fence, Lease, LockError, Locker, Result};
use lock_local::{LocalLease, LocalLocker};
use tokio::{
    sync::{Notify, OwnedSemaphorePermit, Semaphore},
    time::sleep,
};

const ROUND_TRIP: Duration = Duration::from_millis(1);

/// `acquire` gives up on room after this long without a release.
pub(crate) const STALL: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub(crate) struct Limited(Arc<Shared>);

struct Shared {
    names: LocalLocker,
    limit: usize,
    room: Arc<Semaphore>,
    released: Notify,
    polls: AtomicUsize,
}

impl Limited {
    pub(crate) fn new(limit: usize) -> Self {
        Self(Arc::new(Shared {
            names: crate::locker(),
            limit,
            room: Arc::new(Semaphore::new(limit)),
            released: Notify::new(),
            polls: AtomicUsize::new(0),
        }))
    }

    /// Takes `name` as another process would, and so takes no room.
    pub(crate) async fn hold_elsewhere(&self, name: &str) -> LocalLease {
        self.0.names.acquire(name).await.unwrap()
    }

    pub(crate) fn held(&self) -> usize {
        self.0.limit - self.0.room.available_permits()
    }

    /// The polls of its futures, and those of its leases, since the last call.
    pub(crate) fn take_polls(&self) -> usize {
        self.0.polls.swap(0, Relaxed)
    }

    async fn counted<T>(&self, future: impl Future<Output = T>) -> T {
        let mut future = pin!(future);
        poll_fn(|cx| {
            self.0.polls.fetch_add(1, Relaxed);
            future.as_mut().poll(cx)
        })
        .await
    }

    fn full(&self, name: &str) -> LockError {
        LockError::at_capacity(name, self.0.limit, "it is full")
    }

    async fn grant(&self, lease: LocalLease, room: OwnedSemaphorePermit) -> Box<dyn Lease> {
        let lease = LimitedLease {
            lease,
            room: Mutex::new(Some(room)),
            locker: self.clone(),
        };
        self.counted(sleep(ROUND_TRIP)).await;
        Box::new(lease)
    }
}

#[async_trait]
impl Locker for Limited {
    async fn acquire(&self, name: &str) -> Result<Box<dyn Lease>> {
        let lease = self.0.names.acquire(name).await?;
        let mut room = pin!(Arc::clone(&self.0.room).acquire_owned());
        loop {
            lease.extend().await?;
            tokio::select! {
                biased;
                room = &mut room => return Ok(self.grant(lease, room.unwrap()).await),
                () = self.0.released.notified() => {}
                () = sleep(STALL) => return Err(self.full(name)),
            }
        }
    }

    async fn try_acquire(&self, name: &str) -> Result<Option<Box<dyn Lease>>> {
        let room = Arc::clone(&self.0.room).try_acquire_owned();
        let room = room.map_err(|_| self.full(name))?;
        Ok(match self.0.names.try_acquire(name).await? {
            Some(lease) => Some(self.grant(lease, room).await),
            None => None,
        })
    }
}

struct LimitedLease {
    lease: LocalLease,
    room: Mutex<Option<OwnedSemaphorePermit>>,
    locker: Limited,
}

impl LimitedLease {
    fn free_room(&self) {
        if self.room.lock().unwrap().take().is_some() {
            self.locker.0.released.notify_waiters();
        }
    }
}

impl Drop for LimitedLease {
    fn drop(&mut self) {
        self.free_room();
    }
}

#[async_trait]
impl Lease for LimitedLease {
    fn name(&self) -> &str {
        self.lease.name()
    }

    fn fence(&self) -> Fence {
        self.lease.fence()
    }

    fn deadliner(&self) -> Option<&dyn Deadliner> {
        self.locker.0.polls.fetch_add(1, Relaxed);
        self.lease.deadliner()
    }

    async fn extend(&self) -> Result<()> {
        self.locker.counted(sleep(ROUND_TRIP)).await;
        self.lease.extend().await
    }

    async fn release(&self) -> Result<()> {
        self.locker.counted(sleep(ROUND_TRIP)).await;
        self.free_room();
        self.lease.release().await
    }

    async fn lost(&self) -> LockError {
        self.locker.counted(self.lease.lost()).await
    }
}
