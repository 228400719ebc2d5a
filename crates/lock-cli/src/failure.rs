//! Every way to end other than with the command's own status.

use std::{fmt::Display, io};

use fenced_lock::LockError;

use crate::say::say;

// The numbers above 2 are those of sysexits(3).
const USAGE: u8 = 2;
const UNAVAILABLE: u8 = 69;
const LOST: u8 = 70;
const SYSTEM: u8 = 71;
pub(crate) const BUSY: u8 = 75;

/// An exit status, and the line that explains it.
pub(crate) struct Failure {
    status: u8,
    message: String,
}

impl Failure {
    pub(crate) fn new(status: u8, message: impl Display) -> Self {
        let message = message.to_string();
        Self { status, message }
    }

    pub(crate) fn usage(message: impl Display) -> Self {
        Self::new(USAGE, message)
    }

    pub(crate) fn unavailable(message: impl Display) -> Self {
        Self::new(UNAVAILABLE, message)
    }

    pub(crate) fn lost(message: impl Display) -> Self {
        Self::new(LOST, message)
    }

    /// Prints the message, and gives the status.
    pub(crate) fn report(self) -> u8 {
        say(self.message);
        self.status
    }
}

impl From<LockError> for Failure {
    fn from(error: LockError) -> Self {
        match error {
            LockError::NotHeld { name, reason, .. } => {
                Self::lost(format_args!("lock {name:?} was lost: {reason}"))
            }
            LockError::StaleFence { .. } => Self::lost(error),
            LockError::NameRejected { .. }
            | LockError::Misconfigured {
                option: "session_timeout",
                ..
            } => Self::usage(error),
            _ => Self::unavailable(error),
        }
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::new(SYSTEM, error)
    }
}
