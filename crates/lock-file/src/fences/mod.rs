//! Where fences come from: one ledger for a directory, and a block of them for a lock file.

mod block;
mod ledger;
mod state;

pub(crate) use block::{Block, read_record};
pub(crate) use ledger::Ledger;
