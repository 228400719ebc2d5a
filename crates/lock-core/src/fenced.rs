use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::{Fence, LockError, Result};

/// A value in memory that refuses writes from holders that have been overtaken.
///
/// Guard one `Fenced` with one lock name: fences of different names have no order. The closures
/// run under a mutex, so keep them short, and do not use the same value from inside one. A closure
/// that panics leaves the value as far as it got, and usable.
///
/// ```
/// use lock_core::{Fence, Fenced, LockError};
///
/// let (old, new): (Fence, Fence) = ("1".parse()?, "2".parse()?);
/// let index = Fenced::new(Vec::new());
/// index.write(new, |rows| rows.push("new"))?;
/// let late = index.write(old, |rows| rows.push("old"));
/// assert!(matches!(late, Err(LockError::StaleFence { .. })));
/// assert_eq!(index.into_inner(), ["new"]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Default)]
pub struct Fenced<T>(Mutex<State<T>>);

#[derive(Debug, Default)]
struct State<T> {
    highest: Option<Fence>,
    value: T,
}

impl<T> Fenced<T> {
    /// Wraps a value that has seen no fence yet.
    pub const fn new(value: T) -> Self {
        Self(Mutex::new(State {
            highest: None,
            value,
        }))
    }

    /// Records `fence` and runs `write`, as one step. The same fence may write many times.
    ///
    /// # Errors
    ///
    /// [`LockError::StaleFence`], without running `write`, if a higher fence has written before.
    pub fn write<R>(&self, fence: Fence, write: impl FnOnce(&mut T) -> R) -> Result<R> {
        let mut state = self.state();
        if let Some(highest) = state.highest.filter(|highest| fence < *highest) {
            return Err(LockError::StaleFence {
                resource: None,
                fence,
                highest,
            });
        }
        state.highest = Some(fence);
        Ok(write(&mut state.value))
    }

    /// Runs `read` on the value. Reading needs no fence.
    pub fn read<R>(&self, read: impl FnOnce(&T) -> R) -> R {
        read(&self.state().value)
    }

    /// The highest fence that has written.
    pub fn highest(&self) -> Option<Fence> {
        self.state().highest
    }

    /// Unwraps the value.
    pub fn into_inner(self) -> T {
        let state = self.0.into_inner().unwrap_or_else(PoisonError::into_inner);
        state.value
    }

    fn state(&self) -> MutexGuard<'_, State<T>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
