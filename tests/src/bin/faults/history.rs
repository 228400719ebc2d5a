//! What happened in a run.

use std::{collections::BTreeMap, fmt, time::Duration};

use lock_core::Fence;
use rustix::time::{ClockId, clock_gettime};

use crate::{
    LONG_WAIT,
    bank::{Books, MemoryBank},
};

/// Nanoseconds on a clock that all processes share.
pub(crate) type Time = i64;

pub(crate) fn now() -> Time {
    let now = clock_gettime(ClockId::Monotonic);
    now.tv_sec * 1_000_000_000 + now.tv_nsec
}

#[derive(Default)]
pub(crate) struct History {
    pub(crate) holds: Vec<Hold>,
    pub(crate) faults: Vec<Fault>,
    /// What workers were told of their transfers, and when. Any other may or may not have happened.
    pub(crate) transfers: Vec<(i64, Outcome, Time)>,
    /// The totals of branches, as readers saw them who had held all their locks throughout.
    pub(crate) audits: Vec<(i64, Time)>,
    pub(crate) runs: Vec<Run>,
    /// The faults that take this backend's marks with them.
    pub(crate) erasing: &'static [FaultKind],
    /// How many holds of each role were confirmed.
    pub(crate) confirmed: BTreeMap<Role, usize>,
    /// The bank during the run, unless that is in a database.
    pub(crate) bank: MemoryBank,
    pub(crate) books: Books,
    /// How long each wait lasted that ended with no grant, because it was dropped or timed out.
    pub(crate) abandoned: Vec<Time>,
    /// What was wrong with a worker, or once the faults had stopped.
    pub(crate) leftovers: Vec<(String, Time)>,
    /// The servers'.
    pub(crate) logs: String,
}

impl History {
    pub(crate) fn confirmed(&self, role: Role) -> usize {
        self.confirmed.get(&role).copied().unwrap_or(0)
    }

    pub(crate) fn add_leftover(&mut self, leftover: String) {
        self.leftovers.push((leftover, now()));
    }
}

/// One lease, as its holder saw it.
#[derive(Clone, Debug)]
pub(crate) struct Hold {
    pub(crate) worker: usize,
    pub(crate) role: Role,
    /// The number of the account, item, slot or job.
    pub(crate) name: usize,
    pub(crate) fence: Fence,
    pub(crate) asked: Time,
    pub(crate) granted: Time,
    /// When it stopped working, after which it asked for the verdict.
    pub(crate) ended: Time,
    pub(crate) deadline: Time,
    pub(crate) verdict: Verdict,
    /// Whether a transaction or session held it, and not a lease.
    pub(crate) in_scope: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Role {
    Writer,
    Reader,
    Permit,
    Job,
    Leader,
    ItemWriter,
    ItemReader,
}

impl Role {
    /// By their numbers.
    pub(crate) const ALL: [Self; 7] = [
        Self::Writer,
        Self::Reader,
        Self::Permit,
        Self::Job,
        Self::Leader,
        Self::ItemWriter,
        Self::ItemReader,
    ];

    pub(crate) fn is_shared(self) -> bool {
        matches!(self, Self::Reader | Self::ItemReader)
    }

    /// The exclusive role on the same names.
    pub(crate) fn lock(self) -> Self {
        match self {
            Self::Reader => Self::Writer,
            Self::ItemReader => Self::ItemWriter,
            role => role,
        }
    }
}

/// A call of `once_per` that ran its job and succeeded.
#[derive(Debug)]
pub(crate) struct Run {
    pub(crate) job: i64,
    pub(crate) period: i64,
    pub(crate) called: Time,
    pub(crate) returned: Time,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Verdict {
    /// `release` or `extend`, or the scope, said `Ok`.
    Held,
    /// It said `NotHeld`, or the scope failed.
    Told,
    Killed,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Outcome {
    Acknowledged,
    Refused,
    /// Refused, and yet both locks said afterwards that they had been held.
    RefusedWhileHeld,
}

impl Outcome {
    /// By their numbers.
    pub(crate) const ALL: [Self; 3] = [Self::Acknowledged, Self::Refused, Self::RefusedWhileHeld];
}

#[derive(Debug)]
pub(crate) struct Fault {
    pub(crate) kind: FaultKind,
    pub(crate) worker: usize,
    pub(crate) began: Time,
    pub(crate) ended: Time,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum FaultKind {
    Kill,
    Stop,
    DeleteFiles,
    WipeDirectory,
    Cut,
    Silence,
    Crash,
    Failover,
}

impl fmt::Display for History {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut kinds = BTreeMap::<_, usize>::new();
        for fault in &self.faults {
            *kinds.entry(fault.kind).or_default() += 1;
        }
        let told = self
            .holds
            .iter()
            .filter(|hold| hold.verdict == Verdict::Told);
        let count = |outcome| {
            self.transfers
                .iter()
                .filter(|told| told.1 == outcome)
                .count()
        };
        let mut roles = BTreeMap::<_, (usize, Time)>::new();
        for hold in &self.holds {
            let (grants, longest) = roles.entry(hold.role).or_default();
            (*grants, *longest) = (*grants + 1, (*longest).max(hold.granted - hold.asked));
        }
        let millis = |time: Option<Time>| time.unwrap_or(0) / 1_000_000;
        writeln!(
            f,
            "{} grants, {} of them in scopes; longest wait {} ms",
            self.holds.len(),
            self.holds.iter().filter(|hold| hold.in_scope).count(),
            millis(roles.values().map(|role| role.1).max()),
        )?;
        for (role, (grants, longest)) in roles {
            let (confirmed, longest) = (self.confirmed(role), millis(Some(longest)));
            writeln!(
                f,
                "  {role:?}: {grants} grants, {confirmed} confirmed, longest wait {longest} ms"
            )?;
        }
        let is_long = |wait: &&Time| Duration::from_nanos(**wait as u64) >= LONG_WAIT;
        write!(
            f,
            "  {} cancelled waits, {} of them after {LONG_WAIT:?}\n  {} faults {kinds:?}\n  {} losses told, \
             {} transfers saved, {} acknowledged, {} refused, {} audits, {} runs of jobs",
            self.abandoned.len(),
            self.abandoned.iter().filter(is_long).count(),
            self.faults.len(),
            told.count(),
            self.books.transfers.len(),
            count(Outcome::Acknowledged),
            count(Outcome::Refused),
            self.audits.len(),
            self.runs.len(),
        )
    }
}
