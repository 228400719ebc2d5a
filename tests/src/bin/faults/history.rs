//! What happened in a run.

use std::{collections::BTreeMap, fmt};

use lock_core::{Fence, Fenced};
use rustix::time::{ClockId, clock_gettime};

use crate::NAMES;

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
    /// For each name, the fences of the writes that its resource took.
    pub(crate) resources: [Fenced<Vec<Fence>>; NAMES],
    /// Waits that were dropped.
    pub(crate) cancelled: usize,
    /// What was wrong once the faults had stopped.
    pub(crate) leftovers: Vec<String>,
}

/// One lease, as its holder saw it.
#[derive(Clone, Debug)]
pub(crate) struct Hold {
    pub(crate) worker: usize,
    pub(crate) name: usize,
    pub(crate) fence: Fence,
    pub(crate) asked: Time,
    pub(crate) granted: Time,
    /// When it stopped working, after which it asked for the verdict.
    pub(crate) ended: Time,
    pub(crate) deadline: Time,
    pub(crate) write_refused: bool,
    pub(crate) verdict: Verdict,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Verdict {
    /// `release` or `extend` said `Ok`.
    Held,
    /// It said `NotHeld`.
    Told,
    Killed,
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
}

impl fmt::Display for History {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut kinds = BTreeMap::<_, usize>::new();
        for fault in &self.faults {
            *kinds.entry(fault.kind).or_default() += 1;
        }
        let count = |is: fn(&&Hold) -> bool| self.holds.iter().filter(is).count();
        write!(
            f,
            "{} grants, {} cancelled waits, {} faults {kinds:?}, {} losses told, {} writes refused",
            self.holds.len(),
            self.cancelled,
            self.faults.len(),
            count(|hold| hold.verdict == Verdict::Told),
            count(|hold| hold.write_refused),
        )
    }
}
