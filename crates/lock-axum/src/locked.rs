use std::{
    fmt,
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
};

use axum::{
    extract::{FromRequestParts, OptionalFromRequestParts},
    http::request::Parts,
};
use lock_core::{Fence, LockError, Loss};
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use crate::LockRejection;

/// Extracts the lock that a [`LockLayer`](crate::LockLayer) holds for this request.
///
/// The lock is held while the handler runs, whether or not it takes this. Moving it, or a clone,
/// into a streaming body or a task keeps the lock until the last is dropped, or until
/// [`max_hold`](crate::LockLayer::max_hold).
///
/// Extraction fails with [`LockRejection::MissingLayer`] on a route without the layer. Behind
/// [`LockLayer::optional`](crate::LockLayer::optional), take `Option<Locked>`, which is `None` if no
/// layer holds a lock for the request.
pub struct Locked {
    grant: Arc<Grant>,
    outer: Option<Box<Locked>>,
}

impl Locked {
    fn new(grant: &Arc<Grant>) -> Self {
        grant.keepers.fetch_add(1, SeqCst);
        Self {
            grant: Arc::clone(grant),
            outer: grant.outer.as_ref().map(Self::new).map(Box::new),
        }
    }

    fn of(request: &Parts) -> Result<Option<Self>, LockRejection> {
        let Some(locked) = request.extensions.get().map(Self::new) else {
            return Ok(None);
        };
        // A request can be put aside, and outlive its lock.
        if locked.grant.has_ended() {
            let over =
                LockError::not_held("extract", locked.name(), locked.fence(), Loss::Released);
            return Err(LockRejection::Lost(over).logged(Some(locked.name())));
        }
        Ok(Some(locked))
    }

    /// The name that was locked.
    pub fn name(&self) -> &str {
        &self.grant.name
    }

    /// The fencing token, for the resource to check.
    pub fn fence(&self) -> Fence {
        self.grant.fence
    }

    /// Resolves once this lock or an outer one has ended, by loss or at `max_hold`. Cancel safe.
    ///
    /// The layer stops the handler and its body then. A task has to stop itself.
    pub async fn lost(&self) {
        self.grant.token().cancelled().await;
    }

    /// A token that is cancelled when [`lost`](Self::lost) resolves, or the lock is released. It
    /// does not keep the lock, and cancelling it yourself does not affect the lock.
    pub fn token(&self) -> CancellationToken {
        self.grant.token().child_token()
    }

    /// Under stacked layers, the lock of the next layer out. This value keeps that one too.
    pub fn outer(&self) -> Option<&Self> {
        self.outer.as_deref()
    }
}

impl Clone for Locked {
    fn clone(&self) -> Self {
        Self::new(&self.grant)
    }
}

impl Drop for Locked {
    fn drop(&mut self) {
        if self.grant.keepers.fetch_sub(1, SeqCst) == 1 {
            self.grant.let_go.notify_one();
        }
    }
}

impl<S: Sync> FromRequestParts<S> for Locked {
    type Rejection = LockRejection;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, LockRejection> {
        Self::of(parts)?.ok_or_else(|| LockRejection::MissingLayer.logged(None))
    }
}

impl<S: Sync> OptionalFromRequestParts<S> for Locked {
    type Rejection = LockRejection;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Option<Self>, LockRejection> {
        Self::of(parts)
    }
}

impl fmt::Debug for Locked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Locked")
            .field("name", &self.name())
            .field("fence", &self.fence())
            .field("outer", &self.outer)
            .finish()
    }
}

/// What a request knows of its lock. It does not own the lease, so nothing that a handler keeps
/// can hold the lock past `max_hold`.
pub(crate) struct Grant {
    name: String,
    fence: Fence,
    outer: Option<Arc<Grant>>,
    ended: AtomicBool,
    /// Made on demand, since few handlers ask for it.
    token: Mutex<Option<CancellationToken>>,
    /// How many [`Locked`] there are.
    keepers: AtomicUsize,
    let_go: Notify,
}

impl Grant {
    pub(crate) fn new(name: String, fence: Fence, outer: Option<Arc<Self>>) -> Self {
        Self {
            name,
            fence,
            outer,
            ended: AtomicBool::new(false),
            token: Mutex::new(None),
            keepers: AtomicUsize::new(0),
            let_go: Notify::new(),
        }
    }

    /// Tells everyone who has a [`Locked`] or a token that the lock is over.
    pub(crate) fn end(&self) {
        if !self.ended.swap(true, SeqCst) {
            let token = self
                .token
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .clone();
            token.inspect(CancellationToken::cancel);
        }
    }

    /// Whether this lock or an outer one is over.
    pub(crate) fn has_ended(&self) -> bool {
        self.ended.load(SeqCst) || self.outer.as_deref().is_some_and(Self::has_ended)
    }

    fn token(&self) -> CancellationToken {
        let under_outer = || self.outer.as_ref().map(|outer| outer.token().child_token());
        let token = (self.token.lock().unwrap_or_else(PoisonError::into_inner))
            .get_or_insert_with(|| under_outer().unwrap_or_default())
            .clone();
        // Stored before this check, so an `end` that it misses will find the token.
        if self.has_ended() {
            token.cancel();
        }
        token
    }

    pub(crate) fn is_kept(&self) -> bool {
        self.keepers.load(SeqCst) > 0
    }

    pub(crate) async fn until_let_go(&self) {
        while self.is_kept() {
            self.let_go.notified().await;
        }
    }
}
