//! Order of arrival between processes, which file locks lack.
//!
//! The first waiter for a name locks its marker, and only it takes the name's lock. Each of the
//! others locks a numbered ticket in the name's queue directory, and watches the ticket before its
//! own. The one with no ticket before it takes the marker when that is free, and gives up its
//! ticket. So two processes never need the directory, and a release wakes two waiters at most.
//!
//! A reader passes over the tickets of readers, and locks the marker shared. So readers with no
//! writer between them are first together, and whoever is before a reader is a writer.
//!
//! The marker exists for as long as anybody waits, which is how a holder knows of waiters. The
//! kernel unlocks the files of a waiter that dies, and [`Stall`] deals with one that is stopped.

mod place;
mod stall;
mod tickets;

pub(crate) use place::Place;
pub(crate) use stall::{Stall, Verdict};
pub(crate) use tickets::remove_unless_in_use;
