use std::{error::Error, fmt, time::Duration};

use crate::{Cause, Fence};

/// The longest lock name, in bytes. A name is 1 to this many bytes of UTF-8, compared byte for byte.
pub const MAX_NAME_BYTES: usize = 4096;

/// The result of a lock operation.
pub type Result<T, E = LockError> = std::result::Result<T, E>;

/// Why a lock operation failed. Contention is not an error.
///
/// The message names the cause, and shows names escaped. So there is no [`Error::source`] to print
/// it again: use [`backend_error`](Self::backend_error) to look at the cause.
// `r#source` keeps thiserror from making these fields the source.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LockError {
    /// A constructor cannot honour its settings or surroundings.
    #[error("cannot use {option} {value}: {source}")]
    Misconfigured {
        /// The setting at fault.
        option: &'static str,
        /// Its value, as `Debug` shows it.
        value: String,
        /// What is wrong with it.
        r#source: Cause,
    },

    /// The name is empty, or longer than [`MAX_NAME_BYTES`].
    #[error("the name {start:?} has {len} bytes, but a name must have 1 to {MAX_NAME_BYTES}")]
    NameRejected {
        /// The first few characters of the name.
        start: String,
        /// Its whole length in bytes.
        len: usize,
    },

    /// The lease is over: stop the protected work.
    #[error("{operation}: lock {name:?} with fence {fence} is not held: {reason}")]
    NotHeld {
        /// What was being done.
        operation: &'static str,
        /// The lock.
        name: String,
        /// The fence of the lease that ended.
        fence: Fence,
        /// How it ended.
        reason: Loss,
    },

    /// The file system or server could not answer.
    #[error("{operation}{} failed: {source}", Labelled(" of lock", .name))]
    BackendFailed {
        /// What was being done.
        operation: &'static str,
        /// The lock, if the operation concerned one.
        name: Option<String>,
        /// The backend's own error.
        r#source: Cause,
    },

    /// A bounded wait ran out.
    #[error("lock {name:?} was not acquired within {wait:?}")]
    TimedOut {
        /// The lock.
        name: String,
        /// The bound on the wait.
        wait: Duration,
    },

    /// The locker has no room for another lock, or for another waiter.
    #[error("there is no room for lock {name:?}: {source}")]
    #[non_exhaustive]
    AtCapacity {
        /// The lock.
        name: String,
        /// The limit that was reached.
        limit: usize,
        /// What it limits.
        r#source: Cause,
    },

    /// A resource has already seen a higher fence.
    #[error("fence {fence} is stale: the resource{} has seen {highest}", Labelled("", .resource))]
    StaleFence {
        /// The resource, if it has a name.
        resource: Option<String>,
        /// The fence that was refused.
        fence: Fence,
        /// The highest fence that the resource has seen.
        highest: Fence,
    },

    /// This wait can never end.
    #[error("waiting for lock {name:?} would never end: {source}")]
    Deadlock {
        /// The lock that was waited for.
        name: String,
        /// What blocks it.
        r#source: Cause,
    },

    /// This database has no such lock.
    #[error("{operation} is not supported: {source}")]
    Unsupported {
        /// What was asked for.
        operation: &'static str,
        /// Why it cannot be done.
        r#source: Cause,
    },
}

impl LockError {
    /// A stable identifier of the variant, such as `LOCK_NOT_HELD`, for logs and APIs.
    pub fn code(&self) -> &'static str {
        match self {
            Self::Misconfigured { .. } => "LOCK_MISCONFIGURED",
            Self::NameRejected { .. } => "LOCK_NAME_REJECTED",
            Self::NotHeld { .. } => "LOCK_NOT_HELD",
            Self::BackendFailed { .. } => "LOCK_BACKEND_FAILED",
            Self::TimedOut { .. } => "LOCK_TIMED_OUT",
            Self::AtCapacity { .. } => "LOCK_AT_CAPACITY",
            Self::StaleFence { .. } => "LOCK_STALE_FENCE",
            Self::Deadlock { .. } => "LOCK_DEADLOCK",
            Self::Unsupported { .. } => "LOCK_UNSUPPORTED",
        }
    }

    /// Whether the same call may succeed later, as after a timeout, a full locker, a deadlock with
    /// another caller, a backend's failure or a server that is read-only during a failover. A lease
    /// that is over stays over, and a closed locker stays closed.
    pub fn is_transient(&self) -> bool {
        match self {
            Self::TimedOut { .. } => true,
            Self::BackendFailed { source, .. }
            | Self::AtCapacity { source, .. }
            | Self::Deadlock { source, .. } => source.is_transient().unwrap_or(true),
            Self::Misconfigured { source, .. } => source.is_transient().unwrap_or(false),
            Self::NameRejected { .. }
            | Self::NotHeld { .. }
            | Self::StaleFence { .. }
            | Self::Unsupported { .. } => false,
        }
    }

    /// The error behind this one, to downcast: the `sqlx::Error` of a database, or the `io::Error`
    /// of a file system. `None` where the library itself found the fault.
    ///
    /// ```
    /// use std::io::{Error, ErrorKind};
    /// use lock_core::LockError;
    ///
    /// let error = LockError::backend_failed("open", None, Error::from(ErrorKind::StorageFull));
    /// let cause = error.backend_error().and_then(|cause| cause.downcast_ref::<Error>());
    /// assert_eq!(cause.map(Error::kind), Some(ErrorKind::StorageFull));
    /// ```
    pub fn backend_error(&self) -> Option<&(dyn Error + Send + Sync + 'static)> {
        match self {
            Self::Misconfigured { source, .. }
            | Self::BackendFailed { source, .. }
            | Self::AtCapacity { source, .. }
            | Self::Deadlock { source, .. }
            | Self::Unsupported { source, .. } => source.backend_error(),
            Self::NameRejected { .. }
            | Self::NotHeld { .. }
            | Self::TimedOut { .. }
            | Self::StaleFence { .. } => None,
        }
    }

    /// Builds [`Misconfigured`](Self::Misconfigured).
    #[cold]
    pub fn misconfigured(
        option: &'static str,
        value: impl fmt::Debug,
        cause: impl Into<Cause>,
    ) -> Self {
        Self::Misconfigured {
            option,
            value: format!("{value:?}"),
            source: cause.into(),
        }
    }

    /// Builds [`NotHeld`](Self::NotHeld).
    #[cold]
    pub fn not_held(operation: &'static str, name: &str, fence: Fence, reason: Loss) -> Self {
        Self::NotHeld {
            operation,
            name: name.to_owned(),
            fence,
            reason,
        }
    }

    /// Builds [`BackendFailed`](Self::BackendFailed).
    #[cold]
    pub fn backend_failed<'a>(
        operation: &'static str,
        name: impl Into<Option<&'a str>>,
        cause: impl Into<Cause>,
    ) -> Self {
        Self::BackendFailed {
            operation,
            name: name.into().map(str::to_owned),
            source: cause.into(),
        }
    }

    /// Builds [`AtCapacity`](Self::AtCapacity).
    #[cold]
    pub fn at_capacity(name: &str, limit: usize, cause: impl Into<Cause>) -> Self {
        Self::AtCapacity {
            name: name.to_owned(),
            limit,
            source: cause.into(),
        }
    }

    /// Builds [`TimedOut`](Self::TimedOut).
    #[cold]
    pub fn timed_out(name: &str, wait: Duration) -> Self {
        Self::TimedOut {
            name: name.to_owned(),
            wait,
        }
    }
}

/// How a lease ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
// A word wide: a byte here makes every `Result<Lease>` move in pieces, at a tenth of a local grant.
#[repr(usize)]
pub enum Loss {
    /// Its deadline passed.
    Expired,
    /// Its holder released it.
    Released,
    /// Its lock file was removed or replaced.
    FileRemoved,
    /// The connection that held it closed or went silent.
    ConnectionLost,
    /// Its locker was closed.
    Closed,
}

impl fmt::Display for Loss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Expired => "expired",
            Self::Released => "released",
            Self::FileRemoved => "lock file removed",
            Self::ConnectionLost => "connection lost",
            Self::Closed => "locker closed",
        })
    }
}

/// A label and an escaped name, or nothing where there is no name.
struct Labelled<'a>(&'a str, &'a Option<String>);

impl fmt::Display for Labelled<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self(label, Some(name)) => write!(f, "{label} {name:?}"),
            Self(_, None) => Ok(()),
        }
    }
}
