//! The protocol between processes. Its invariants:
//!
//! 1. A process holds a name while it has the `flock` of the file that the name's path leads to.
//!    A lock file is unlinked only under its `flock`, so a grant checks the path last of all.
//! 2. Every fence is at most the ledger's counter, and at most a ceiling that is on the disk.
//! 3. A holder takes its fences from a block that it reserved while it held the name. Before it
//!    uses a new block, it replaces any record in the lock file. It goes on with an old block only
//!    if it finds its own record there, which shows that nobody has had a fence in between.
//! 4. A descriptor has one owner at a time: the idle list, a contender or a hold.
//! 5. Nothing but a name's own `flock` is waited for without a limit. The ledger has no lock, and
//!    a waiter's place in line is a courtesy that runs out.

mod acquire;
#[cfg_attr(not(target_os = "linux"), path = "no_bell.rs")]
mod bell;
mod claim;
mod contender;
mod directory;
mod hold;
mod ledger;
mod ledger_state;
mod line;
mod lock_file;
mod opened;
mod store;
mod surroundings;
mod sweep;

use std::{
    io::{self, ErrorKind},
    path::Path,
};

use tokio::runtime::Handle;

use crate::failure::{Failure, Result};

pub(crate) use hold::Hold;
pub(crate) use store::Store;

/// Runs `work` on the blocking pool, where it finishes even if this future is dropped.
async fn blocking<T: Send + 'static>(
    path: &Path,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let runtime = Handle::try_current().map_err(|e| Failure::new(path, io::Error::other(e)))?;
    let done = runtime.spawn_blocking(work).await;
    done.map_err(|error| Failure::new(path, error))?
}

/// Starts `work` again when a file vanishes under it, as clean-ups and wipes make them do.
fn retry_if_removed<T>(mut work: impl FnMut() -> Result<T>) -> Result<T> {
    for _ in 0..100 {
        match work() {
            Err(failure) if failure.kind() == ErrorKind::NotFound => {}
            done => return done,
        }
    }
    work()
}
