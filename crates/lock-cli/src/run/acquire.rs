//! Waiting for the lock, as the flags say.

use std::{future::pending, process, time::Duration};

use fenced_lock::{Holder, Lease, Result};
use tokio::time::{sleep, timeout};

use super::signals::Signals;
use crate::{backend::Backend, say::say};

const EXPLAIN_AFTER: Duration = Duration::from_secs(1);

pub(super) struct Request<'a> {
    pub(super) backend: &'a Backend,
    pub(super) signals: &'a Signals,
    pub(super) shared: bool,
    pub(super) patience: Option<Duration>,
}

impl Request<'_> {
    /// Gives `None` if the lock stayed busy.
    pub(super) async fn acquire(&self, name: &str) -> Result<Option<Box<dyn Lease>>> {
        self.signals.obeying(self.acquire_in_time(name)).await
    }

    async fn acquire_in_time(&self, name: &str) -> Result<Option<Box<dyn Lease>>> {
        let Some(patience) = self.patience else {
            return self.wait(name).await.map(Some);
        };
        // A free lock is not busy, even if the backend takes longer than the patience to say so.
        let tried = match self.backend.shared.as_ref().filter(|_| self.shared) {
            Some(locks) => locks.try_acquire_shared(name).await?,
            None => self.backend.locks.try_acquire(name).await?,
        };
        if tried.is_some() || patience.is_zero() {
            return Ok(tried);
        }
        timeout(patience, self.wait(name)).await.ok().transpose()
    }

    async fn wait(&self, name: &str) -> Result<Box<dyn Lease>> {
        let granted = match self.backend.shared.as_ref().filter(|_| self.shared) {
            Some(locks) => locks.acquire_shared(name),
            None => self.backend.locks.acquire(name),
        };
        let explained = async {
            if self.patience.is_none_or(|wait| wait > EXPLAIN_AFTER) {
                self.explain(name).await;
            }
            pending().await
        };
        tokio::select! {
            biased;
            granted = granted => granted,
            never = explained => never,
        }
    }

    /// Says whom we wait for, once there is somebody: a free lock can be slow to come too.
    async fn explain(&self, name: &str) {
        // A lock file is ours before the grant is on the disk.
        let is_us = |holder: &Holder| holder.host.is_none() && holder.pid == Some(process::id());
        let whom = loop {
            sleep(EXPLAIN_AFTER).await;
            match self.backend.inspect.holders(name).await {
                Ok(holders) if holders.is_empty() || holders.iter().any(is_us) => {}
                Ok(holders) => {
                    let holders: Vec<_> = holders.iter().map(Holder::to_string).collect();
                    break format!("which is held: {}", holders.join("; "));
                }
                Err(error) => break format!("whose holder is unknown: {error}"),
            }
        };
        say(format_args!("waiting for lock {name:?}, {whom}"));
    }
}
