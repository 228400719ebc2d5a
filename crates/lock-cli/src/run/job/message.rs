//! What the holder and the guard tell each other. A pipe delivers writes this short in one piece.

use std::{os::unix::process::ExitStatusExt, process::ExitStatus, time::Duration};

/// From the holder. The end of its orders means: kill everything.
pub(super) enum Order {
    /// Send the signal of this number to the command.
    Signal(i32),
    /// The lease now lasts until this long after the job's start.
    RunUntil(Duration),
}

/// From the guard, when no descendant is left.
pub(super) enum Report {
    Exited(ExitStatus),
    Expired,
}

impl Order {
    /// A signal's number is negated.
    pub(super) fn encode(self) -> [u8; 8] {
        let number = match self {
            Self::Signal(signal) => -i64::from(signal),
            Self::RunUntil(time) => time.as_micros() as i64,
        };
        number.to_ne_bytes()
    }

    pub(super) fn decode(bytes: [u8; 8]) -> Self {
        match i64::from_ne_bytes(bytes) {
            micros @ 0.. => Self::RunUntil(Duration::from_micros(micros as u64)),
            negated => Self::Signal(-negated as i32),
        }
    }
}

impl Report {
    /// No wait status is negative.
    pub(super) fn encode(self) -> [u8; 4] {
        let number = match self {
            Self::Exited(status) => status.into_raw(),
            Self::Expired => -1,
        };
        number.to_ne_bytes()
    }

    pub(super) fn decode(bytes: &[u8]) -> Option<Self> {
        Some(match i32::from_ne_bytes(bytes.try_into().ok()?) {
            status @ 0.. => Self::Exited(ExitStatus::from_raw(status)),
            _ => Self::Expired,
        })
    }
}
