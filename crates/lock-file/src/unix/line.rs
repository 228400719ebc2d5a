//! Fairness between processes, which `flock` lacks: the waiter that has locked a name's `.next`
//! file goes first. The kernel takes that lock from a waiter that dies.

use std::{sync::Arc, time::Duration};

use super::{directory::Directory, lock_file::LockFile, opened::Opened};
use crate::failure::Result;

/// How long a free lock is left for the first in line, who may have been stopped.
pub(super) const COURTESY: Duration = Duration::from_millis(50);

/// A waiter's view of the line for one name.
pub(super) struct Line {
    dir: Arc<Directory>,
    marker: Opened,
    first: bool,
}

impl Line {
    /// Joins the line, if there is one.
    pub(super) fn find(file: &LockFile) -> Result<Option<Self>> {
        let marker = file.dir.open_file(&file.line)?;
        marker.map(|marker| Self::join(file, marker)).transpose()
    }

    pub(super) fn start(file: &LockFile) -> Result<Self> {
        Self::join(file, file.dir.open_or_create_file(&file.line)?)
    }

    fn join(file: &LockFile, marker: Opened) -> Result<Self> {
        Ok(Self {
            dir: Arc::clone(&file.dir),
            first: marker.try_lock()?,
            marker,
        })
    }

    pub(super) fn is_first(&self) -> bool {
        self.first
    }

    /// Whether this view is out of date. A waiter that moves up to first place keeps it.
    pub(super) fn has_moved(&mut self) -> Result<bool> {
        if !self.first && self.marker.try_lock()? {
            self.first = true;
            return Ok(true);
        }
        Ok(!self.in_place()?)
    }

    pub(super) fn in_place(&self) -> Result<bool> {
        self.marker.in_place()
    }

    /// Ends the line, even over the head of a first in line that did not come. Those that still
    /// wait start another.
    pub(super) fn dissolve(mut self) {
        self.first = true;
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        if self.first {
            self.dir.remove_in_place(&self.marker);
            let _ = self.marker.unlock();
        }
    }
}
