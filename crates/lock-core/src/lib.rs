//! The fenced-lock contract: lockers, leases, fences and the helpers written over them.
//!
//! A [`Locker`] grants exclusive [`Lease`]s on names. Each lease carries a [`Fence`] that is higher
//! than that of every earlier lease on its name, so that a resource such as [`Fenced`] can refuse
//! a holder that stalled. [`LockerExt`], [`Leases`], [`KeepAlive`] and [`Permits`] work on any
//! backend. [`SharedLocker`], [`OncePer`] and [`Inspect`] are for the backends that have them.

#![forbid(unsafe_code)]

pub mod backend;
mod cause;
mod contract;
mod error;
mod events;
mod ext;
mod fence;
mod fenced;
mod gather;
mod inspect;
mod keep_alive;
mod launch;
mod lead;
mod lease_set;
mod leases;
mod mark;
#[cfg_attr(not(feature = "metrics"), path = "no_meter.rs")]
mod meter;
mod once_per;
mod permits;
mod pointers;
mod renew;
mod run;
mod shared;
mod tenure;
mod together;

pub use cause::Cause;
pub use contract::{Deadliner, Lease, Locker};
pub use error::{LockError, Loss, MAX_NAME_BYTES, Result};
pub use ext::LockerExt;
pub use fence::{Fence, InvalidFence};
pub use fenced::Fenced;
pub use inspect::{Holder, Inspect, Mode, NameInUse};
pub use keep_alive::KeepAlive;
pub use lease_set::LeaseSet;
pub use leases::Leases;
pub use mark::{Mark, MarkStore};
pub use once_per::OncePer;
pub use permits::{Permit, Permits};
pub use shared::SharedLocker;
