//! What the rules keep, are told and say.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use lock_core::{Fence, Loss, Mode};

use crate::leases::fault::Fault;

/// What a server calls a lock, and the mode in which it is wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Key {
    /// PostgreSQL uses the first eight bytes.
    pub(crate) hash: [u8; 32],
    pub(crate) mode: Mode,
}

/// A claim or a call. Later ones are higher.
pub(crate) type Id = u64;

/// One of a locker's own connections.
pub(crate) type LinkId = u64;

#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub(crate) session_timeout: Duration,
    pub(crate) max_connections: usize,
    pub(crate) max_held: usize,
    /// The longest that one wait on the server may last.
    pub(crate) longest_wait: Duration,
    /// Behind a transaction-mode pooler, each lease has a connection to itself. The primary holds
    /// none, and its polls only say whether a key was free.
    pub(crate) pooled: bool,
}

/// Work for the primary, besides locks.
#[derive(Clone, Debug)]
pub(crate) enum Call {
    Ping,
    /// A durable fence, for a lock that is held on another connection.
    Draw,
    /// Statements that never wait for long.
    Query(Arc<str>),
}

#[derive(Debug)]
pub(crate) enum Job {
    Batch(Batch),
    /// Waits in the server's queue for at most `limit`.
    Wait {
        key: Key,
        limit: Duration,
    },
}

/// No key appears twice, so the order in which a server takes them does not matter. An empty batch
/// is a heartbeat.
#[derive(Debug, Default)]
pub(crate) struct Batch {
    pub(crate) take: Vec<Key>,
    /// The shared keys of `take` that the connection already has. They are not locked again, and
    /// count as won unless that would pass a waiter.
    pub(crate) joined: Vec<Key>,
    pub(crate) free: Vec<Key>,
    /// Draw a fence even if no lock is won.
    pub(crate) draw: bool,
    /// Their callers get the rows as soon as there are any.
    pub(crate) queries: Vec<(Id, Arc<str>)>,
}

/// The outcome of a job after which its connection can go on. What it was to free is free.
#[derive(Debug)]
pub(crate) enum Answer {
    /// Whether each key was won. One fence, drawn after that, serves them all.
    Done {
        won: Vec<bool>,
        fence: Option<Fence>,
    },
    /// The fence tables are locked for now. Nothing was won.
    Delayed(Fault),
    /// The server refused a statement. Nothing was won.
    Refused(Fault),
}

#[derive(Debug)]
pub(crate) enum Effect {
    Open {
        link: LinkId,
        primary: bool,
    },
    Send(LinkId, Job),
    /// Ends the wait that is running there.
    Interrupt(LinkId),
    Renewed(LinkId, Instant),
    /// Always after the end of its leases, so that holders are told before another can get in.
    Close(LinkId),
    /// The primary has stopped answering.
    Silent,
    /// The claim found its key taken, and waits.
    Waiting(Id),
    /// The claim found its key taken, and is over.
    Busy(Id),
    /// The claim holds its lock. Without a fence, its caller has to draw one and confirm the link.
    Won(Id, LinkId, Option<Fence>),
    Ended(Id, Loss),
    Answered(Id, Option<Fence>),
    Failed(Id, Fault),
}

pub(super) struct Claim {
    pub(super) key: Key,
    pub(super) waits: bool,
    pub(super) state: ClaimState,
    /// Its caller has gone, or released it.
    pub(super) leaving: bool,
    /// Its last try met a connection that had closed. A second such failure is reported.
    pub(super) retried: bool,
    /// Set at its first miss.
    pub(super) schedule: Option<Schedule>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum ClaimState {
    /// An older claim on its key is not over.
    Behind,
    Untried,
    /// A try, a poll or a wait is on its way.
    Sent,
    /// It has missed, and has no place in the server's queue.
    Waiting,
    Held(LinkId),
}

/// When a waiter without a place in the server's queue next does something.
#[derive(Clone, Copy)]
pub(super) struct Schedule {
    pub(super) since: Instant,
    pub(super) poll_at: Instant,
    /// From then on it may take another waiter's connection, and keep it for `turn`.
    pub(super) turn_at: Instant,
    pub(super) turn: Duration,
}

pub(super) struct Link {
    pub(super) state: LinkState,
    pub(super) held: BTreeSet<Id>,
    /// How many of those share each shared lock.
    pub(super) readers: BTreeMap<Key, usize>,
    pub(super) to_free: VecDeque<Id>,
    pub(super) pings: BTreeSet<Id>,
    pub(super) deadline: Instant,
    /// When its last job was sent.
    pub(super) sent: Instant,
    /// When it last finished anything but a heartbeat.
    pub(super) used: Instant,
    /// It is not lent to a waiter before this, if it has other uses.
    pub(super) lend_after: Instant,
}

pub(super) enum LinkState {
    Opening,
    Idle,
    Batch(SentBatch),
    Wait(SentWait),
}

#[derive(Default)]
pub(super) struct SentBatch {
    pub(super) take: Vec<Id>,
    /// The place of each one's key in [`Batch::take`].
    pub(super) places: Vec<usize>,
    pub(super) free: Vec<Id>,
    pub(super) pings: Vec<Id>,
    pub(super) calls: Vec<(Id, Call)>,
}

pub(super) struct SentWait {
    pub(super) claim: Id,
    /// The end of its turn, if it is having one. Without one it gives way to any that is due.
    pub(super) turn_ends: Option<Instant>,
    pub(super) interrupted: bool,
}

impl Key {
    pub(crate) fn in_mode(self, mode: Mode) -> Self {
        Self { mode, ..self }
    }

    pub(crate) fn is_shared(self) -> bool {
        self.mode == Mode::Shared
    }
}

impl Claim {
    pub(super) fn new(key: Key, waits: bool) -> Self {
        Self {
            key,
            waits,
            state: ClaimState::Behind,
            leaving: false,
            retried: false,
            schedule: None,
        }
    }
}

impl Link {
    pub(super) fn opening(now: Instant, deadline: Instant) -> Self {
        Self {
            state: LinkState::Opening,
            held: BTreeSet::new(),
            readers: BTreeMap::new(),
            to_free: VecDeque::new(),
            pings: BTreeSet::new(),
            deadline,
            sent: now,
            used: now,
            lend_after: now,
        }
    }

    pub(super) fn is_opening(&self) -> bool {
        matches!(self.state, LinkState::Opening)
    }

    /// Idle, and holding nothing.
    pub(super) fn is_spare(&self) -> bool {
        matches!(self.state, LinkState::Idle) && self.held.is_empty()
    }

    pub(super) fn wait(&self) -> Option<&SentWait> {
        match &self.state {
            LinkState::Wait(wait) => Some(wait),
            _ => None,
        }
    }
}
