use std::sync::{Mutex, MutexGuard, PoisonError};

/// Nothing that runs under this crate's mutexes can leave their contents half changed.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
