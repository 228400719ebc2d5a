use std::{fmt, sync::Arc, time::Duration};

use axum::{
    extract::FromRequestParts,
    response::{IntoResponse, Response},
};
use lock_core::{Locker, backend::FOREVER};
use tokio_util::task::TaskTracker;
use tower_layer::Layer;

use crate::{LockRejection, LockService};

/// Runs each request under a lock whose name is made from the extractor `X`, given the state `T`.
///
/// The lease is renewed while the handler runs, and released before the response is sent, unless
/// the handler has passed its [`Locked`](crate::Locked) on. The handler's response is sent only if
/// the lock was held throughout; otherwise the client gets a [`LockRejection`]. A handler's panic
/// frees the lock and then goes on unwinding.
///
/// # Cancel safety
///
/// A request that is dropped while it waits, by a disconnect or an outer timeout, leaves the queue.
/// Once the lock is granted, dropping the request does not stop the handler: from its first wait
/// on it runs in a task of its own, which has the request's tracing span but no task-local values.
/// Stacked layers share the outermost one's task, so a timeout between two of them does stop it.
pub struct LockLayer<X, T = ()> {
    pub(crate) locker: Arc<dyn Locker>,
    pub(crate) state: T,
    pub(crate) name: Arc<dyn Fn(X) -> String + Send + Sync>,
    pub(crate) wait: Duration,
    pub(crate) max_hold: Duration,
    pub(crate) reject: Arc<dyn Fn(LockRejection) -> Response + Send + Sync>,
    pub(crate) tracker: Option<TaskTracker>,
}

impl<X: FromRequestParts<()>> LockLayer<X> {
    /// Locks the name that `name` makes from an extractor, or from a tuple of them. If extraction
    /// fails, the client gets the extractor's own rejection and no lock is taken.
    pub fn new<N: Into<String>>(
        locker: Arc<dyn Locker>,
        name: impl Fn(X) -> N + Send + Sync + 'static,
    ) -> Self {
        Self::with_state(locker, (), name)
    }
}

impl<X: FromRequestParts<T>, T> LockLayer<X, T> {
    /// As [`new`](LockLayer::new), for an extractor that needs `state`.
    pub fn with_state<N: Into<String>>(
        locker: Arc<dyn Locker>,
        state: T,
        name: impl Fn(X) -> N + Send + Sync + 'static,
    ) -> Self {
        Self {
            locker,
            state,
            name: Arc::new(move |extracted| name(extracted).into()),
            wait: Duration::from_secs(5),
            max_hold: Duration::from_secs(60),
            reject: Arc::new(IntoResponse::into_response),
            tracker: None,
        }
    }

    /// How long a request waits for its lock, even if the backend hangs. The default is 5 s. Zero
    /// means one try, which the backend has a second to answer.
    #[must_use]
    pub fn wait(mut self, wait: Duration) -> Self {
        self.wait = wait.min(FOREVER);
        self
    }

    /// How long after its grant a lock ends, whatever the handler or the client does. The default
    /// is 60 s. A handler is stopped where it awaits, so zero stops every handler that waits.
    #[must_use]
    pub fn max_hold(mut self, max_hold: Duration) -> Self {
        self.max_hold = max_hold.min(FOREVER);
        self
    }

    /// Replaces the responses for this layer's rejections.
    #[must_use]
    pub fn on_rejection<R: IntoResponse>(
        mut self,
        respond: impl Fn(LockRejection) -> R + Send + Sync + 'static,
    ) -> Self {
        self.reject = Arc::new(move |rejection| respond(rejection).into_response());
        self
    }

    /// Spawns this layer's tasks on `tracker`, so that a shutdown can wait for handlers whose
    /// clients have left, and for locks that outlive their handlers.
    #[must_use]
    pub fn tracked_by(mut self, tracker: TaskTracker) -> Self {
        self.tracker = Some(tracker);
        self
    }
}

impl<S, X, T: Clone> Layer<S> for LockLayer<X, T> {
    type Service = LockService<S, X, T>;

    fn layer(&self, inner: S) -> Self::Service {
        LockService::new(self.clone(), inner)
    }
}

// Not derived, since `X` need not be `Clone`.
impl<X, T: Clone> Clone for LockLayer<X, T> {
    fn clone(&self) -> Self {
        Self {
            locker: Arc::clone(&self.locker),
            state: self.state.clone(),
            name: Arc::clone(&self.name),
            reject: Arc::clone(&self.reject),
            tracker: self.tracker.clone(),
            ..*self
        }
    }
}

impl<X, T> fmt::Debug for LockLayer<X, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LockLayer")
            .field("wait", &self.wait)
            .field("max_hold", &self.max_hold)
            .finish_non_exhaustive()
    }
}
