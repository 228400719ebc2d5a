use std::fmt;

use async_trait::async_trait;

use crate::{Fence, Locker, Result};

/// A [`Locker`] that can say who has its locks.
///
/// Looking takes no lock, and disturbs no holder or waiter. The answer can be out of date by the time
/// that it is read, so it is for people and dashboards: to act on a name, acquire it.
#[async_trait]
pub trait Inspect: Locker {
    /// Everyone who holds `name`, in any process: leases, transactions, sessions and other programs.
    /// The list is empty only if the name was free. Cancel safe.
    ///
    /// # Errors
    ///
    /// [`NameRejected`](crate::LockError::NameRejected). Any other error means that the backend
    /// could not tell.
    async fn holders(&self, name: &str) -> Result<Vec<Holder>>;

    /// The names that this locker and its clones hold or wait for, in no order. It does no I/O, and
    /// reads the names a few at a time, so that grants go on meanwhile.
    fn snapshot(&self) -> Vec<NameInUse>;
}

/// How a lock is held.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(u32)]
pub enum Mode {
    /// By one holder alone.
    #[default]
    Exclusive,
    /// By any number of readers.
    Shared,
}

/// What a backend knows of one holder of a lock. It displays as one line, with what an operator needs to
/// find the holder and stop it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Holder {
    /// How it holds the lock.
    pub mode: Mode,
    /// The fence of its lease.
    pub fence: Option<Fence>,
    /// The name of its program.
    pub program: Option<String>,
    /// Its process id, on its own host.
    pub pid: Option<u32>,
    /// Its host's name or address.
    pub host: Option<String>,
    /// Its user in the database.
    pub user: Option<String>,
    /// The server's id for its connection: what `pg_terminate_backend` or `KILL` takes.
    pub connection: Option<u64>,
}

/// One name of an [`Inspect::snapshot`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NameInUse {
    /// The name.
    pub name: String,
    /// The fence of this locker's lease, or the highest of its readers'. `None` if it only waits.
    pub fence: Option<Fence>,
    /// How this locker holds the name, or else how its first waiter wants it.
    pub mode: Mode,
    /// How many calls on this locker wait for the name.
    pub waiters: usize,
}

impl NameInUse {
    /// For a backend's [`Inspect::snapshot`].
    pub fn new(name: impl Into<String>, fence: Option<Fence>, mode: Mode, waiters: usize) -> Self {
        Self {
            name: name.into(),
            fence,
            mode,
            waiters,
        }
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Exclusive => "exclusive",
            Self::Shared => "shared",
        })
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fn part(
            f: &mut fmt::Formatter<'_>,
            label: &str,
            value: Option<impl fmt::Display>,
        ) -> fmt::Result {
            value.map_or(Ok(()), |value| write!(f, ", {label} {value}"))
        }

        // The holder chose these texts, so they must not reach a terminal or a log as they are.
        let [program, host, user] = [&self.program, &self.host, &self.user]
            .map(|text| text.as_deref().map(str::escape_debug));
        write!(f, "{}", self.mode)?;
        part(f, "program", program)?;
        part(f, "pid", self.pid)?;
        part(f, "host", host)?;
        part(f, "user", user)?;
        part(f, "connection", self.connection)?;
        part(f, "fence", self.fence)
    }
}

impl fmt::Debug for dyn Inspect + '_ {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Inspect").finish_non_exhaustive()
    }
}
