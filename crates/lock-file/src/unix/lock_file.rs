use std::{ops::Range, os::unix::fs::FileExt, sync::Arc, time::Instant};

use lock_core::Fence;
use sha2::{Digest, Sha256};

use super::{directory::Directory, opened::Opened};
use crate::failure::Result;

pub(super) const LOCK_SUFFIX: &str = ".lock";
pub(super) const LINE_SUFFIX: &str = ".next";

/// The size of a lock file that is locked only to be removed.
pub(super) const LEAVING: u8 = 1;

const LARGEST_BLOCK: u64 = 1024;

/// What a name's files are called, without their suffix.
pub(super) fn stem(name: &str) -> String {
    hex::encode(Sha256::digest(name))
}

/// A name's open lock file.
pub(super) struct LockFile {
    pub(super) name: Arc<str>,
    pub(super) dir: Arc<Directory>,
    pub(super) opened: Arc<Opened>,
    /// The file that waiters in other processes line up at.
    pub(super) line: String,
    /// Since when the lock has been left free for such a waiter. It is kept here so that it adds
    /// up over waits that each give up early.
    pub(super) yielded: Option<Instant>,
    block: Block,
}

/// Fences that are reserved for one descriptor.
#[derive(Default)]
pub(super) struct Block {
    unused: Range<u64>,
    /// How many were asked for.
    size: u64,
    /// What the file must say for the rest of them to be good.
    record: Option<u64>,
}

impl LockFile {
    pub(super) fn open(dir: Arc<Directory>, name: &Arc<str>) -> Result<Box<Self>> {
        let stem = stem(name);
        Ok(Box::new(Self {
            name: Arc::clone(name),
            opened: Arc::new(dir.open_or_create_file(&format!("{stem}{LOCK_SUFFIX}"))?),
            dir,
            line: stem + LINE_SUFFIX,
            yielded: None,
            block: Block::default(),
        }))
    }

    fn record(&self) -> Result<Option<u64>> {
        let mut bytes = [0; 8];
        let read = self.opened.file.read_at(&mut bytes, 0);
        let len = read.map_err(|error| self.opened.failure(error))?;
        Ok((len > 0).then_some(u64::from_be_bytes(bytes)))
    }

    /// Under the `flock`: the next fence of the block, if nobody has had the name since the last.
    pub(super) fn resume_block(&mut self) -> Result<Option<Fence>> {
        let good = !self.block.unused.is_empty()
            && self.record()? == self.block.record
            && self.opened.in_place()?;
        Ok(good.then(|| self.next_fence()).flatten())
    }

    /// Under the `flock`: gets a block from `reserve`, and ends every other block of this name.
    /// Blocks grow while nobody else comes between, so few fences go to waste.
    pub(super) fn reserve_block(
        &self,
        reserve: impl FnOnce(u64) -> Result<Range<u64>>,
    ) -> Result<Block> {
        let found = self.record()?;
        let size = if found == self.block.record {
            (self.block.size * 4).clamp(1, LARGEST_BLOCK)
        } else {
            1
        };
        let unused = reserve(size)?;
        // With no record to end and no fence to come back for, a new file can stay empty.
        let record = (found.is_some() || size > 1).then_some(unused.end - 1);
        if let Some(record) = record {
            let written = self.opened.file.write_all_at(&record.to_be_bytes(), 0);
            written.map_err(|error| self.opened.failure(error))?;
        }
        // Last, so that whoever locks a file that replaces this one reserves higher fences.
        if !self.opened.in_place()? {
            return Err(self.opened.removed());
        }
        Ok(Block {
            unused,
            size,
            record,
        })
    }

    /// The first fence of a block that was reserved under the `flock` that is still held.
    pub(super) fn start_block(&mut self, block: Block) -> Option<Fence> {
        self.block = block;
        self.next_fence()
    }

    fn next_fence(&mut self) -> Option<Fence> {
        self.block.unused.next().and_then(Fence::new)
    }

    pub(super) fn remove_if_free(&self) {
        remove_if_free(&self.dir, &self.opened);
    }
}

/// Unlinks a file unless somebody has it locked.
pub(super) fn remove_if_free(dir: &Directory, file: &Opened) {
    // Tells `try_acquire` that the lock we are about to take is no lease. Losing the record is safe.
    let marked = file
        .file
        .metadata()
        .is_ok_and(|file| file.len() == LEAVING.into());
    let _ = file.file.set_len(LEAVING.into());
    if let Ok(true) = file.try_lock() {
        dir.remove_in_place(file);
        let _ = file.unlock();
    } else if !marked {
        // Another remover's mark is left, since it may be the one that has the lock.
        let _ = file.file.set_len(0);
    }
}
