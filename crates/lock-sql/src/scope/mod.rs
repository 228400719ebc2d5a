//! Transactions and sessions: callbacks that hold locks on one borrowed connection.
//!
//! 1. Every call raises the scope's depth as it starts, and lowers it only once the connection is
//!    in a known state again. So a call that is dropped, panics or fails half-way leaves the depth
//!    too high for good: every later call is refused, and the connection is abandoned.
//! 2. Locks form a stack. A session or an outermost transaction owns those above the height at
//!    which it began; a nested transaction owns none.
//! 3. Locks are freed after the commit or rollback, never before.

mod borrowed;
mod frame;
mod session;
mod transaction;

pub(crate) use borrowed::Borrowed;
pub use session::Session;
pub use transaction::Transaction;
