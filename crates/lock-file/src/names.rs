//! What the entries of a lock directory are called. These names are the stored format.

use sha2::{Digest, Sha256};

pub(crate) const LEDGER: &str = "ledger";

const LOCK: &str = ".lock";
const MARKER: &str = ".next";
const QUEUE: &str = ".queue";
const MARK: &str = ".mark";
const SHARED: &str = ".shared";
const DRAFT: &str = "draft-";

/// The entries that belong to one lock name.
#[derive(Clone)]
pub(crate) struct EntryNames {
    pub(crate) lock: String,
    pub(crate) marker: String,
}

impl EntryNames {
    pub(crate) fn of(name: &str) -> Self {
        let hash = hash(name);
        Self {
            lock: [&hash, LOCK].concat(),
            marker: hash + MARKER,
        }
    }

    pub(crate) fn queue(&self) -> String {
        self.lock.replace(LOCK, QUEUE)
    }
}

/// An entry that lockers make, and remove once it is unused.
pub(crate) enum Temporary {
    /// A lock file or a marker.
    File,
    Queue,
    Draft,
}

impl Temporary {
    pub(crate) fn parse(entry: &str) -> Option<Self> {
        if entry.strip_prefix(DRAFT).is_some_and(|id| is_hex(id, 16)) {
            return Some(Self::Draft);
        }
        match entry.split_at_checked(64)? {
            (hash, LOCK | MARKER) if is_hex(hash, 64) => Some(Self::File),
            (hash, QUEUE) if is_hex(hash, 64) => Some(Self::Queue),
            _ => None,
        }
    }
}

/// The directory that holds the mark of the lock `name`.
pub(crate) fn mark(name: &str) -> String {
    hash(name) + MARK
}

pub(crate) fn is_mark(entry: &str) -> bool {
    (entry.strip_suffix(MARK)).is_some_and(|hash| is_hex(hash, 64))
}

/// A name for an entry that is still being prepared.
pub(crate) fn draft() -> String {
    format!("{DRAFT}{:016x}", fastrand::u64(..))
}

/// A name for a ticket. Tickets sort by number, and the random part keeps any two apart.
pub(crate) fn ticket(number: u64, shared: bool) -> String {
    let suffix = if shared { SHARED } else { "" };
    format!("{number:016x}-{:016x}{suffix}", fastrand::u64(..))
}

pub(crate) fn is_readers_ticket(entry: &str) -> bool {
    entry.ends_with(SHARED)
}

/// The number of a ticket.
pub(crate) fn ticket_number(entry: &str) -> Option<u64> {
    let (number, _) = entry
        .split_once('-')
        .filter(|(number, _)| is_hex(number, 16))?;
    u64::from_str_radix(number, 16).ok()
}

fn hash(name: &str) -> String {
    hex::encode(Sha256::digest(name))
}

fn is_hex(text: &str, len: usize) -> bool {
    text.len() == len && text.bytes().all(|digit| digit.is_ascii_hexdigit())
}
