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
//! A [`Fence`] rises with each holder of a name. Data that checks it at every read and write, as
//! [`Fenced`] does, refuses a holder that stalled and lost its lock.
//!
//! | To have | Call | Guide |
//! |---|---|---|
//! | One job at a time | [`LockerExt::with_lock`] | [Guarantees](guide::guarantees) |
//! | A leader among replicas | [`LockerExt::lead`] | [Patterns](guide::patterns) |
//! | A job run once an hour, on whichever host | [`OncePer::once_per`] | [Patterns](guide::patterns), [the command line](guide::cli) |
//! | Many readers, or at most n at once | [`SharedLocker`], [`Permits`] | [Patterns](guide::patterns) |
//! | One request at a time for each key | `axum::LockLayer` | [axum](guide::axum) |
//! | Rows that a stalled holder cannot overwrite | `with_fenced_transaction` | [Transactions](guide::transactions) |
//! | To see who holds a lock | [`Inspect::holders`] | [Operations](guide::operations) |
//!
//! Every locker keeps the contract of [`Locker`] and [`Lease`]. You can also
//! [write your own](guide::custom_backend).
//!
//! | Feature | Gives |
//! |---|---|
//! | `local` (default) | `LocalLocker`, for [one process](guide::local) |
//! | `file` (default) | `FileLocker`, for [one machine](guide::file) |
//! | `postgres`, `mysql`, `sqlite` | the module `sql`, for [all who share a database](guide::sql) |
//! | `axum` | the module `axum` |
//! | `metrics` | counters, times and gauges, through the `metrics` crate |
//! | `serde` | `Serialize` and `Deserialize` for [`Fence`] |

#![forbid(unsafe_code)]

// Its examples need sqlx and axum, so the package `lock-examples` tests them.
#[cfg(all(doc, not(doctest)))]
pub mod guide;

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
