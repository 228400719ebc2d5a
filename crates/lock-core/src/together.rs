//! Driving one future for each of many leases, in linear time.

use std::future::pending;

use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::task::coop::{Unconstrained, consume_budget, unconstrained};

use crate::Result;

/// Futures that run together, so that a backend can batch them.
///
/// Each is exempt from tokio's budget. Once that is spent, every tokio resource answers `Pending`
/// and asks for another poll, so a bare `FuturesUnordered` polls all of its futures for each
/// hundred or so that finish.
pub(crate) struct Together<F>(FuturesUnordered<Unconstrained<F>>);

impl<F: Future> Together<F> {
    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn push(&mut self, future: F) {
        self.0.push(unconstrained(future));
    }

    /// The output of the next to finish, or `None` if none is left. Cancel safe.
    pub(crate) async fn next(&mut self) -> Option<F::Output> {
        consume_budget().await;
        self.0.next().await
    }

    /// The output of the first to finish, and so never for none. Cancel safe.
    pub(crate) async fn first(&mut self) -> F::Output {
        match self.0.next().await {
            Some(output) => output,
            None => pending().await,
        }
    }
}

impl<F> Default for Together<F> {
    fn default() -> Self {
        Self(FuturesUnordered::new())
    }
}

impl<F: Future> FromIterator<F> for Together<F> {
    fn from_iter<I: IntoIterator<Item = F>>(futures: I) -> Self {
        Self(futures.into_iter().map(unconstrained).collect())
    }
}

impl<F: Future<Output = Result<()>>> Together<F> {
    /// Runs all to their end, and gives the first error.
    pub(crate) async fn finish(mut self) -> Result<()> {
        let mut outcome = Ok(());
        while let Some(next) = self.next().await {
            outcome = outcome.and(next);
        }
        outcome
    }
}
