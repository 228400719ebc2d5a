//! Clears away what no locker will remove by itself, such as the files of killed processes.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::{names::Temporary, os::Dir, queue, register::remove_draft};

/// A directory with no more entries is left alone: most of them are files that live lockers keep.
const TOLERATED: usize = 200;

/// The least number of files that a locker opens between two sweeps.
const INTERVAL: usize = 1024;

/// Counts down the files to be opened before the next sweep.
pub(crate) struct Sweeper(AtomicUsize);

impl Sweeper {
    pub(crate) fn start(dir: &Dir) -> Self {
        Self(AtomicUsize::new(sweep(dir)))
    }

    pub(crate) fn count_file(&self, dir: &Dir) {
        // Those who count meanwhile wrap around, and so leave this sweep to itself.
        if self.0.fetch_sub(1, Relaxed) == 0 {
            self.0.store(sweep(dir), Relaxed);
        }
    }
}

/// Gives the interval to the next sweep, long enough that many held locks cost no quadratic time.
/// What fails is left for that one.
fn sweep(dir: &Dir) -> usize {
    let names = dir.names().unwrap_or_default();
    if names.len() > TOLERATED {
        names.iter().for_each(|name| remove_if_unused(dir, name));
    }
    INTERVAL.max(names.len())
}

/// Touches only names of the forms that lockers make.
fn remove_if_unused(dir: &Dir, name: &str) {
    match Temporary::parse(name) {
        Some(Temporary::File) => {
            if let Ok(Some(file)) = dir.open_file(name) {
                dir.remove_lock_file(file);
            }
        }
        Some(Temporary::Queue) => drop(queue::remove_unless_in_use(dir, name)),
        // If its maker is alive, that starts again.
        Some(Temporary::Draft) => {
            dir.remove_file(name);
            remove_draft(dir, name);
        }
        None => {}
    }
}
