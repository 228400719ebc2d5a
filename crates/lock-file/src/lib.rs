//! Fenced leases for the processes of one machine, on `flock`.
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

#![forbid(unsafe_code)]

mod builder;
mod failure;
mod lease;
mod locker;
#[cfg_attr(unix, path = "unix/mod.rs")]
#[cfg_attr(not(unix), path = "unsupported.rs")]
mod sys;

use std::sync::{Mutex, MutexGuard, PoisonError};

use lock_core::backend::Events;

pub use builder::FileLockerBuilder;
pub use lease::FileLease;
pub use locker::FileLocker;

const EVENTS: Events = Events("file");

/// No mutex here guards anything that a panic could leave half changed.
fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
