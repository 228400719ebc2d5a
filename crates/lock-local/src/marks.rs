//! The marks of periodic jobs, which last as long as their locker.

use std::{
    collections::HashMap,
    sync::{Mutex, PoisonError},
};

use lock_core::{Fenced, Lease, Mark, Result};

#[derive(Default)]
pub(crate) struct Marks(Mutex<HashMap<String, Fenced<Option<Mark>>>>);

impl Marks {
    pub(crate) fn read(&self, lease: &dyn Lease) -> Result<Option<Mark>> {
        let fence = lease.fence();
        self.with(lease.name(), |stored| stored.read(fence, |mark| *mark))
    }

    pub(crate) fn raise(&self, lease: &dyn Lease, mark: Mark) -> Result<()> {
        let fence = lease.fence();
        let raise = |stored: &mut Option<Mark>| *stored = Some(mark).max(*stored);
        self.with(lease.name(), |stored| stored.write(fence, raise))
    }

    fn with<R>(&self, name: &str, access: impl FnOnce(&Fenced<Option<Mark>>) -> R) -> R {
        let mut marks = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let mark = marks.entry(name.to_owned());
        access(mark.or_insert_with(|| Fenced::new(None)))
    }
}
