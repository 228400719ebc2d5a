//! The fenced-lock contract as a test suite for any backend.
//!
//! Implement [`Fixture`] in a test file, and have [`suite!`] generate the tests:
//!
//! ```
//! use std::time::Duration;
//!
//! use lock_core::Locker;
//! use lock_local::LocalLocker;
//! use lock_testkit::{Expires, Fixture, suite};
//!
//! struct Local(LocalLocker);
//!
//! impl Fixture for Local {
//!     const HAS_DEADLINE: bool = true;
//!     const PAUSE_TIME: bool = true;
//!
//!     async fn create(ttl: Duration) -> Self {
//!         Self(LocalLocker::new(ttl).unwrap())
//!     }
//!
//!     async fn locker(&self) -> impl Locker + 'static {
//!         self.0.clone()
//!     }
//! }
//!
//! impl Expires for Local {}
//!
//! suite! { mod local for Local: expiry }
//! # fn main() {}
//! ```
//!
//! # Groups
//!
//! Every backend runs the cases on exclusion, names, fences, order, release, drop, cancellation and
//! the helpers, `Permits` and `lead` among them. A case that needs more is in a group, which a
//! fixture opts into by name.
//!
//! | Group | Trait | The fixture can |
//! |---|---|---|
//! | `expiry` | [`Expires`] | let a lease expire by waiting |
//! | `loss` | [`Loses`] | take a lock from a live holder |
//! | `failure` | [`Fails`] | make an attempt fail in the backend |
//! | `leftovers` | [`Counts`] | count what the backend keeps |
//! | `shared` | [`Shares`] | build a locker with shared leases |
//! | `marks` | [`KeepsMarks`] | build a locker that stores the marks of `once_per` |
//! | `inspect` | [`Inspects`] | build a locker that says who has its locks |
//! | `shared_expiry`, `shared_loss`, `shared_inspect`, `marks_loss` | those of both groups | do both |

#![forbid(unsafe_code)]

mod fixture;
mod kit;
mod suite;

pub use fixture::{Counts, Expires, Fails, Fixture, Inspects, KeepsMarks, Loses, Shares};
#[doc(hidden)]
pub use kit::{Kit, LONG_TTL, run};

/// Public only so that [`suite!`] can name them.
#[doc(hidden)]
pub mod cases {
    pub mod cancellation;
    pub mod expiry;
    pub mod failure;
    pub mod grants;
    pub mod helpers;
    pub mod inspect;
    pub mod leadership;
    pub mod leases;
    pub mod leftovers;
    pub mod loss;
    pub mod marks;
    pub mod permits;
    pub mod shared;
}
