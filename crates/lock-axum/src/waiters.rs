//! What the waiting requests of each name take up, so that one name cannot take everything.

use std::{
    collections::{HashMap, hash_map::Entry},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

/// A name is listed only while a request waits for it. Clones share the list.
#[derive(Clone)]
pub(crate) struct Waiters {
    /// For each name.
    limit: usize,
    names: Arc<Mutex<HashMap<Box<str>, Usage>>>,
}

#[derive(Default)]
struct Usage {
    requests: usize,
    bytes: usize,
}

/// One waiting request. Dropping it takes the request and its bytes off the list.
pub(crate) struct Waiter<'a> {
    waiters: &'a Waiters,
    name: &'a str,
    bytes: usize,
}

impl Waiters {
    pub(crate) fn new(limit: usize) -> Self {
        let names = Arc::default();
        Self { limit, names }
    }

    pub(crate) fn limit(&self) -> usize {
        self.limit
    }

    /// Gives `None` if `name` has all the waiters that it may.
    pub(crate) fn join<'a>(&'a self, name: &'a str) -> Option<Waiter<'a>> {
        let mut names = self.names();
        let usage = names.entry(name.into());
        let requests = match &usage {
            Entry::Occupied(usage) => usage.get().requests,
            Entry::Vacant(_) => 0,
        };
        (requests < self.limit).then(|| {
            usage.or_default().requests += 1;
            Waiter {
                waiters: self,
                name,
                bytes: 0,
            }
        })
    }

    fn names(&self) -> MutexGuard<'_, HashMap<Box<str>, Usage>> {
        self.names.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Waiter<'_> {
    /// Counts `bytes` more, unless the waiters of its name would then have over `limit`.
    pub(crate) fn reserve(&mut self, bytes: usize, limit: usize) -> Option<()> {
        let mut names = self.waiters.names();
        let usage = names.get_mut(self.name)?;
        usage.bytes = usage.bytes.checked_add(bytes).filter(|sum| *sum <= limit)?;
        self.bytes += bytes;
        Some(())
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        let mut names = self.waiters.names();
        if let Some(usage) = names.get_mut(self.name) {
            usage.requests -= 1;
            usage.bytes -= self.bytes;
            if usage.requests == 0 {
                names.remove(self.name);
            }
        }
    }
}
