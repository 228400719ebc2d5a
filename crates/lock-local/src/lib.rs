//! Fenced leases for the tasks of one process.
//!
//! ```
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> lock_core::Result<()> {
//! use lock_core::Lease;
//!
//! let locks = lock_local::LocalLocker::new(std::time::Duration::from_secs(30))?;
//! let lease = locks.acquire("account:7").await?;
//! assert!(locks.try_acquire("account:7").await?.is_none());
//! lease.release().await
//! # }
//! ```

#![forbid(unsafe_code)]

// `loom-tests` compiles these same files beside its own `clock`, `reaper` and `sync`.
mod clock;
mod effects;
mod entries;
mod entry;
mod inspect;
mod lease;
mod locker;
mod marks;
mod name_queue;
mod owner;
mod readers;
mod reaper;
mod shard;
mod shards;
mod sync;
mod table;

pub use lease::LocalLease;
pub use locker::LocalLocker;
pub use name_queue::{NameQueue, Turn};
