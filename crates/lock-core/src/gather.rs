//! Taking many names without a deadlock, on names or on a locker's room.
//!
//! 1. Names are taken in sorted order, so that waits for names form no cycle.
//! 2. A set that finds its locker full drops all that it has, since sets that each held some room
//!    and waited for more would block each other. It then asks for all of its names at once, which
//!    puts them side by side in the locker's queue for room.
//! 3. That suspends both rules, so it lasts only while the names keep coming. If they stop and the
//!    locker is still full, the set pauses for a random time, holding nothing and queued nowhere.
//!    Sets that share names would otherwise keep taking the room that each other's names need.
//! 4. Names that stop in order may just be waiting for slow holders' room, so the set is then more
//!    patient the next time, and cannot starve.

use std::{mem::take, pin::pin, sync::Arc, time::Duration};

use futures_util::future::{BoxFuture, join_all, poll_immediate};
use tokio::time::{sleep, timeout};

use crate::{
    Lease, LockError, Locker, Result, backend::FOREVER, renew::until_lost, together::Together,
};

/// Shared with its renewal while a set is being gathered.
pub(crate) type SharedLease = Arc<Box<dyn Lease>>;

/// The most names that are tried at once.
const WINDOW: usize = 64;

/// How long a set that has some of its room first waits for more.
const PATIENCE: Duration = Duration::from_millis(10);

/// By how much patience and pauses grow.
const GROWTH: u32 = 4;

/// Takes `names`, which are sorted and distinct, and gives their leases in that order.
pub(crate) async fn gather<L: Locker + ?Sized>(
    locker: &L,
    names: &[&str],
) -> Result<Vec<SharedLease>> {
    let mut gathered = Gathered::default();
    let (mut patience, mut longest_pause, mut pause) = (PATIENCE, PATIENCE, None);
    while let Some(full) = gathered.take_in_order(locker, names).await? {
        refuse_oversized(names.len(), &full)?;
        drop(take(&mut gathered));
        if let Some(pause) = pause.take() {
            sleep(pause).await;
            continue;
        }
        let mut leases = take_at_once(locker, names, patience).await?;
        let pairs = leases.iter().zip(names);
        let in_order = pairs
            .take_while(|(lease, name)| lease.name() == **name)
            .count();
        patience = if in_order == leases.len() {
            FOREVER.min(patience * GROWTH)
        } else {
            PATIENCE
        };
        pause = Some(longest_pause.mul_f64(fastrand::f64()));
        longest_pause = FOREVER.min(longest_pause * GROWTH);
        leases.truncate(in_order);
        gathered.leases = leases;
    }
    Ok(gathered.leases)
}

fn refuse_oversized(count: usize, full: &LockError) -> Result<()> {
    match full {
        LockError::AtCapacity {
            name,
            limit,
            source,
            ..
        } if count > *limit => {
            let cause = source
                .clone()
                .context(format_args!("the set has {count} names"));
            Err(LockError::at_capacity(name, *limit, cause.permanent()))
        }
        _ => Ok(()),
    }
}

/// Asks for all `names` at once, and gives their leases in order. If some come and then none does
/// for `patience`, it gives only those.
async fn take_at_once<L: Locker + ?Sized>(
    locker: &L,
    names: &[&str],
    patience: Duration,
) -> Result<Vec<SharedLease>> {
    let (mut arrived, mut waits) = (Gathered::default(), Together::default());
    for name in names {
        waits.push(locker.acquire(name));
    }
    let mut next = waits.next().await;
    while let Some(lease) = next {
        arrived.leases.push(Arc::new(lease?));
        let more = arrived.outlast(timeout(patience, waits.next())).await?;
        next = more.unwrap_or(None);
    }
    let mut leases = arrived.leases;
    leases.sort_unstable_by(|a, b| a.name().cmp(b.name()));
    Ok(leases)
}

/// The leases that a set has so far.
#[derive(Default)]
struct Gathered {
    leases: Vec<SharedLease>,
    renewals: Together<BoxFuture<'static, LockError>>,
}

impl Gathered {
    /// Takes the rest of `names`, or stops at a full locker and gives its refusal.
    async fn take_in_order<L: Locker + ?Sized>(
        &mut self,
        locker: &L,
        names: &[&str],
    ) -> Result<Option<LockError>> {
        let mut window = WINDOW;
        while let Some((next, rest)) = names[self.leases.len()..].split_first() {
            let lease = tokio::select! {
                biased;
                lease = self.outlast(locker.acquire(next)) => lease??,
                // Only a try tells whether that wait is for room.
                Some(tried) = try_for_room(locker, next) => match tried {
                    Ok(lease) => lease,
                    Err(full) => return Ok(Some(full)),
                },
            };
            self.leases.push(Arc::new(lease));
            // The next few are tried together, so that a backend can batch them. Any that are won
            // beyond a miss are dropped, since waiting while holding those could deadlock.
            let tries = rest.iter().take(window);
            let tries: Vec<_> = tries.map(|name| locker.try_acquire(name)).collect();
            let before = self.leases.len();
            for tried in self.outlast(join_all(tries)).await? {
                match tried {
                    Ok(Some(lease)) => self.leases.push(Arc::new(lease)),
                    Ok(None) => break,
                    Err(full @ LockError::AtCapacity { .. }) => return Ok(Some(full)),
                    Err(error) => return Err(error),
                }
            }
            // Narrower after a miss, so that the wasted tries stay in proportion.
            window = WINDOW.min(2 * (self.leases.len() - before) + 1);
        }
        Ok(None)
    }

    /// Renews the leases during `step`, if that has to wait, and fails if one is lost.
    async fn outlast<T>(&mut self, step: impl Future<Output = T>) -> Result<T> {
        let mut step = pin!(step);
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
            loss = self.renewals.first() => Err(loss),
        }
    }
}

/// Tries a name that is also being waited for, and gives only a lease or a full locker's refusal.
async fn try_for_room<L: Locker + ?Sized>(
    locker: &L,
    name: &str,
) -> Option<Result<Box<dyn Lease>>> {
    let tried = locker.try_acquire(name).await.transpose();
    tried.filter(|tried| matches!(tried, Ok(_) | Err(LockError::AtCapacity { .. })))
}
