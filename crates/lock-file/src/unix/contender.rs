use std::{path::Path, sync::Arc, time::Instant};

use super::{
    claim::Claim,
    hold::Hold,
    line::{COURTESY, Line},
    lock_file::{Block, LEAVING, LockFile},
    retry_if_removed,
    store::Store,
};
use crate::failure::Result;

/// One call's attempts on a name. It moves to the blocking pool and back, with its descriptors.
pub(super) struct Contender {
    store: Arc<Store>,
    name: Arc<str>,
    waits: bool,
    file: Option<Box<LockFile>>,
    line: Option<Line>,
}

/// With a block, the claim has the lock.
pub(super) type Outcome = std::result::Result<Block, Refusal>;

pub(super) enum Refusal {
    /// Somebody else has the lock.
    Busy,
    /// Nobody has a lease, but somebody is about to take one or to remove the file.
    Unsettled,
}

impl Contender {
    pub(super) fn new(
        store: &Arc<Store>,
        name: &str,
        file: Option<Box<LockFile>>,
        waits: bool,
    ) -> Self {
        Self {
            store: Arc::clone(store),
            name: name.into(),
            waits,
            file,
            line: None,
        }
    }

    /// Blocks on the file system, but never on a holder.
    pub(super) fn attempt(&mut self, claim: &Claim) -> Result<Outcome> {
        retry_if_removed(|| {
            let outcome = self.attempt_once(claim);
            if !matches!(outcome, Ok(Ok(_))) {
                claim.unlock()?;
            }
            outcome
        })
    }

    fn attempt_once(&mut self, claim: &Claim) -> Result<Outcome> {
        let file = match self.file.take() {
            Some(file) if file.opened.in_place()? => file,
            _ => self.store.open_file(&self.name)?,
        };
        let file = self.file.insert(file);
        self.line = match self.line.take() {
            Some(line) if line.is_first() && line.in_place()? => Some(line),
            _ => Line::find(file)?,
        };

        if !claim.try_lock(&file.opened)? {
            file.yielded = None;
            let size = file.opened.size_in_place()?;
            let size = size.ok_or_else(|| file.opened.removed())?;
            if !self.waits && size == LEAVING.into() {
                return Ok(Err(Refusal::Unsettled));
            }
            if self.waits && self.line.is_none() {
                self.line = Some(Line::start(file)?);
            }
            return Ok(Err(Refusal::Busy));
        }
        if self.line.as_ref().is_some_and(|line| !line.is_first())
            && file.yielded.get_or_insert_with(Instant::now).elapsed() < COURTESY
        {
            return Ok(Err(Refusal::Unsettled));
        }
        file.yielded = None;

        let block = file.reserve_block(|wanted| self.store.reserve(wanted))?;
        if let Some(line) = self.line.take() {
            line.dissolve();
        }
        Ok(Ok(block))
    }

    /// Hands over the file that the last attempt locked.
    pub(super) fn into_hold(mut self, block: Block) -> Option<Hold> {
        let mut file = self.file.take()?;
        let fence = file.start_block(block)?;
        Some(Hold::new(&self.store, file, fence))
    }

    /// After `Busy`: whether another attempt could end differently. Does not block. The first in
    /// line keeps a lock that it finds free, however long the blocking pool takes to get to it.
    pub(super) fn has_news(&mut self, claim: &Claim) -> Result<bool> {
        let (Some(file), Some(line)) = (&self.file, &mut self.line) else {
            return Ok(true);
        };
        if claim.try_lock(&file.opened)? {
            if !line.is_first() {
                claim.unlock()?;
            }
            return Ok(true);
        }
        Ok(line.has_moved()? || !file.opened.in_place()?)
    }

    /// The path of the lock file, if this contender is the first in line for it.
    pub(super) fn next_for(&self) -> Option<&Path> {
        let file = self.file.as_ref()?;
        self.line.as_ref()?.is_first().then_some(&file.opened.path)
    }
}

impl Drop for Contender {
    fn drop(&mut self) {
        // A file that a claim still has locked is only closed.
        if let Some(file) = self
            .file
            .take_if(|file| Arc::strong_count(&file.opened) == 1)
        {
            self.store.park(file);
        }
    }
}
