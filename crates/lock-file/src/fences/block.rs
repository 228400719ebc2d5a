use std::ops::Range;

use lock_core::Fence;

use crate::{
    failure::{Failure, Result},
    os::{Mode, OpenFile},
};

const LARGEST: u64 = 1024;

/// Fences that are reserved for one open lock file. Its methods need that file to be locked.
#[derive(Default)]
pub(crate) struct Block {
    unused: Range<u64>,
    /// How many were asked for.
    size: u64,
    /// What the file must say for the rest of them to be good.
    record: Option<u64>,
    /// The lock that they were reserved under. Beside a reader, another may have had a higher
    /// fence and yet written its record first, so a reader's fences are good only for readers.
    mode: Mode,
}

/// The last fence of the block that was last reserved for a lock file, unless it says nothing.
pub(crate) fn read_record(file: &OpenFile) -> Result<Option<u64>> {
    let mut bytes = [0; 8];
    Ok((file.read_start(&mut bytes)? > 0).then_some(u64::from_be_bytes(bytes)))
}

impl Block {
    /// The next fence, if nobody has had the name since the last.
    pub(crate) fn resume(&mut self, file: &OpenFile, mode: Mode) -> Result<Option<Fence>> {
        let good = !self.unused.is_empty()
            && (mode == Mode::Shared || self.mode == Mode::Exclusive)
            && read_record(file)? == self.record
            && file.in_place()?;
        Ok(good.then(|| self.next_fence()).flatten())
    }

    /// Gets the block after this one from `reserve`, and ends every other block of the name.
    /// Blocks grow while nobody else comes between, so few fences go to waste.
    pub(crate) fn successor(
        &self,
        file: &OpenFile,
        mode: Mode,
        has_waiters: bool,
        reserve: impl FnOnce(u64) -> Result<Range<u64>>,
    ) -> Result<Self> {
        let found = read_record(file)?;
        let can_write = mode == Mode::Exclusive || OpenFile::READERS_CAN_WRITE;
        let size = if found == self.record && !has_waiters && can_write {
            (self.size * 4).clamp(1, LARGEST)
        } else {
            1
        };
        let unused = reserve(size)?;
        // A new file can stay empty if there is no record to end, no fence to come back for, and
        // no waiter who must see that the queue moves.
        let needed = found.is_some() || size > 1 || has_waiters;
        let record = (needed && can_write).then_some(unused.end - 1);
        match (record, found) {
            (Some(record), _) => file.write_start(&record.to_be_bytes())?,
            (None, Some(_)) => file.truncate()?,
            (None, None) => {}
        }
        // Last, so that whoever locks a file that replaces this one reserves higher fences.
        if !file.in_place()? {
            return Err(Failure::removed(&file.path));
        }
        Ok(Self {
            unused,
            size,
            record,
            mode,
        })
    }

    /// The first fence of a block that was reserved under the lock that is still held.
    pub(crate) fn next_fence(&mut self) -> Option<Fence> {
        self.unused.next().and_then(Fence::new)
    }
}
