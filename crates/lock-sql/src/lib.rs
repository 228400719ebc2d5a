//! Fenced leases, transaction locks and row locks on PostgreSQL, MySQL, MariaDB and SQLite.
//!
//! The features `postgres`, `mysql` and `sqlite` each give a [`SqlLocker`] for that database. It is
//! a [`Locker`](lock_core::Locker), and also ties locks to a [`Transaction`] or a [`Session`].
//! Leases, transactions and sessions exclude one another, and share one order of fences.

#![forbid(unsafe_code)]
// Without a database there is nothing to build a locker on.
#![cfg(any(feature = "postgres", feature = "mysql", feature = "sqlite"))]

mod builder;
mod clock;
mod error;
mod lease;
#[cfg(any(feature = "postgres", feature = "mysql"))]
mod leases;
mod leasing;
mod locker;
#[cfg(feature = "mysql")]
mod mysql;
mod options;
#[cfg(feature = "postgres")]
mod postgres;
mod room;
mod rows;
mod scopes;
#[cfg(any(feature = "postgres", feature = "mysql"))]
mod server;
#[cfg(feature = "sqlite")]
mod sqlite;
mod sync;
#[cfg(any(feature = "postgres", feature = "mysql"))]
mod token;

pub use builder::Builder;
pub use error::{Error, is_row_locked};
pub use lease::SqlLease;
pub use locker::SqlLocker;
#[cfg(feature = "mysql")]
pub use mysql::MySqlLocker;
pub use options::Isolation;
#[cfg(feature = "postgres")]
pub use postgres::PgLocker;
pub use scopes::{RowLock, Session, Transaction};
#[cfg(feature = "sqlite")]
pub use sqlite::SqliteLocker;
