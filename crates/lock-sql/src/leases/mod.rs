//! Leases on PostgreSQL and MySQL.
//!
//! [`rules`] decides what each of a locker's own connections does, and does no I/O. [`driver`] runs
//! the rules on the library's [`runtime`], through the traits of [`dialect`]. [`locker`] and
//! [`lease`] are the callers' end.
//!
//! A fence is drawn after its lock is taken, and handed out only once it is durable. The different
//! names of one batch share one.

mod claim;
pub(crate) mod connect;
pub(crate) mod dialect;
pub(crate) mod driver;
pub(crate) mod fault;
pub(crate) mod holders;
mod lease;
pub(crate) mod locker;
pub(crate) mod rules;
pub(crate) mod runtime;
mod task;
