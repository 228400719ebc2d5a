use lock_core::{Cause, LockError};

/// A ready error type for the callbacks of scopes.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A lock call failed, or PostgreSQL cannot lock the rows of such a query.
    #[error(transparent)]
    Lock(#[from] LockError),
    /// A statement failed.
    #[error(transparent)]
    Sqlx(sqlx::Error),
}

impl Error {
    /// See [`is_row_locked`].
    pub fn is_row_locked(&self) -> bool {
        matches!(self, Self::Sqlx(error) if is_row_locked(error))
    }

    /// Converts it to a callback's own error type.
    pub(crate) fn unpack<E: From<LockError> + From<sqlx::Error>>(self) -> E {
        match self {
            Self::Lock(error) => error.into(),
            Self::Sqlx(error) => error.into(),
        }
    }
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        // PostgreSQL's refusal to lock the rows of DISTINCT, GROUP BY and the like. The clause is in
        // the message in every language.
        let names = |clause: &&str| error.to_string().contains(clause);
        if has_code(&error, "0A000") && ["FOR UPDATE", "FOR SHARE"].iter().any(names) {
            return Self::Lock(LockError::Unsupported {
                operation: "a row lock on this query",
                source: error.into(),
            });
        }
        Self::Sqlx(error)
    }
}

/// Whether a statement failed because a row was locked: at once under
/// [`nowait`](crate::RowLock::nowait), or after the server's own limit on the wait.
///
/// On PostgreSQL that error aborts the transaction; to go on after it, lock in a nested one.
pub fn is_row_locked(error: &sqlx::Error) -> bool {
    #[cfg(feature = "mysql")]
    if let Some(number) = error_number(error) {
        // MariaDB reports NOWAIT as a wait that timed out.
        return matches!(number, 3572 | 1205);
    }
    has_code(error, "55P03")
}

/// Whether the database gave this SQLSTATE.
pub(crate) fn has_code(error: &sqlx::Error, code: &str) -> bool {
    let given = error.as_database_error().and_then(|error| error.code());
    given.is_some_and(|given| given == code)
}

/// The number of a MySQL or MariaDB error.
#[cfg(feature = "mysql")]
pub(crate) fn error_number(error: &sqlx::Error) -> Option<u16> {
    let error = error.as_database_error()?;
    Some(
        error
            .try_downcast_ref::<sqlx::mysql::MySqlDatabaseError>()?
            .number(),
    )
}

pub(crate) fn locker_closed() -> Cause {
    Cause::from("the locker is closed").permanent()
}

pub(crate) fn pool_closed() -> Cause {
    Cause::from(sqlx::Error::PoolClosed).permanent()
}

pub(crate) fn deadlock(name: &str, cause: impl Into<Cause>) -> LockError {
    let (name, source) = (name.to_owned(), cause.into());
    LockError::Deadlock { name, source }
}

/// Turns sqlx's error into the failure of `operation`.
pub(crate) fn failed<'a>(
    operation: &'static str,
    name: impl Into<Option<&'a str>>,
) -> impl FnOnce(sqlx::Error) -> LockError {
    move |cause| LockError::backend_failed(operation, name, cause)
}
