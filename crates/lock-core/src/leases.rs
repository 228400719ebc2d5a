use std::{iter::once, sync::Arc};

use crate::{Lease, LockError, Result, run::run_checked};

/// One lease or several: any [`Lease`], a [`LeaseSet`](crate::LeaseSet), or an `Arc` of either.
pub trait Leases: Sync {
    /// Each lease. Those of a set come in the order of their names.
    fn leases(&self) -> impl Iterator<Item = &dyn Lease> + Send;

    /// Runs `work` under the leases, and then releases them. `Ok` means that every lock was held
    /// throughout.
    ///
    /// The leases are renewed whenever the work awaits. The work is dropped the moment one is
    /// lost, and does not start if one is already over. The future is `Send` if the work is.
    ///
    /// ```
    /// # use lock_core::{Fenced, Lease, Leases, LockError, LockerExt};
    /// # use std::time::Duration;
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), LockError> {
    /// # let locks = lock_local::LocalLocker::new(Duration::from_secs(30))?;
    /// let stock = Fenced::new(5);
    /// let lease = locks.acquire_timeout("stock", Duration::from_secs(1)).await?;
    /// let left = lease.run(async {
    ///     let left = stock.read(lease.fence(), |stock| *stock)? - 1;
    ///     stock.write(lease.fence(), |stock| *stock = left)?;
    ///     Ok::<_, LockError>(left)
    /// }).await?;
    /// assert_eq!(left, 4);
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// An `async` block that uses `?` must name its error type, as `Ok::<_, LockError>` does here.
    /// Without that the compiler says "type annotations needed" (E0282 or E0283).
    ///
    /// # Errors
    ///
    /// The work's error, even if a release fails too, which is then logged. Otherwise
    /// [`LockError::NotHeld`] if a lease was over before the work was, or those of
    /// [`Lease::release`].
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops the work and stops the renewal. The leases stay with their owner,
    /// and are released when that drops them.
    fn run<T, E, W>(&self, work: W) -> impl Future<Output = Result<T, E>>
    where
        W: Future<Output = Result<T, E>>,
        E: From<LockError>,
    {
        run_checked(self.leases().collect(), work)
    }
}

impl<L: Lease> Leases for L {
    fn leases(&self) -> impl Iterator<Item = &dyn Lease> + Send {
        once(self as &dyn Lease)
    }
}

impl Leases for dyn Lease + '_ {
    fn leases(&self) -> impl Iterator<Item = &dyn Lease> + Send {
        once(self as &dyn Lease)
    }
}

impl<L: Leases + Send + ?Sized> Leases for Arc<L> {
    fn leases(&self) -> impl Iterator<Item = &dyn Lease> + Send {
        (**self).leases()
    }
}
