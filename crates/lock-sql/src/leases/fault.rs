use std::io;

use lock_core::{Cause, LockError};

/// A failure on one of a locker's own connections. One can answer a whole batch, so it is cloned.
#[derive(Clone, Debug)]
pub(crate) enum Fault {
    /// The server refused a statement. The connection may well go on.
    Statement(Cause),
    /// The connection cannot be made, or no longer be trusted.
    Broken(Cause),
    /// This database cannot keep the contract.
    Unfit(LockError),
}

impl Fault {
    pub(crate) fn broken(why: impl Into<Cause>) -> Self {
        Self::Broken(why.into())
    }

    pub(crate) fn unfit(database: &str, why: impl Into<Cause>) -> Self {
        Self::Unfit(LockError::misconfigured("the database", database, why))
    }

    /// A standby or a read-only server, which a failover can make the primary at any moment.
    pub(crate) fn not_primary(database: &str, why: &'static str) -> Self {
        Self::unfit(database, Cause::from(why).transient())
    }

    pub(crate) fn silent() -> Self {
        Self::timed_out("the server did not answer in time".to_owned())
    }

    /// As sqlx reports the other failures of a network.
    pub(crate) fn timed_out(message: String) -> Self {
        sqlx::Error::from(io::Error::new(io::ErrorKind::TimedOut, message)).into()
    }

    pub(crate) fn ended() -> Self {
        Self::broken("the connection has ended")
    }

    pub(crate) fn moved() -> Self {
        Self::broken("a pooler has moved the connection to another backend, away from its locks")
    }

    pub(crate) fn lost_lock() -> Self {
        Self::broken("the server has lost a lock of this connection")
    }

    /// The server's refusal, if that is what this is.
    pub(crate) fn statement(&self) -> Option<&sqlx::Error> {
        match self {
            Self::Statement(cause) => cause.downcast_ref(),
            Self::Broken(_) | Self::Unfit(_) => None,
        }
    }

    pub(crate) fn into_error<'a>(
        self,
        operation: &'static str,
        name: impl Into<Option<&'a str>>,
    ) -> LockError {
        match self {
            Self::Statement(cause) | Self::Broken(cause) => {
                LockError::backend_failed(operation, name, cause)
            }
            Self::Unfit(error) => error,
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
