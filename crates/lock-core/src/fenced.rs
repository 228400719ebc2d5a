use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::{Fence, LockError, Result, backend::HELPERS};

/// A value in memory that refuses holders that have been overtaken.
///
/// Read it with your fence, decide, and write it with the same fence. The write is refused if a
/// later holder has read or written meanwhile, so no update is lost.
///
/// ```
/// use lock_core::{Fence, Fenced, LockError};
///
/// let (old, new): (Fence, Fence) = ("1".parse()?, "2".parse()?);
/// let balance = Fenced::new(100);
/// let seen_by_old = balance.read(old, |balance| *balance)?;
/// let seen_by_new = balance.read(new, |balance| *balance)?;
///
/// let late = balance.write(old, |balance| *balance = seen_by_old - 30);
/// assert!(matches!(late, Err(LockError::StaleFence { .. })));
/// balance.write(new, |balance| *balance = seen_by_new - 50)?;
/// assert_eq!(balance.into_inner(), 50);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// Guard one `Fenced` with one lock name: fences of different names have no order. The closures
/// run under a mutex, so keep them short, and do not use the same value from inside one. A closure
/// that panics leaves the value as far as it got, and usable.
#[derive(Debug, Default)]
pub struct Fenced<T>(Mutex<State<T>>);

/// Two marks, as in timestamp ordering, so that readers never refuse each other.
#[derive(Debug, Default)]
struct State<T> {
    /// The highest fence that has read or written.
    accessed: Option<Fence>,
    /// The highest fence that has written.
    written: Option<Fence>,
    value: T,
}

impl<T> State<T> {
    /// Records an access by `fence`, unless that is below `lowest`.
    fn admit(&mut self, fence: Fence, lowest: Option<Fence>) -> Result<()> {
        let highest = self.accessed.map_or(fence, |accessed| accessed.max(fence));
        if Some(fence) < lowest {
            return Err(HELPERS.counted(LockError::StaleFence {
                resource: None,
                fence,
                highest,
            }));
        }
        self.accessed = Some(highest);
        Ok(())
    }
}

impl<T> Fenced<T> {
    /// Wraps a value that has seen no fence yet.
    pub const fn new(value: T) -> Self {
        Self(Mutex::new(State {
            accessed: None,
            written: None,
            value,
        }))
    }

    /// Records `fence` and runs `read`, as one step. From then on no lower fence can write.
    ///
    /// # Errors
    ///
    /// [`LockError::StaleFence`], without running `read`, if a higher fence has written.
    pub fn read<R>(&self, fence: Fence, read: impl FnOnce(&T) -> R) -> Result<R> {
        let state = &mut *self.state();
        state.admit(fence, state.written)?;
        Ok(read(&state.value))
    }

    /// Records `fence` and runs `write`, as one step. The same fence may write many times.
    ///
    /// # Errors
    ///
    /// [`LockError::StaleFence`], without running `write`, if a higher fence has read or written.
    pub fn write<R>(&self, fence: Fence, write: impl FnOnce(&mut T) -> R) -> Result<R> {
        let state = &mut *self.state();
        state.admit(fence, state.accessed)?;
        state.written = Some(fence);
        Ok(write(&mut state.value))
    }

    /// Runs `peek` on the value, with no fence. It is for display, never the basis of a write: an
    /// earlier holder can still change what it saw.
    pub fn peek<R>(&self, peek: impl FnOnce(&T) -> R) -> R {
        peek(&self.state().value)
    }

    /// The highest fence that has read or written.
    pub fn highest(&self) -> Option<Fence> {
        self.state().accessed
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
