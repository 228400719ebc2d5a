use std::time::Duration;

use lock_core::{Cause, LockError};

/// A failure on a link. One can answer a whole batch, so it is cloned.
#[derive(Clone)]
pub(crate) enum Fault {
    /// The server refused a statement. The connection may well go on.
    Statement(Cause),
    /// The connection cannot be made, or no longer be trusted.
    Broken(Cause),
    /// A link that once worked has closed; a new one may work.
    Closed(Cause),
    /// This database cannot keep the contract, and why.
    Unfit { database: String, why: String },
}

impl Fault {
    pub(crate) fn broken(why: impl Into<Cause>) -> Self {
        Self::Broken(why.into())
    }

    pub(crate) fn unfit(database: &str, why: impl Into<String>) -> Self {
        Self::Unfit {
            database: database.to_owned(),
            why: why.into(),
        }
    }

    pub(crate) fn silent() -> Self {
        Self::broken("the server did not answer in time")
    }

    pub(crate) fn moved() -> Self {
        Self::broken("a pooler has moved the connection to another backend, away from its locks")
    }

    /// The same failure, on a link that had been working.
    pub(crate) fn after_working(self) -> Self {
        match self {
            Self::Statement(cause) => Self::Closed(cause),
            Self::Broken(cause) => Self::Closed(cause),
            fault => fault,
        }
    }

    /// Fails `step` if it takes longer than `limit`. Its connection is then of no more use.
    pub(crate) async fn within<T, E: Into<Self>>(
        limit: Duration,
        step: impl Future<Output = Result<T, E>>,
    ) -> Result<T, Self> {
        match tokio::time::timeout(limit, step).await {
            Ok(result) => result.map_err(Into::into),
            Err(_) => Err(Self::silent()),
        }
    }

    pub(crate) fn into_error(self, operation: &'static str, name: Option<&str>) -> LockError {
        match self {
            Self::Statement(cause) => LockError::backend_failed(operation, name, cause),
            Self::Broken(cause) | Self::Closed(cause) => {
                LockError::backend_failed(operation, name, cause)
            }
            Self::Unfit { database, why } => {
                LockError::misconfigured("the database", database, why)
            }
        }
    }
}

impl From<sqlx::Error> for Fault {
    fn from(error: sqlx::Error) -> Self {
        match error {
            sqlx::Error::Database(_) => Self::Statement(error.into()),
            _ => Self::Broken(error.into()),
        }
    }
}
