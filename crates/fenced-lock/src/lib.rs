//! Named locks for async Rust: every grant is a lease with a fencing token.
//!
//! ```
//! # #[cfg(feature = "local")]
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), fenced_lock::LockError> {
//! use fenced_lock::prelude::*;
//!
//! let locks = LocalLocker::new(std::time::Duration::from_secs(30))?;
//! let balance = Fenced::new(100);
//! locks.with_lock("account:7", async |fence| {
//!     let seen = balance.read(fence, |balance| *balance)?;
//!     if seen >= 30 {
//!         balance.write(fence, |balance| *balance = seen - 30)?;
//!     }
//!     Ok::<_, LockError>(())
//! }).await?;
//! assert_eq!(balance.into_inner(), 70);
//! # Ok(())
//! # }
//! # #[cfg(not(feature = "local"))]
//! # fn main() {}
//! ```
//!
//! | Feature | Gives | Reach |
//! |---|---|---|
//! | `local` (default) | `LocalLocker` | one process |
//! | `file` (default) | `FileLocker` | one machine |
//! | `postgres`, `mysql`, `sqlite` | the module `sql` | all who share the database |
//! | `axum` | the module `axum` | a layer that locks a route by key |
//! | `metrics` | counters, times and gauges, through the `metrics` crate | |
//! | `serde` | `Serialize` and `Deserialize` for [`Fence`] | |
//!
//! Every locker keeps the contract of [`Locker`] and [`Lease`], and has the helpers of
//! [`LockerExt`] and [`Leases`]. A lease that can expire excludes others only where the resource
//! checks its [`Fence`] at every read and write, as [`Fenced`] does.
//!
//! | To have | Use |
//! |---|---|
//! | many readers or one writer | [`SharedLocker`] |
//! | at most n at once | [`Permits`] |
//! | a job run once an hour, on whichever host | [`OncePer::once_per`] |
//! | one leader among replicas | [`LockerExt::lead`] |

#![forbid(unsafe_code)]

#[cfg(feature = "axum")]
pub use lock_axum as axum;
pub use lock_core::*;
#[cfg(all(feature = "file", any(unix, windows)))]
pub use lock_file::{FileLease, FileLocker, FileLockerBuilder};
#[cfg(feature = "local")]
pub use lock_local::{LocalLease, LocalLocker};
#[cfg(any(feature = "postgres", feature = "mysql", feature = "sqlite"))]
#[doc(inline)]
pub use lock_sql as sql;

/// The traits, whose methods need them in scope, and the types that most programs name.
pub mod prelude {
    #[cfg(all(feature = "file", any(unix, windows)))]
    pub use crate::FileLocker;
    #[cfg(feature = "local")]
    pub use crate::LocalLocker;
    pub use crate::{
        Deadliner, Fence, Fenced, Inspect, KeepAlive, Lease, LeaseSet, Leases, LockError, Locker,
        LockerExt, MarkStore, OncePer, Permit, Permits, SharedLocker,
    };
}
