use std::{collections::VecDeque, sync::Mutex};

use crate::{lock_file::LockFile, locked};

/// With the directory's, the ledger's and the watcher's, a locker stays within 64 idle descriptors.
const MAX_IDLE: usize = 60;

/// Lock files that are open and unlocked, the last used at the back. Those that leave for lack of
/// room, or when this is dropped, are removed.
#[derive(Default)]
pub(crate) struct IdleFiles(Mutex<VecDeque<Box<LockFile>>>);

impl IdleFiles {
    pub(crate) fn take(&self, name: &str) -> Option<Box<LockFile>> {
        let mut idle = locked(&self.0);
        let at = idle.iter().rposition(|lock| *lock.name == *name)?;
        idle.remove(at)
    }

    pub(crate) fn keep(&self, lock: Box<LockFile>) {
        let mut idle = locked(&self.0);
        idle.push_back(lock);
        if idle.len() > MAX_IDLE {
            drop(idle);
            self.trim(MAX_IDLE);
        }
    }

    pub(crate) fn is_nearly_full(&self) -> bool {
        locked(&self.0).len() >= MAX_IDLE - 4
    }

    pub(crate) fn make_room(&self) {
        self.trim(MAX_IDLE / 2);
    }

    /// Closes them all without removing any, since their directory has gone.
    pub(crate) fn forget(&self) {
        let stale = std::mem::take(&mut *locked(&self.0));
        drop(stale);
    }

    fn trim(&self, keep: usize) {
        let oldest = || {
            let mut idle = locked(&self.0);
            (idle.len() > keep).then(|| idle.pop_front())?
        };
        while let Some(lock) = oldest() {
            lock.remove();
        }
    }
}

impl Drop for IdleFiles {
    fn drop(&mut self) {
        self.trim(0);
    }
}
