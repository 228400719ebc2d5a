//! Fenced leases for the processes of one machine, on `flock` or Windows' `LockFileEx`.
//!
//! ```
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> lock_core::Result<()> {
//! # let scratch = tempfile::tempdir().unwrap();
//! # let dir = scratch.path();
//! use lock_core::Lease;
//!
//! let locks = lock_file::FileLocker::open(dir).await?;
//! let lease = locks.acquire("nightly-backup").await?;
//! assert!(locks.try_acquire("nightly-backup").await?.is_none());
//! lease.release().await
//! # }
//! ```

// The protocol between processes has these invariants:
//
// 1. A process holds a name while it has the lock of the file that the name's path leads to. On
//    Unix a lock file is unlinked only under its lock, so a grant checks the path last of all.
//    Windows removes no file that is open.
// 2. Every fence is at most the ledger's counter, and at most a ceiling that is on the disk.
// 3. A holder takes its fences from a block that it reserved while it held the name. Before it
//    uses a new block, it replaces any record in the lock file. It goes on with an old block only
//    if it finds its own record there, which shows that nobody has had a fence in between.
//    Readers write records in no order, so a block that a reader reserved serves no writer.
// 4. An open lock file has one owner at a time: the idle list, a request or a hold.
// 5. A lock file serves one name for life. Renaming an idle one would be faster than making
//    another, but a process that has it open could then lock a name that it never asked for.
// 6. Nothing but a name's own lock is waited for without a limit. The queue decides only who
//    tries next: neither exclusion nor fences depend on it.
//
// Imports run one way: locker and lease, readers, acquire, hold, store, then cleanup, lock_file,
// queue, fences and marks, then register, then os.

#![cfg(any(unix, windows))]
#![forbid(unsafe_code)]

mod acquire;
mod builder;
mod cleanup;
mod failure;
mod fences;
mod hold;
mod holders;
mod lease;
mod lock_file;
mod locker;
mod marks;
mod names;
mod os;
mod queue;
mod readers;
mod register;
mod store;

use std::sync::{Mutex, MutexGuard, PoisonError};

use lock_core::{LockError, backend::Events};

pub use builder::FileLockerBuilder;
pub use lease::FileLease;
pub use locker::FileLocker;

const EVENTS: Events = Events("file");

/// The error of a call that the file system failed.
fn failed(operation: &'static str, name: &str, failure: failure::Failure) -> LockError {
    EVENTS.counted(LockError::backend_failed(operation, name, failure))
}

/// No mutex here guards anything that a panic could leave half changed.
fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
