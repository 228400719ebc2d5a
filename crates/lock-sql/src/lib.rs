//! Fenced leases, transaction locks and row locks on PostgreSQL, MySQL, MariaDB and SQLite.
//!
//! The features `postgres`, `mysql` and `sqlite` each give a [`SqlLocker`] for that database. It is
//! a [`Locker`](lock_core::Locker), and also ties locks to a [`Transaction`] or a [`Session`].
//! Leases, transactions and sessions exclude one another, and share one order of fences.

#![forbid(unsafe_code)]
// Without a database there is nothing to build a locker on.
#![cfg(any(feature = "postgres", feature = "mysql", feature = "sqlite"))]

mod builder;
mod engine;
mod error;
mod locker;
#[cfg(feature = "mysql")]
mod mysql;
#[cfg(feature = "postgres")]
mod postgres;
mod row_lock;
mod scope;
#[cfg(any(feature = "postgres", feature = "mysql"))]
mod server;
#[cfg(feature = "sqlite")]
mod sqlite;

pub use builder::{Builder, Isolation};
pub use error::{Error, is_row_locked};
pub use locker::{SqlLease, SqlLocker};
#[cfg(feature = "mysql")]
pub use mysql::MySqlLocker;
#[cfg(feature = "postgres")]
pub use postgres::PgLocker;
pub use row_lock::RowLock;
pub use scope::{Session, Transaction};
#[cfg(feature = "sqlite")]
pub use sqlite::SqliteLocker;

/// Nothing that runs under this crate's mutexes can leave their contents half changed.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex
        .lock()
        .unwrap_or_else(std::sync::PoisonError::into_inner)
}
