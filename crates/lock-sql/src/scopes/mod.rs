//! Scopes: transactions and sessions, whose callbacks hold locks on one borrowed connection.
//!
//! 1. A scope is [ready](scope::State) only while its connection is in a known state. A call that
//!    is dropped, panics or fails half-way leaves it otherwise for good: every later call is
//!    refused, and the connection is abandoned.
//! 2. Locks form a stack. A session or an outermost transaction owns those above the height at
//!    which it began; a nested transaction owns none.
//! 3. Locks are freed after the commit or rollback, never before.
//! 4. A scope that takes a name raises the fence record of that name, if there is one. A fenced
//!    transaction commits its record, locks it, and only then confirms its lease. So either the
//!    scope sees the record and waits for that transaction, or the lease is found to be lost.

mod borrowed;
pub(crate) mod dialect;
mod entry;
mod fences;
mod level;
mod locking;
mod marks;
mod nesting;
mod pool_share;
mod row_lock;
mod scope;
mod session;
mod transaction;

pub(crate) use borrowed::Borrowed;
pub(crate) use entry::Scopes;
pub use row_lock::RowLock;
pub use session::Session;
pub use transaction::Transaction;
