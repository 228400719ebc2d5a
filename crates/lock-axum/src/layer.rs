use std::{fmt, sync::Arc, time::Duration};

use axum::{
    extract::FromRequestParts,
    response::{IntoResponse, Response},
};
use lock_core::{Locker, backend::FOREVER};
use tokio_util::task::TaskTracker;

use crate::{LockRejection, budget::Budget, upload::Uploads, waiters::Waiters};

/// Runs each request under a lock whose name is made from the extractor `X`, given the state `T`.
///
/// The lease is renewed while the handler runs, and released before the response is sent, unless
/// the handler has passed its [`Locked`](crate::Locked) on. The handler's response is sent only if
/// the lock was held throughout; otherwise the client gets a [`LockRejection`]. A handler's panic
/// frees the lock and then goes on unwinding.
///
/// The routes of a layer and its clones count towards the same bounds. Setting a bound starts a
/// count of its own.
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
    pub(crate) name: Arc<dyn Fn(X) -> Option<String> + Send + Sync>,
    pub(crate) wait: Duration,
    pub(crate) max_hold: Duration,
    pub(crate) handlers: Budget,
    pub(crate) waiters: Waiters,
    pub(crate) uploads: Uploads,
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

    /// As [`new`](Self::new), for a key that not every request has. Where `name` gives `None`, the
    /// request passes as if the layer were not there. The handler takes `Option<Locked>`.
    pub fn optional<N: Into<String>>(
        locker: Arc<dyn Locker>,
        name: impl Fn(X) -> Option<N> + Send + Sync + 'static,
    ) -> Self {
        Self::optional_with_state(locker, (), name)
    }
}

impl<X: FromRequestParts<T>, T> LockLayer<X, T> {
    /// As [`new`](LockLayer::new), for an extractor that needs `state`.
    pub fn with_state<N: Into<String>>(
        locker: Arc<dyn Locker>,
        state: T,
        name: impl Fn(X) -> N + Send + Sync + 'static,
    ) -> Self {
        Self::optional_with_state(locker, state, move |extracted| Some(name(extracted)))
    }

    /// As [`optional`](LockLayer::optional), for an extractor that needs `state`.
    pub fn optional_with_state<N: Into<String>>(
        locker: Arc<dyn Locker>,
        state: T,
        name: impl Fn(X) -> Option<N> + Send + Sync + 'static,
    ) -> Self {
        Self {
            locker,
            state,
            name: Arc::new(move |extracted| name(extracted).map(Into::into)),
            wait: Duration::from_secs(5),
            max_hold: Duration::from_secs(60),
            handlers: Budget::new(1024),
            waiters: Waiters::new(256),
            uploads: Uploads::new(2 << 20, 64 << 20),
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

    /// How many handlers may run under this layer's locks at once, those whose clients have left
    /// included. The default is 1,024. A request that gets its lock beyond that frees it again, and
    /// is [`Unavailable`](LockRejection::Unavailable). Waiting requests do not count.
    #[must_use]
    pub fn max_handlers(mut self, max_handlers: usize) -> Self {
        self.handlers = Budget::new(max_handlers);
        self
    }

    /// How many requests may wait for one name. The default is 256. A further one is
    /// [`Busy`](LockRejection::Busy) at once. Zero is the same as a [`wait`](Self::wait) of zero.
    #[must_use]
    pub fn max_waiters(mut self, max_waiters: usize) -> Self {
        self.waiters = Waiters::new(max_waiters);
        self
    }

    /// How many bytes of their bodies waiting HTTP/2 requests may read into memory, so that they
    /// do not block their connections. The defaults are 2 MiB for each request and 64 MiB in
    /// total, of which one name gets half, or `per_request` if that is more.
    ///
    /// Beyond a bound a request stops reading, with one frame in hand, and waits on. It is
    /// [`Busy`](LockRejection::Busy) early if the body of one of this layer's handlers then stalls.
    #[must_use]
    pub fn max_buffered(mut self, per_request: usize, total: usize) -> Self {
        self.uploads = Uploads::new(per_request, total);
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

// Not derived, since `X` need not be `Clone`.
impl<X, T: Clone> Clone for LockLayer<X, T> {
    fn clone(&self) -> Self {
        Self {
            locker: Arc::clone(&self.locker),
            state: self.state.clone(),
            name: Arc::clone(&self.name),
            handlers: self.handlers.clone(),
            waiters: self.waiters.clone(),
            uploads: self.uploads.clone(),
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
            .field("max_handlers", &self.handlers.limit())
            .field("max_waiters", &self.waiters.limit())
            .finish_non_exhaustive()
    }
}
