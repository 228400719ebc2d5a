//! The async shell: what runs inline, what goes to the blocking pool, and the sleeps in between.

use std::{
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::time::{sleep, timeout};

use super::{
    blocking,
    claim::Claimant,
    contender::{Contender, Refusal},
    hold::Hold,
    lock_file::{LEAVING, LockFile},
    store::Store,
};
use crate::failure::{Failure, Result};

/// The sleep while another process is in the middle of a step.
const MOMENT: Duration = Duration::from_millis(1);

/// When `try_acquire` takes an unsettled lock for a held one. A waiter's courtesy is long over by
/// then, so the lock is with a process that was stopped as it removed the file.
const SETTLING: Duration = Duration::from_secs(1);

/// What came of trying a name's idle descriptor.
enum Inline {
    Granted(Hold),
    Locked(Box<LockFile>),
    NeedsBlocking(Option<Box<LockFile>>),
}

impl Store {
    /// Calls `waiting` whenever it has to wait.
    pub(crate) async fn acquire(
        self: &Arc<Self>,
        name: &str,
        mut waiting: impl FnMut(),
    ) -> Result<Hold> {
        let file = match self.try_inline(name)? {
            Inline::Granted(hold) => return Ok(hold),
            Inline::Locked(file) => Some(file),
            Inline::NeedsBlocking(file) => file,
        };
        let mut contender = Contender::new(self, name, file, true);
        let mut claimant = Claimant::default();
        loop {
            let refusal;
            (contender, refusal) = match self.attempt(contender, claimant).await? {
                Ok(hold) => return Ok(hold),
                Err(refused) => refused,
            };
            waiting();
            claimant = Claimant::default();
            match refusal {
                Refusal::Busy => self.wait_for_news(&mut contender, &claimant).await?,
                Refusal::Unsettled => sleep(MOMENT).await,
            }
        }
    }

    pub(crate) async fn try_acquire(self: &Arc<Self>, name: &str) -> Result<Option<Hold>> {
        let file = match self.try_inline(name)? {
            Inline::Granted(hold) => return Ok(Some(hold)),
            Inline::Locked(file) => match file.opened.size_in_place()? {
                Some(size) if size != LEAVING.into() => {
                    self.park(file);
                    return Ok(None);
                }
                _ => Some(file),
            },
            Inline::NeedsBlocking(file) => file,
        };
        let mut contender = Contender::new(self, name, file, false);
        let mut unsettled: Option<Instant> = None;
        loop {
            let last = unsettled.is_some_and(|since| since.elapsed() > SETTLING);
            contender = match self.attempt(contender, Claimant::default()).await? {
                Ok(hold) => return Ok(Some(hold)),
                Err((contender, Refusal::Unsettled)) if !last => contender,
                Err(_) => return Ok(None),
            };
            unsettled.get_or_insert_with(Instant::now);
            sleep(MOMENT).await;
        }
    }

    /// Needs no look at the line: a descriptor is not kept if somebody waits at its release.
    fn try_inline(self: &Arc<Self>, name: &str) -> Result<Inline> {
        let Some(mut file) = self.unpark(name) else {
            return Ok(Inline::NeedsBlocking(None));
        };
        if !file.opened.try_lock()? {
            return Ok(Inline::Locked(file));
        }
        match file.resume_block() {
            Ok(Some(fence)) => Ok(Inline::Granted(Hold::new(self, file, fence))),
            no_fence => {
                file.opened.unlock()?;
                no_fence.map(|_| Inline::NeedsBlocking(Some(file)))
            }
        }
    }

    /// If this future is dropped, the step keeps its descriptors to itself but loses the lock.
    async fn attempt(
        self: &Arc<Self>,
        mut contender: Contender,
        claimant: Claimant,
    ) -> Result<std::result::Result<Hold, (Contender, Refusal)>> {
        let claim = claimant.claim();
        let step = move || Ok((contender.attempt(&claim)?, contender));
        let step = pin!(blocking(self.path(), step));
        // Dropped before the step, whose contender would otherwise park a file that is still locked.
        let claimant = claimant;
        Ok(match step.await? {
            (Ok(block), contender) => {
                let hold = contender.into_hold(block);
                let hold = hold.ok_or_else(|| Failure::refused(self.path(), "no fence is left"))?;
                claimant.keep();
                Ok(hold)
            }
            (Err(refusal), contender) => Err((contender, refusal)),
        })
    }

    async fn wait_for_news(&self, contender: &mut Contender, claimant: &Claimant) -> Result<()> {
        // Listen, then check.
        let listener = contender.next_for().and_then(|path| self.bell.listen(path));
        while !contender.has_news(&claimant.claim())? {
            // Sooner without a bell, and unevenly, so that no waiter is always the last to see a
            // free place in line.
            let sooner = self.poll_interval.mul_f64(0.25 + fastrand::f64() / 4.0);
            match &listener {
                Some(listener) => drop(timeout(self.poll_interval, listener.rung()).await),
                None => sleep(sooner).await,
            }
        }
        Ok(())
    }
}
