use crate::{
    Fence, Lease, Leases, LockError, Locker, Result,
    backend::check_name,
    gather::{SharedLease, gather},
    together::Together,
};

/// Leases on several names, from [`acquire_all`](crate::LockerExt::acquire_all). Dropping the set
/// releases them all, and [`Leases::run`] runs work under it. Its futures are as cancel safe as those
/// of a [`Lease`].
#[derive(Debug)]
#[must_use = "dropping a lease set releases its locks"]
pub struct LeaseSet {
    /// Sorted by name.
    leases: Vec<SharedLease>,
}

impl LeaseSet {
    pub(crate) async fn acquire<L: Locker + ?Sized>(
        locker: &L,
        names: Vec<impl AsRef<str>>,
    ) -> Result<Self> {
        let mut names: Vec<&str> = names.iter().map(AsRef::as_ref).collect();
        names.iter().copied().try_for_each(check_name)?;
        names.sort_unstable();
        names.dedup();
        let leases = gather(locker, &names).await?;
        let set = Self { leases };
        // Any of several can have aged, or been lost, while another was being taken.
        if set.len() > 1 {
            set.extend().await?;
        }
        Ok(set)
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
        let extends = Together::from_iter(self.iter().map(Lease::extend));
        extends.finish().await
    }

    /// Releases every lease.
    ///
    /// # Errors
    ///
    /// The first error of [`Lease::release`]. The other leases are still released.
    pub async fn release(&self) -> Result<()> {
        let releases = Together::from_iter(self.iter().map(Lease::release));
        releases.finish().await
    }

    /// Resolves once any lease is over, and so never for an empty set.
    pub async fn lost(&self) -> LockError {
        let mut losses = Together::from_iter(self.iter().map(Lease::lost));
        losses.first().await
    }
}

impl Leases for LeaseSet {
    fn leases(&self) -> impl Iterator<Item = &dyn Lease> + Send {
        self.iter()
    }
}
