//! A bounded amount that requests share: places for handlers, or bytes of memory.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

/// Unlike a semaphore it has no queue, so neither taking nor giving back locks a mutex.
#[derive(Clone)]
pub(crate) struct Budget {
    limit: usize,
    used: Arc<AtomicUsize>,
}

/// A part of a [`Budget`]. Dropping it gives that back.
pub(crate) struct Share {
    budget: Budget,
    amount: usize,
}

impl Budget {
    pub(crate) fn new(limit: usize) -> Self {
        let used = Arc::default();
        Self { limit, used }
    }

    pub(crate) fn limit(&self) -> usize {
        self.limit
    }

    pub(crate) fn take(&self, amount: usize) -> Option<Share> {
        let mut used = self.used.load(SeqCst);
        loop {
            let more = used.checked_add(amount).filter(|sum| *sum <= self.limit)?;
            match self.used.compare_exchange_weak(used, more, SeqCst, SeqCst) {
                Ok(_) => break,
                Err(changed) => used = changed,
            }
        }
        let budget = self.clone();
        Some(Share { budget, amount })
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.budget.used.fetch_sub(self.amount, SeqCst);
    }
}
