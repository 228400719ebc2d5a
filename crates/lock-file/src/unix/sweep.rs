//! Clears away what no locker will remove by itself, such as the files of killed processes.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::{
    directory::{DRAFT, Directory},
    ledger::remove_draft,
    lock_file::{LINE_SUFFIX, LOCK_SUFFIX, remove_if_free},
};

/// A directory with no more entries is left alone: most of them are files that live lockers keep.
const TOLERATED: usize = 200;

/// The least number of files that a locker opens between two sweeps.
const INTERVAL: usize = 1024;

/// Counts down the files to be opened before the next sweep.
pub(super) struct Sweeper(AtomicUsize);

impl Sweeper {
    pub(super) fn start(dir: &Directory) -> Self {
        Self(AtomicUsize::new(sweep(dir)))
    }

    pub(super) fn count_file(&self, dir: &Directory) {
        // Those who count meanwhile wrap around, and so leave this sweep to itself.
        if self.0.fetch_sub(1, Relaxed) == 0 {
            self.0.store(sweep(dir), Relaxed);
        }
    }
}

/// Gives the interval to the next sweep, long enough that many held locks cost no quadratic time.
/// What fails is left for that one.
fn sweep(dir: &Directory) -> usize {
    let names = dir.names().unwrap_or_default();
    if names.len() > TOLERATED {
        names.iter().for_each(|name| remove_if_unused(dir, name));
    }
    INTERVAL.max(names.len())
}

/// Touches only names of the forms that lockers make.
fn remove_if_unused(dir: &Directory, name: &str) {
    let is_hex = |text: Option<&str>, len| {
        text.is_some_and(|text| text.len() == len && hex::decode(text).is_ok())
    };
    if is_hex(name.strip_prefix(DRAFT), 16) {
        // If its maker is alive, that starts again.
        dir.remove_file(name);
        remove_draft(dir, name);
    } else if is_hex(
        name.strip_suffix(LOCK_SUFFIX)
            .or(name.strip_suffix(LINE_SUFFIX)),
        64,
    ) && let Ok(Some(file)) = dir.open_file(name)
    {
        remove_if_free(dir, &file);
    }
}
