//! The async shell: what runs inline, and what goes to the blocking pool.

mod pending_lock;
mod request;
mod waiting;

use std::{
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use pending_lock::CancelGuard;
use request::{Refusal, Request};
use tokio::time::sleep;

use crate::{
    failure::{Failure, Result},
    hold::Grant,
    lock_file::LockFile,
    os::{Mode, OpenFile, Watch},
    store::{Store, blocking},
};

/// The sleep of `try_acquire` while another process is in the middle of a step.
const UNSETTLED_PAUSE: Duration = Duration::from_millis(1);

/// When `try_acquire` takes an unsettled lock for a held one: a process was stopped as it removed
/// the file, or several as they waited.
const UNSETTLED_LIMIT: Duration = Duration::from_secs(1);

/// What came of trying a name's idle file.
enum Inline {
    Granted(Grant),
    Locked(Box<LockFile>),
    NeedsBlocking(Option<Box<LockFile>>),
}

/// Calls `waiting` whenever it has to wait.
pub(crate) async fn wait_for(
    store: &Arc<Store>,
    name: &str,
    mode: Mode,
    mut waiting: impl FnMut(),
) -> Result<Grant> {
    let lock = match try_inline(store, name, mode)? {
        Inline::Granted(grant) => return Ok(grant),
        Inline::Locked(lock) => Some(lock),
        Inline::NeedsBlocking(lock) => lock,
    };
    let mut request = Request::new(store, name, mode, lock, true);
    let (mut guard, mut watch) = (CancelGuard::default(), None);
    loop {
        request = match attempt(store, request, guard, watch).await? {
            Ok(grant) => return Ok(grant),
            Err((request, _)) => request,
        };
        waiting();
        guard = CancelGuard::default();
        watch = waiting::until_news(store, &mut request, &guard.0).await?;
    }
}

pub(crate) async fn try_for(store: &Arc<Store>, name: &str, mode: Mode) -> Result<Option<Grant>> {
    let lock = match try_inline(store, name, mode)? {
        Inline::Granted(grant) => return Ok(Some(grant)),
        Inline::Locked(lock) => match lock.file.size_in_place()? {
            Some(size) if size != OpenFile::BEING_REMOVED => {
                store.idle.keep(lock);
                return Ok(None);
            }
            _ => Some(lock),
        },
        Inline::NeedsBlocking(lock) => lock,
    };
    let mut request = Request::new(store, name, mode, lock, false);
    let mut unsettled: Option<Instant> = None;
    loop {
        let last = unsettled.is_some_and(|since| since.elapsed() > UNSETTLED_LIMIT);
        request = match attempt(store, request, CancelGuard::default(), None).await? {
            Ok(grant) => return Ok(Some(grant)),
            Err((request, Refusal::Unsettled)) if !last => request,
            Err(_) => return Ok(None),
        };
        unsettled.get_or_insert_with(Instant::now);
        sleep(UNSETTLED_PAUSE).await;
    }
}

/// This passes no waiter. A release closes the file when it sees one, and a waiter that came later
/// waits for a later holder, whose grant ended the block. Only a reader has to look: that
/// holder may be a reader that came earlier.
fn try_inline(store: &Arc<Store>, name: &str, mode: Mode) -> Result<Inline> {
    let Some(mut lock) = store.idle.take(name) else {
        return Ok(Inline::NeedsBlocking(None));
    };
    if mode == Mode::Shared && lock.has_waiters() {
        return Ok(Inline::NeedsBlocking(Some(lock)));
    }
    if !lock.file.try_lock_as(mode)? {
        return Ok(Inline::Locked(lock));
    }
    match lock.block.resume(&lock.file, mode) {
        Ok(Some(fence)) => Ok(Inline::Granted(Grant::new(store, lock, fence, None))),
        no_fence => {
            lock.file.unlock()?;
            if lock.has_waiters() {
                lock.file.wake_watchers();
            }
            no_fence.map(|_| Inline::NeedsBlocking(Some(lock)))
        }
    }
}

/// If this future is dropped, the step keeps its descriptors to itself but loses the lock.
async fn attempt(
    store: &Store,
    mut request: Request,
    guard: CancelGuard,
    old_watch: Option<Watch>,
) -> Result<std::result::Result<Grant, (Request, Refusal)>> {
    let pending = guard.0.clone();
    // The name has been checked, so this cannot fail.
    let turn = store.steps.enter(&request.name, || ()).await;
    let step = move || {
        let _turn = turn;
        Ok((request.attempt(&pending)?, request))
    };
    let step = pin!(blocking(store.path(), step));
    // Dropped before the step, whose request would otherwise keep a file that is still locked.
    let guard = guard;
    // While the step runs, so that it adds nothing to a hand-off.
    drop(old_watch);
    Ok(match step.await? {
        (Ok(block), request) => {
            let grant = request.into_grant(block);
            let grant = grant.ok_or_else(|| Failure::refused(store.path(), "no fence is left"))?;
            guard.disarm();
            Ok(grant)
        }
        (Err(refusal), request) => Err((request, refusal)),
    })
}
