use std::{pin::pin, time::Duration};

use futures_util::future::poll_immediate;

use crate::{
    Fence, Lease, LeaseSet, LockError, Locker, Result,
    backend::{FOREVER, HELPERS},
    lead::lead,
    run::run_under,
};

/// Conveniences for every [`Locker`], `dyn Locker` included.
///
/// # Cancel safety
///
/// Every future can be dropped at any point, and then holds nothing. Dropping work does not stop
/// a write or a query that it had already started; only a checked [`Fence`] does.
pub trait LockerExt: Locker {
    /// Waits at most `wait` for `name`. Zero means one try, which takes as long as the backend
    /// needs to answer.
    ///
    /// # Errors
    ///
    /// [`LockError::TimedOut`], or those of [`Locker::acquire`].
    fn acquire_timeout(
        &self,
        name: &str,
        wait: Duration,
    ) -> impl Future<Output = Result<Box<dyn Lease>>> + Send {
        async move {
            let timed_out = || HELPERS.counted(LockError::timed_out(name, wait));
            if wait.is_zero() {
                return self.try_acquire(name).await?.ok_or_else(timed_out);
            }
            let mut acquire = pin!(self.acquire(name));
            // A lock that is granted at once needs no timer.
            if let Some(lease) = poll_immediate(&mut acquire).await {
                return lease;
            }
            let lease = tokio::time::timeout(wait.min(FOREVER), acquire).await;
            lease.map_err(|_| timed_out())?
        }
    }

    /// Takes all of `names`, or none. They are sorted and deduplicated, so that two such calls
    /// cannot deadlock, and free ones are taken in batches. Earlier leases are renewed while later
    /// ones are awaited, and each lease comes back with a full lifetime. On a locker that is full,
    /// the set lets go of what it has and waits its turn for room.
    ///
    /// # Errors
    ///
    /// [`LockError::NotHeld`] if an earlier lease is lost meanwhile, or those of
    /// [`Locker::acquire`]. A bad name is refused before any lock is taken. More names than the
    /// locker can hold give [`LockError::AtCapacity`], without a wait for room.
    fn acquire_all(
        &self,
        names: impl IntoIterator<Item: AsRef<str> + Send + Sync>,
    ) -> impl Future<Output = Result<LeaseSet>> + Send {
        LeaseSet::acquire(self, names.into_iter().collect())
    }

    /// Waits for `name`, runs `work` with the fence, and releases on every path.
    ///
    /// The lease is renewed whenever the work awaits, and the work is dropped the moment the lease
    /// is lost. `Ok` means that the lock was held throughout. This is [`Locker::acquire`] and then
    /// [`Leases::run`](crate::Leases::run).
    ///
    /// ```
    /// # use lock_core::{Fenced, LockError, LockerExt};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), LockError> {
    /// # let locks = lock_local::LocalLocker::new(std::time::Duration::from_secs(30))?;
    /// let stock = Fenced::new(5);
    /// let left = locks.with_lock("stock", async |fence| {
    ///     let left = stock.read(fence, |stock| *stock)? - 1;
    ///     stock.write(fence, |stock| *stock = left)?;
    ///     Ok::<_, LockError>(left)
    /// }).await?;
    /// assert_eq!(left, 4);
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// Work that uses `?` must name its error type, as `Ok::<_, LockError>` does here. Without that
    /// the compiler says "type annotations needed" (E0282 or E0283).
    ///
    /// # Errors
    ///
    /// The work's error, even if the release fails too, which is then logged. Otherwise
    /// [`LockError::NotHeld`] if the lease was lost, or those of [`Locker::acquire`] and
    /// [`Lease::release`].
    fn with_lock<T, E, F, W>(
        &self,
        name: &str,
        work: F,
    ) -> impl Future<Output = Result<T, E>> + Send
    where
        F: FnOnce(Fence) -> W + Send,
        W: Future<Output = Result<T, E>> + Send,
        T: Send,
        E: From<LockError> + Send,
    {
        async move {
            let lease = self.acquire(name).await?;
            run_under(&[&*lease], work(lease.fence())).await
        }
    }

    /// As [`with_lock`](Self::with_lock), but gives `None` without running `work` if `name` is
    /// held elsewhere.
    ///
    /// # Errors
    ///
    /// As [`with_lock`](Self::with_lock).
    fn try_with_lock<T, E, F, W>(
        &self,
        name: &str,
        work: F,
    ) -> impl Future<Output = Result<Option<T>, E>> + Send
    where
        F: FnOnce(Fence) -> W + Send,
        W: Future<Output = Result<T, E>> + Send,
        T: Send,
        E: From<LockError> + Send,
    {
        async move {
            let Some(lease) = self.try_acquire(name).await? else {
                return Ok(None);
            };
            run_under(&[&*lease], work(lease.fence())).await.map(Some)
        }
    }

    /// Waits to be the one holder of `name`, and runs `work` as the leader until it returns.
    ///
    /// If the lock is lost, the work is dropped, and is called anew with a higher fence once this
    /// caller leads again. After a loss or a [transient](LockError::is_transient) failure it pauses
    /// before it stands again: up to 20 ms at first, and up to 2 s while the trouble lasts.
    ///
    /// ```
    /// # use lock_core::{Fenced, LockError, LockerExt};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), LockError> {
    /// # let locks = lock_local::LocalLocker::without_expiry();
    /// let ticks = Fenced::new(0);
    /// locks.lead("scheduler", async |fence| {
    ///     while ticks.read(fence, |ticks| *ticks)? < 3 {
    ///         ticks.write(fence, |ticks| *ticks += 1)?;
    ///         tokio::task::yield_now().await;
    ///     }
    ///     Ok(())
    /// }).await
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// The work's error. A failure of [`Locker::acquire`] that is not transient, or
    /// [`LockError::NotHeld`] once the locker is closed. If the work succeeds but the release fails,
    /// that error, since `Ok` means that the lock was held throughout the last term.
    fn lead<T, E, F, W>(&self, name: &str, work: F) -> impl Future<Output = Result<T, E>> + Send
    where
        F: FnMut(Fence) -> W + Send,
        W: Future<Output = Result<T, E>> + Send,
        T: Send,
        E: From<LockError> + Send,
    {
        lead(self, name, work)
    }
}

impl<L: Locker + ?Sized> LockerExt for L {}
