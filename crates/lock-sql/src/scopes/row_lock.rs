/// How [`Transaction::locking`](crate::Transaction::locking) locks the rows of a query. They stay
/// locked until the transaction ends.
///
/// `WAITS` is false once it has been said what to do about a locked row, so that cannot be said twice:
///
/// ```compile_fail,E0599
/// lock_sql::RowLock::for_update().nowait().skip_locked();
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct RowLock<const WAITS: bool = true> {
    pub(crate) shared: bool,
    pub(crate) if_locked: &'static str,
}

impl RowLock {
    /// Excludes writers and every other row lock.
    pub const fn for_update() -> Self {
        Self {
            shared: false,
            if_locked: "",
        }
    }

    /// Excludes writers and `for_update`, but not another `for_share`.
    pub const fn for_share() -> Self {
        Self {
            shared: true,
            if_locked: "",
        }
    }

    /// Fails at a locked row, with an error that [`is_row_locked`](crate::is_row_locked) knows.
    pub const fn nowait(self) -> RowLock<false> {
        RowLock {
            shared: self.shared,
            if_locked: " NOWAIT",
        }
    }

    /// Leaves locked rows out of the result.
    pub const fn skip_locked(self) -> RowLock<false> {
        RowLock {
            shared: self.shared,
            if_locked: " SKIP LOCKED",
        }
    }
}
