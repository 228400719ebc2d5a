use std::{
    fmt,
    future::poll_fn,
    sync::{Arc, Mutex, PoisonError},
    task::Poll,
};

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use crate::{
    Deadliner, Fence, Lease, LockError, Result,
    backend::HELPERS,
    launch::{Job, launch},
    renew::until_lost,
};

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
/// Ending the task alone would leave the future, and so the lock, alive until the runtime next runs.
struct Renewer {
    renewal: Renewal,
    ended: CancellationToken,
}

type Renewal = Arc<Mutex<Option<BoxFuture<'static, ()>>>>;

/// The task's end of a [`Renewer`]. Dropping it, as a runtime that shuts down does, is the end.
struct RenewalJob {
    renewal: Renewal,
    ended: CancellationToken,
}

impl Drop for RenewalJob {
    fn drop(&mut self) {
        self.ended.cancel();
    }
}

impl Job for RenewalJob {
    fn is_wanted(&self) -> bool {
        !self.ended.is_cancelled()
    }

    fn spawn(self: Box<Self>) {
        tokio::spawn(async move {
            let renewal = poll_fn(|cx| {
                match &mut *self.renewal.lock().unwrap_or_else(PoisonError::into_inner) {
                    Some(renewal) => renewal.as_mut().poll(cx),
                    None => Poll::Ready(()),
                }
            });
            self.ended.run_until_cancelled(renewal).await;
        });
    }
}

impl Renewer {
    fn spawn(renewal: BoxFuture<'static, ()>) -> Self {
        let renewal = Arc::new(Mutex::new(Some(renewal)));
        let ended = CancellationToken::new();
        let job = RenewalJob {
            renewal: Arc::clone(&renewal),
            ended: ended.clone(),
        };
        match Handle::try_current() {
            Ok(runtime) => launch(&runtime, Box::new(job)),
            Err(cause) => HELPERS.failed(&LockError::backend_failed("renewal", None, cause)),
        }
        Self { renewal, ended }
    }

    fn stop(&self) {
        self.ended.cancel();
        *self.renewal.lock().unwrap_or_else(PoisonError::into_inner) = None;
    }
}

impl Drop for Renewer {
    fn drop(&mut self) {
        self.stop();
    }
}
