//! `--once-per`. The library's `once_per` takes the lock itself and shows its work only the fence. So
//! it is given a locker that waits as the flags say, and that keeps the lease for the job to watch.

use std::{
    process::ExitStatus,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use async_trait::async_trait;
use fenced_lock::{Deadliner, Fence, Lease, LockError, Locker, Mark, MarkStore, OncePer, Result};

use super::{acquire::Request, job};
use crate::{args::Task, failure::Failure};

/// Gives `None` if the lock stayed busy, and success if the period is already done.
pub(super) async fn run(
    request: &Request<'_>,
    task: &Task<'_>,
    period: Duration,
) -> Result<Option<ExitStatus>, Failure> {
    let granted = Mutex::default();
    let locks = Recorder { request, granted };
    let work = async |_fence| {
        let lease = locks.granted().clone();
        let lease = lease.ok_or_else(|| Failure::lost("the lock was never granted"))?;
        match job::run(task, &*lease, request.signals).await? {
            status if status.success() => Ok(()),
            status => Err(NotDone::Exited(status)),
        }
    };
    match locks.once_per(task.name, period, work).await {
        Ok(_) => Ok(locks.granted().is_some().then(ExitStatus::default)),
        Err(NotDone::Exited(status)) => Ok(Some(status)),
        Err(NotDone::Failed(failure)) => Err(failure),
    }
}

/// Why the period stays open.
enum NotDone {
    Exited(ExitStatus),
    Failed(Failure),
}

impl<E: Into<Failure>> From<E> for NotDone {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

struct Recorder<'a> {
    request: &'a Request<'a>,
    /// The outcome of the last try.
    granted: Mutex<Option<Arc<dyn Lease>>>,
}

impl Recorder<'_> {
    fn granted(&self) -> MutexGuard<'_, Option<Arc<dyn Lease>>> {
        self.granted.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[async_trait]
impl Locker for Recorder<'_> {
    async fn acquire(&self, name: &str) -> Result<Box<dyn Lease>> {
        let busy = || LockError::timed_out(name, self.request.patience.unwrap_or_default());
        self.try_acquire(name).await?.ok_or_else(busy)
    }

    async fn try_acquire(&self, name: &str) -> Result<Option<Box<dyn Lease>>> {
        let lease = self.request.acquire(name).await?.map(Arc::from);
        self.granted().clone_from(&lease);
        Ok(lease.map(|lease| Box::new(Recorded(lease)) as _))
    }
}

#[async_trait]
impl MarkStore for Recorder<'_> {
    async fn read_mark(&self, lease: &dyn Lease) -> Result<Option<Mark>> {
        let reading = self.request.backend.locks.read_mark(lease);
        self.request.signals.obeying(reading).await
    }

    async fn raise_mark(&self, lease: &dyn Lease, mark: Mark) -> Result<()> {
        self.request.backend.locks.raise_mark(lease, mark).await
    }
}

struct Recorded(Arc<dyn Lease>);

#[async_trait]
impl Lease for Recorded {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn fence(&self) -> Fence {
        self.0.fence()
    }

    fn deadliner(&self) -> Option<&dyn Deadliner> {
        self.0.deadliner()
    }

    async fn extend(&self) -> Result<()> {
        self.0.extend().await
    }

    async fn release(&self) -> Result<()> {
        self.0.release().await
    }

    async fn lost(&self) -> LockError {
        self.0.lost().await
    }
}
