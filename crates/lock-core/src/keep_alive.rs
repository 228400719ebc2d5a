use std::{
    fmt,
    future::poll_fn,
    sync::{Arc, Mutex, PoisonError},
    task::Poll,
};

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use tokio::{runtime::Handle, task::AbortHandle};
use tokio_util::sync::CancellationToken;

use crate::{Deadliner, Fence, Lease, LockError, Result, backend::HELPERS, renew::until_lost};

/// A [`Lease`] that renews itself in a background task. Dropping it stops the task and releases
/// the lock, at once.
///
/// Renewal keeps the lease for as long as the runtime runs, even if the holder's own task hangs.
#[must_use = "dropping a lease releases its lock"]
pub struct KeepAlive<L: Lease = Box<dyn Lease>> {
    renewer: Renewer,
    lease: Arc<L>,
}

impl<L: Lease + 'static> KeepAlive<L> {
    /// Starts renewing `lease` on the current tokio runtime.
    ///
    /// Without a runtime, or once it has shut down, nothing renews or watches the lease, so the
    /// [`token`](Self::token) is cancelled.
    pub fn start(lease: L) -> Self {
        let lease = Arc::new(lease);
        let renewed = Arc::clone(&lease);
        let renewer = Renewer::spawn(Box::pin(async move {
            until_lost(&*renewed).await;
        }));
        Self { renewer, lease }
    }

    /// A token that is cancelled when the lease ends or renewal stops. Cancelling it yourself
    /// does not affect the lease.
    pub fn token(&self) -> CancellationToken {
        self.renewer.ended.child_token()
    }

    /// Stops renewing and hands the lease back, still held and with a full lifetime. Tokens are
    /// cancelled, since nothing watches the lease for them any more.
    ///
    /// # Errors
    ///
    /// Those of [`Lease::extend`]. The lease is then dropped.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops the lease.
    pub async fn stop(self) -> Result<L> {
        let Self { renewer, lease } = self;
        // That ends the only other use of the `Arc`.
        drop(renewer);
        lease.extend().await?;
        Arc::try_unwrap(lease).map_err(|lease| {
            LockError::backend_failed("stop", lease.name(), "the renewal is still running")
        })
    }
}

#[async_trait]
impl<L: Lease> Lease for KeepAlive<L> {
    fn name(&self) -> &str {
        self.lease.name()
    }

    fn fence(&self) -> Fence {
        self.lease.fence()
    }

    fn deadliner(&self) -> Option<&dyn Deadliner> {
        self.lease.deadliner()
    }

    async fn extend(&self) -> Result<()> {
        let extended = self.lease.extend().await;
        if matches!(extended, Err(LockError::NotHeld { .. })) {
            self.renewer.stop();
        }
        extended
    }

    async fn release(&self) -> Result<()> {
        // First, so that the work is told before another can hold the lock.
        self.renewer.stop();
        self.lease.release().await
    }

    async fn lost(&self) -> LockError {
        let loss = self.lease.lost().await;
        self.renewer.stop();
        loss
    }
}

impl<L: Lease> fmt::Debug for KeepAlive<L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lease: &dyn Lease = &*self.lease;
        f.debug_tuple("KeepAlive").field(&lease).finish()
    }
}

/// A task whose future can be taken back.
///
/// Aborting alone would leave the future, and with it the lock, alive until the runtime next runs.
struct Renewer {
    renewal: Arc<Mutex<Option<BoxFuture<'static, ()>>>>,
    task: Option<AbortHandle>,
    ended: CancellationToken,
}

impl Renewer {
    fn spawn(renewal: BoxFuture<'static, ()>) -> Self {
        let renewal = Arc::new(Mutex::new(Some(renewal)));
        let ended = CancellationToken::new();
        let (shared, cancel_on_drop) = (Arc::clone(&renewal), ended.clone().drop_guard());
        let task = async move {
            let _cancel_on_drop = cancel_on_drop;
            poll_fn(
                |cx| match &mut *shared.lock().unwrap_or_else(PoisonError::into_inner) {
                    Some(renewal) => renewal.as_mut().poll(cx),
                    None => Poll::Ready(()),
                },
            )
            .await;
        };
        let task = Handle::try_current()
            .map(|runtime| runtime.spawn(task).abort_handle())
            .map_err(|cause| HELPERS.failed(&LockError::backend_failed("renewal", None, cause)))
            .ok();
        Self {
            renewal,
            task,
            ended,
        }
    }

    fn stop(&self) {
        self.ended.cancel();
        *self.renewal.lock().unwrap_or_else(PoisonError::into_inner) = None;
        if let Some(task) = &self.task {
            task.abort();
        }
    }
}

impl Drop for Renewer {
    fn drop(&mut self) {
        self.stop();
    }
}
