use std::sync::Arc;

use crate::{
    failure::Result,
    fences::Block,
    names::EntryNames,
    os::{Dir, OpenFile},
    queue::Stall,
};

/// A name's open lock file, and what a locker remembers of the name between calls.
pub(crate) struct LockFile {
    pub(crate) name: Arc<str>,
    pub(crate) entries: EntryNames,
    pub(crate) dir: Arc<Dir>,
    pub(crate) file: Arc<OpenFile>,
    pub(crate) block: Block,
    /// Kept here so that it adds up over waits that each give up early.
    pub(crate) stall: Stall,
}

impl LockFile {
    pub(crate) fn open(dir: Arc<Dir>, name: &Arc<str>) -> Result<Box<Self>> {
        let entries = EntryNames::of(name);
        Ok(Box::new(Self {
            name: Arc::clone(name),
            file: Arc::new(dir.open_or_create_file(&entries.lock)?),
            entries,
            dir,
            block: Block::default(),
            stall: Stall::default(),
        }))
    }

    /// Whether another locker waits for the name, or did until it was killed.
    pub(crate) fn has_waiters(&self) -> bool {
        self.dir.has(&self.entries.marker)
    }

    /// Closes the file, and removes it unless somebody has it locked.
    pub(crate) fn remove(self) {
        if let Some(file) = Arc::into_inner(self.file) {
            self.dir.remove_lock_file(file);
        }
    }
}
