use axum::{
    http::{HeaderValue, StatusCode, header::RETRY_AFTER},
    response::{IntoResponse, Response},
};
use lock_core::LockError;

/// Why a request did not run, or did not finish, under its lock.
///
/// `Display` is fit for clients and is the body of the default response. The `source` may name
/// locks, paths and SQL, so it belongs in logs only.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LockRejection {
    /// 409, with `Retry-After`: another held the lock for the whole wait, or the request
    /// could not wait within the layer's bounds.
    #[error("the resource is busy")]
    Busy,

    /// 503, with `Retry-After`: the backend failed or did not answer within the wait. Or, with
    /// [`LockError::AtCapacity`], the locker had no room for the lock or the layer for the handler.
    #[error("the lock service is unavailable")]
    Unavailable(#[source] LockError),

    /// 400: the name made from the request is empty or too long.
    #[error("the request does not name a valid resource")]
    BadName(#[source] LockError),

    /// 500: the handler had started, and the lock was lost or could not be confirmed.
    #[error("the lock was lost; the request may have taken effect")]
    Lost(#[source] LockError),

    /// 500: the handler was stopped at [`max_hold`](crate::LockLayer::max_hold).
    #[error("the lock was held too long; the request may have taken effect")]
    HeldTooLong,

    /// 500: a handler asked for [`Locked`](crate::Locked) on a route without the layer, or
    /// for a request that an optional layer did not lock.
    #[error("the handler extracts `Locked`, but its route has no `LockLayer`")]
    MissingLayer,
}

impl LockRejection {
    /// The status of the default response.
    pub fn status(&self) -> StatusCode {
        match self {
            Self::Busy => StatusCode::CONFLICT,
            Self::Unavailable(_) => StatusCode::SERVICE_UNAVAILABLE,
            Self::BadName(_) => StatusCode::BAD_REQUEST,
            Self::Lost(_) | Self::HeldTooLong | Self::MissingLayer => {
                StatusCode::INTERNAL_SERVER_ERROR
            }
        }
    }

    /// Whether the handler never started, and the same request may succeed later.
    pub fn is_retryable(&self) -> bool {
        matches!(self, Self::Busy | Self::Unavailable(_))
    }

    /// Sorts a failure to acquire.
    pub(crate) fn refused(error: LockError) -> Self {
        match error {
            LockError::TimedOut { .. } => Self::Busy,
            LockError::NameRejected { .. } => Self::BadName(error),
            _ => Self::Unavailable(error).logged(None),
        }
    }

    /// Logs a failure where it happens, since the response hides its cause and may reach nobody.
    #[cold]
    pub(crate) fn logged(self, name: Option<&str>) -> Self {
        let cause = std::error::Error::source(&self);
        tracing::warn!(target: "fenced_lock", name = name.map(tracing::field::debug), cause, "{self}");
        self
    }
}

impl IntoResponse for LockRejection {
    fn into_response(self) -> Response {
        let retry = [(RETRY_AFTER, HeaderValue::from_static("1"))];
        let retry = self.is_retryable().then_some(retry);
        (self.status(), retry, self.to_string()).into_response()
    }
}

/// The outcome of a task that panicked, or that its runtime dropped.
pub(crate) fn aborted<T>(error: tokio::task::JoinError) -> Result<T, LockRejection> {
    match error.try_into_panic() {
        Ok(panic) => std::panic::resume_unwind(panic),
        Err(cause) => {
            Err(LockRejection::Lost(LockError::backend_failed("hold", None, cause)).logged(None))
        }
    }
}
