use std::time::{Duration, SystemTime};

use crate::{Cause, Fence, LockError, Mark, MarkStore, Result, run::run_under};

/// How far into a later period another host's clock may put a mark before that is an error.
const CLOCK_SKEW: Duration = Duration::from_secs(60);

/// Periodic jobs, for every [`MarkStore`], `dyn MarkStore` included.
pub trait OncePer: MarkStore {
    /// Runs `work` under the lock `name`, unless it has already succeeded in this `period` or is
    /// running elsewhere. Gives the work's value if it ran here, and else `None`.
    ///
    /// Periods are counted from the Unix epoch on this host's clock, so an hour starts on the hour
    /// and a day at midnight UTC. A run counts for the period in which it was called, however long
    /// it takes. A call that finds its period done just as the next begins counts for the next. An
    /// error, a lost lock or a crash leaves the period open for the next call.
    ///
    /// ```
    /// # use lock_core::{LockError, OncePer};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), LockError> {
    /// # let locks = lock_local::LocalLocker::without_expiry();
    /// # let hour = std::time::Duration::MAX;
    /// let send = async |_fence| Ok::<_, LockError>("sent");
    /// assert_eq!(locks.once_per("digest", hour, send).await?, Some("sent"));
    /// assert_eq!(locks.once_per("digest", hour, send).await?, None);
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// Those of [`with_lock`](crate::LockerExt::with_lock) and of [`MarkStore`].
    /// [`LockError::Misconfigured`] if `period` is zero, or if the last run is dated more than a
    /// minute after the end of this period, which means that this clock or that run's was wrong.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops the work and frees the lock. The period stays open unless the work
    /// had succeeded.
    fn once_per<T, E, F, W>(
        &self,
        name: &str,
        period: Duration,
        work: F,
    ) -> impl Future<Output = Result<Option<T>, E>> + Send
    where
        F: FnOnce(Fence) -> W + Send,
        W: Future<Output = Result<T, E>> + Send,
        T: Send,
        E: From<LockError> + Send,
    {
        async move {
            let (period, mut work) = (Period::new(period)?, work);
            loop {
                let called = now()?;
                let Some(lease) = self.try_acquire(name).await? else {
                    return Ok(None);
                };
                let once = async {
                    if let Some(last) = self.read_mark(&*lease).await? {
                        // The clock is read again, since the backend may have taken long to answer.
                        period.check_not_ahead(name, last, now()?)?;
                        if period.number(last) >= period.number(called) {
                            return Ok::<_, E>(Attempt::AlreadyDone { last, work });
                        }
                    }
                    let value = work(lease.fence()).await?;
                    // Work that outlasted its lock has not succeeded, even if nobody took over.
                    lease.extend().await?;
                    self.raise_mark(&*lease, called).await?;
                    Ok(Attempt::Ran(value))
                };
                work = match run_under(&[&*lease], once).await? {
                    Attempt::Ran(value) => return Ok(Some(value)),
                    // A period has begun meanwhile. Its callers may have found the lock taken, and
                    // left its run to this one.
                    Attempt::AlreadyDone { last, work }
                        if period.number(last) < period.number(now()?) =>
                    {
                        work
                    }
                    Attempt::AlreadyDone { .. } => return Ok(None),
                };
            }
        }
    }
}

impl<L: MarkStore + ?Sized> OncePer for L {}

enum Attempt<T, F> {
    Ran(T),
    AlreadyDone { last: Mark, work: F },
}

/// A length of time that is not zero.
#[derive(Clone, Copy)]
struct Period(Duration);

impl Period {
    fn new(length: Duration) -> Result<Self> {
        if length.is_zero() {
            let cause = "a period must last some time";
            return Err(LockError::misconfigured("period", length, cause));
        }
        Ok(Self(length))
    }

    /// How many whole periods lie between the epoch and `mark`.
    fn number(self, mark: Mark) -> u128 {
        since_epoch(mark).as_nanos() / self.0.as_nanos()
    }

    /// Refuses a mark that would silently hold the job back in periods to come.
    fn check_not_ahead(self, name: &str, last: Mark, now: Mark) -> Result<()> {
        let end = (self.number(now) + 1) * self.0.as_nanos();
        if since_epoch(last).as_nanos() <= end + CLOCK_SKEW.as_nanos() {
            return Ok(());
        }
        let ahead = (since_epoch(last) - since_epoch(now)).as_secs();
        let cause = format!(
            "its last run is dated {ahead} s in the future, so this host's clock is behind or that \
             run's was ahead; correct this clock, or else give the job a new name"
        );
        Err(LockError::misconfigured("the mark of", name, cause))
    }
}

fn since_epoch(mark: Mark) -> Duration {
    Duration::from_micros(mark.get().unsigned_abs())
}

fn now() -> Result<Mark> {
    let now = SystemTime::now();
    let since = now.duration_since(SystemTime::UNIX_EPOCH).ok();
    let mark = since.and_then(|since| Mark::new(since.as_micros().try_into().ok()?));
    let cause = || Cause::from("periods are counted from 1970");
    mark.ok_or_else(|| LockError::misconfigured("the clock at", now, cause()))
}
