use std::{future::pending, sync::Arc};

use futures_util::{
    StreamExt,
    future::{join_all, poll_immediate},
    stream::FuturesUnordered,
};

use crate::{Fence, Lease, LockError, Locker, Result, backend::check_name, renew::until_lost};

/// Leases on several names, from [`acquire_all`](crate::LockerExt::acquire_all). Dropping the set
/// releases them all. Its futures are as cancel safe as those of a [`Lease`].
#[derive(Debug)]
#[must_use = "dropping a lease set releases its locks"]
pub struct LeaseSet {
    /// Sorted by name.
    leases: Vec<Arc<Box<dyn Lease>>>,
}

impl LeaseSet {
    pub(crate) async fn acquire<L: Locker + ?Sized>(
        locker: &L,
        mut names: Vec<impl AsRef<str>>,
    ) -> Result<Self> {
        names
            .iter()
            .try_for_each(|name| check_name(name.as_ref()))?;
        names.sort_unstable_by(|a, b| a.as_ref().cmp(b.as_ref()));
        names.dedup_by(|a, b| a.as_ref() == b.as_ref());

        let mut leases: Vec<Arc<Box<dyn Lease>>> = Vec::with_capacity(names.len());
        let mut renewals = FuturesUnordered::new();
        for name in &names {
            let mut acquire = locker.acquire(name.as_ref());
            let lease = match poll_immediate(&mut acquire).await {
                Some(lease) => lease,
                // Renewal starts only once there is a wait to outlast.
                None => {
                    for lease in leases.iter().skip(renewals.len()).cloned() {
                        renewals.push(async move { until_lost(&**lease).await });
                    }
                    tokio::select! {
                        biased;
                        lease = acquire => lease,
                        Some(loss) = renewals.next() => Err(loss),
                    }
                }
            };
            leases.push(Arc::new(lease?));
        }
        drop(renewals);

        // The last lease is fresh. The others must prove that they are still held.
        if let Some((_, earlier)) = leases.split_last() {
            first_error(earlier.iter().map(|lease| lease.extend())).await?;
        }
        Ok(Self { leases })
    }

    /// The fence of `name`, if it is in the set.
    pub fn fence(&self, name: &str) -> Option<Fence> {
        let found = self.leases.binary_search_by(|lease| lease.name().cmp(name));
        Some(self.leases.get(found.ok()?)?.fence())
    }

    /// The leases, in the order of their names.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &dyn Lease> {
        self.leases.iter().map(|lease| &***lease)
    }

    /// The number of distinct names.
    pub fn len(&self) -> usize {
        self.leases.len()
    }

    /// Whether the set has no names.
    pub fn is_empty(&self) -> bool {
        self.leases.is_empty()
    }

    /// Extends every lease.
    ///
    /// # Errors
    ///
    /// The first error of [`Lease::extend`]. The other leases are still extended.
    pub async fn extend(&self) -> Result<()> {
        first_error(self.iter().map(Lease::extend)).await
    }

    /// Releases every lease.
    ///
    /// # Errors
    ///
    /// The first error of [`Lease::release`]. The other leases are still released.
    pub async fn release(&self) -> Result<()> {
        first_error(self.iter().map(Lease::release)).await
    }

    /// Resolves once any lease is over, and so never for an empty set.
    pub async fn lost(&self) -> LockError {
        let mut losses: FuturesUnordered<_> = self.iter().map(Lease::lost).collect();
        match losses.next().await {
            Some(loss) => loss,
            None => pending().await,
        }
    }
}

/// Runs all of `steps` together, so that a backend can batch them.
fn first_error<F: Future<Output = Result<()>> + Unpin>(
    steps: impl Iterator<Item = F>,
) -> impl Future<Output = Result<()>> {
    let steps = join_all(steps);
    async { steps.await.into_iter().collect() }
}
