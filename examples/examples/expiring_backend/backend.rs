//! The backend. Each caller has an entry in the store. The oldest entry of a name holds its lock,
//! and the entry's number is the fence.

use std::{
    sync::{Mutex, OnceLock},
    time::Duration,
};

use async_trait::async_trait;
use fenced_lock::{
    Deadliner, Fence, Lease, LockError, Locker, Loss, Result,
    backend::{Events, Stopwatch, Tenure, check_name},
};
use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use tokio::time::{Instant, sleep, sleep_until};

use crate::store::{Standing, Store};

const EVENTS: Events = Events("expiring");
const POLL: Duration = Duration::from_millis(10);

pub(crate) struct StoreLocker(pub(crate) Store);

/// An entry that the store may have. It is built before the first request, so that a call that is
/// cancelled at any point removes what it made.
struct Entry {
    store: Store,
    id: u128,
}

impl Drop for Entry {
    fn drop(&mut self) {
        drop(self.store.remove(self.id));
    }
}

impl Entry {
    fn new(store: &Store) -> Self {
        let (store, id) = (store.clone(), fastrand::u128(..));
        Self { store, id }
    }

    /// Joins the queue of `name`, or stays in it. At its head, gives the fence and the deadline.
    async fn ask(&self, name: &str) -> Result<Option<(Fence, Instant)>> {
        check_name(name)?;
        loop {
            // Counted from before the request, so that it passes before the store's own does.
            let deadline = Instant::now() + self.store.ttl;
            let standing = self.store.renew(self.id, Some(name)).await;
            match standing.map_err(|cause| LockError::backend_failed("acquire", name, cause))? {
                // The answer is old: this future was not polled for a while.
                Standing::First(_) if deadline < Instant::now() + self.store.ttl * 9 / 10 => {}
                Standing::First(fence) => return Ok(Some((fence, deadline))),
                Standing::Behind | Standing::Gone => return Ok(None),
            }
        }
    }

    fn lease(self, name: &str, grant: (Fence, Instant), waited: Duration) -> Box<dyn Lease> {
        Box::new(StoreLease {
            tenure: Tenure::begin(EVENTS, name.into(), grant.0, waited),
            deadline: Mutex::new(grant.1),
            removal: OnceLock::new(),
            entry: self,
        })
    }
}

#[async_trait]
impl Locker for StoreLocker {
    async fn acquire(&self, name: &str) -> Result<Box<dyn Lease>> {
        let (entry, waited) = (Entry::new(&self.0), Stopwatch::start());
        let mut waiting = EVENTS.waiting_once(name);
        loop {
            if let Some(grant) = entry.ask(name).await? {
                return Ok(entry.lease(name, grant, waited.elapsed()));
            }
            waiting();
            sleep(POLL).await;
        }
    }

    async fn try_acquire(&self, name: &str) -> Result<Option<Box<dyn Lease>>> {
        let entry = Entry::new(&self.0);
        let grant = entry.ask(name).await?;
        Ok(grant.map(|grant| entry.lease(name, grant, Duration::ZERO)))
    }
}

struct StoreLease {
    tenure: Tenure,
    deadline: Mutex<Instant>,
    /// The answer to the first release. It is kept, since that call may be dropped, and another
    /// request could not tell the release from a loss.
    removal: OnceLock<Shared<BoxFuture<'static, Result<bool>>>>,
    entry: Entry,
}

impl StoreLease {
    /// Fails once the lease is over, which it is from its deadline on, whatever the store says.
    fn check(&self, operation: &'static str) -> Result<()> {
        if self.removal.get().is_none() && self.deadline() <= Instant::now() {
            self.tenure.end(Loss::Expired);
        }
        self.tenure.check(operation)
    }

    /// Ends the tenure, for an entry that is gone or is being removed.
    async fn end(&self) -> Result<()> {
        let was_released = match self.removal.get() {
            Some(removal) => removal.clone().await?,
            None => false,
        };
        self.tenure.end(if was_released {
            Loss::Released
        } else {
            Loss::Expired
        });
        Ok(())
    }
}

#[async_trait]
impl Lease for StoreLease {
    fn name(&self) -> &str {
        self.tenure.name()
    }

    fn fence(&self) -> Fence {
        self.tenure.fence()
    }

    fn deadliner(&self) -> Option<&dyn Deadliner> {
        Some(self)
    }

    async fn extend(&self) -> Result<()> {
        self.check("extend")?;
        let renewed = Instant::now() + self.entry.store.ttl;
        let standing = self.entry.store.renew(self.entry.id, None).await;
        let failed = |cause| LockError::backend_failed("extend", self.name(), cause);
        if standing.map_err(failed)? == Standing::Gone {
            self.end().await?;
        }
        self.check("extend")?;
        let mut deadline = self.deadline.lock().unwrap();
        *deadline = renewed.max(*deadline);
        Ok(())
    }

    async fn release(&self) -> Result<()> {
        if self.check("release").is_ok() {
            self.removal.get_or_init(|| {
                let (answer, name) = (
                    self.entry.store.remove(self.entry.id),
                    self.name().to_owned(),
                );
                let failed = move |cause| LockError::backend_failed("release", &*name, cause);
                answer.map(|answer| answer.map_err(failed)).boxed().shared()
            });
            self.end().await?;
        }
        self.tenure.release()
    }

    async fn lost(&self) -> LockError {
        let watch = async {
            while !matches!(
                self.entry.store.look(self.entry.id).await,
                Ok(Standing::Gone)
            ) {
                sleep(POLL * 10).await;
            }
        };
        let expiry = async {
            while self.deadline() > Instant::now() {
                sleep_until(self.deadline()).await;
            }
        };
        tokio::select! {
            biased;
            _ = self.tenure.ended() => {}
            () = expiry => {}
            () = watch => drop(self.end().await),
        }
        self.tenure.not_held("hold", self.tenure.end(Loss::Expired))
    }
}

impl Deadliner for StoreLease {
    fn deadline(&self) -> Instant {
        *self.deadline.lock().unwrap()
    }
}

impl Drop for StoreLease {
    fn drop(&mut self) {
        let _ = self.check("drop");
        self.tenure.end(Loss::Released);
    }
}
