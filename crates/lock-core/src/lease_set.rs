use std::{future::pending, sync::Arc};

use futures_util::{
    StreamExt,
    future::{BoxFuture, join_all, poll_immediate},
    stream::FuturesUnordered,
};

use crate::{
    Fence, Lease, Leases, LockError, Locker, Result, backend::check_name, renew::until_lost,
};

/// Leases on several names, from [`acquire_all`](crate::LockerExt::acquire_all). Dropping the set
/// releases them all. Its futures are as cancel safe as those of a [`Lease`].
#[derive(Debug)]
#[must_use = "dropping a lease set releases its locks"]
pub struct LeaseSet {
    /// Sorted by name.
    leases: Vec<Arc<Box<dyn Lease>>>,
}

/// The most names that are tried at once.
const WINDOW: usize = 64;

/// The leases that a set has so far.
#[derive(Default)]
struct Gathered {
    leases: Vec<Arc<Box<dyn Lease>>>,
    renewals: FuturesUnordered<BoxFuture<'static, LockError>>,
}

impl Gathered {
    /// Renews the leases during `step`, if that has to wait, and fails if one is lost.
    async fn outlast<T>(&mut self, mut step: impl Future<Output = T> + Unpin) -> Result<T> {
        if let Some(done) = poll_immediate(&mut step).await {
            return Ok(done);
        }
        for lease in self.leases.iter().skip(self.renewals.len()).cloned() {
            self.renewals
                .push(Box::pin(async move { until_lost(&**lease).await }));
        }
        tokio::select! {
            biased;
            done = step => Ok(done),
            Some(loss) = self.renewals.next() => Err(loss),
        }
    }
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

        let (mut gathered, mut window) = (Gathered::default(), WINDOW);
        while let Some((next, rest)) = names[gathered.leases.len()..].split_first() {
            let lease = gathered.outlast(locker.acquire(next.as_ref())).await??;
            gathered.leases.push(Arc::new(lease));
            // The next few are tried together, so that a backend can batch them. Any that are won
            // beyond a miss are dropped, since waiting while holding those could deadlock.
            let tries = rest
                .iter()
                .take(window)
                .map(|name| locker.try_acquire(name.as_ref()));
            let tries = gathered
                .outlast(join_all(tries.collect::<Vec<_>>()))
                .await?;
            let before = gathered.leases.len();
            for lease in tries.into_iter().map_while(Result::transpose) {
                gathered.leases.push(Arc::new(lease?));
            }
            // Narrower after a miss, so that the wasted tries stay in proportion.
            window = WINDOW.min(2 * (gathered.leases.len() - before) + 1);
        }
        let Gathered { leases, renewals } = gathered;
        drop(renewals);

        // Any of several can have aged, or been lost, while another was being taken.
        if leases.len() > 1 {
            first_error(leases.iter().map(|lease| lease.extend())).await?;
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

impl Leases for LeaseSet {
    fn leases(&self) -> impl Iterator<Item = &dyn Lease> + Send {
        self.iter()
    }
}

/// Runs all of `steps` together, so that a backend can batch them.
fn first_error<F: Future<Output = Result<()>> + Unpin>(
    steps: impl Iterator<Item = F>,
) -> impl Future<Output = Result<()>> {
    let steps = join_all(steps);
    async { steps.await.into_iter().collect() }
}
