//! At most n holders, from the exclusive locks of any locker.
//!
//! 1. A permit is the lock on one of n slots. That alone bounds the holders: the two other locks
//!    only keep the order, so losing one of those is no error.
//! 2. Waiters line up for the lock `queue`. Only its holder watches the slots.
//! 3. Every caller first takes the lock `entry`, under which it sees whether anyone waits, and takes
//!    a free slot or joins the queue. Nobody waits while holding it. Without it, callers that came
//!    together would take each other for waiters, and tries would fail beside free slots.
//! 4. A process can be stopped while it holds either lock. So the oldest waiter of each `Permits`
//!    takes a slot out of turn once that has stayed free for a while.

mod permit;
mod slots;

use std::{fmt, future::pending, sync::Arc, time::Duration};

use futures_util::future::join;
use tokio::sync::Mutex;

pub use permit::Permit;
use slots::{Slot, Slots, give_back, if_room};

use crate::{
    Lease, LockError, Locker, LockerExt, MAX_NAME_BYTES, Result, backend::check_name,
    renew::until_lost,
};

/// The longest name: it leaves room for the prefix of the locks' own names.
const MAX_PERMITS_NAME_BYTES: usize = MAX_NAME_BYTES - 32;

/// How long a try waits for the callers that came just before it.
const ENTRY_PATIENCE: Duration = Duration::from_secs(2);

/// A semaphore with the reach of its locker: at most `count` [`Permit`]s of one name are held at once.
///
/// Waiters are served in order. A permit is a [`Lease`] on one of `count` slots, so it is renewed,
/// lost and fenced as any other, and a holder that crashes frees its slot. Clones share their state.
///
/// ```
/// # use std::sync::Arc;
/// # use lock_core::{Lease, Permits};
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> lock_core::Result<()> {
/// # let locker = Arc::new(lock_local::LocalLocker::without_expiry());
/// let exports = Permits::new(locker, "exports", 2)?;
/// let (first, second) = (exports.acquire().await?, exports.acquire().await?);
/// assert!(exports.try_acquire().await?.is_none());
/// first.release().await?;
/// assert_eq!(exports.acquire().await?.slot(), first.slot());
/// # Ok(())
/// # }
/// ```
///
/// # Cancel safety
///
/// Both futures can be dropped at any point. They leave no slot or place in the queue behind. They
/// use tokio's timers when they have to wait.
#[derive(Clone)]
pub struct Permits(Arc<Shared>);

struct Shared {
    slots: Arc<Slots>,
    entry: String,
    queue: String,
    /// Held by the oldest waiter that is not at the head of the queue.
    oldest: Mutex<()>,
}

impl Permits {
    /// The most permits that one name can have.
    pub const MAX: usize = 1024;

    /// The permits called `name`, on `locker`. This takes no lock and stores nothing, so give all who
    /// share the name the same `count`: while they differ, the highest is the bound.
    ///
    /// The locks behind it have names that start with `fenced-lock/permits/`, and so a plain lock on
    /// `name` is unrelated.
    ///
    /// # Errors
    ///
    /// [`LockError::NameRejected`] as for any name. [`LockError::Misconfigured`] if `name` has more
    /// than 4,064 bytes, or `count` is zero or above [`MAX`](Self::MAX).
    pub fn new(locker: Arc<dyn Locker>, name: &str, count: usize) -> Result<Self> {
        check_name(name)?;
        if name.len() > MAX_PERMITS_NAME_BYTES {
            let cause = format!("the name of permits has at most {MAX_PERMITS_NAME_BYTES} bytes");
            return Err(LockError::misconfigured(
                "a name of length",
                name.len(),
                cause,
            ));
        }
        if !(1..=Self::MAX).contains(&count) {
            let cause = format!("there must be 1 to {} permits", Self::MAX);
            return Err(LockError::misconfigured("count", count, cause));
        }
        let slots = Arc::new(Slots::new(locker, name, count));
        Ok(Self(Arc::new(Shared {
            entry: slots.lock_name("entry"),
            queue: slots.lock_name("queue"),
            slots,
            oldest: Mutex::new(()),
        })))
    }

    /// Waits for a permit, behind those who were already waiting.
    ///
    /// # Errors
    ///
    /// Those of [`Locker::acquire`].
    pub async fn acquire(&self) -> Result<Permit> {
        let Shared { slots, oldest, .. } = &*self.0;
        let out_of_turn = async {
            let _oldest = oldest.lock().await;
            slots.take_neglected().await
        };
        let slot = tokio::select! {
            biased;
            arrival = self.arrive() => match arrival? {
                Arrival::Served(slot) => slot,
                Arrival::AtHead(head) => return self.wait_at_head(head).await,
            },
            slot = out_of_turn => slot?,
        };
        Ok(Permit::new(slots, slot))
    }

    /// Takes a permit if one is free and nobody waits, else gives `None`.
    ///
    /// Calls that come together are answered one after another. One that has been kept two seconds
    /// by those before it gives `None`.
    ///
    /// # Errors
    ///
    /// Those of [`Locker::try_acquire`].
    pub async fn try_acquire(&self) -> Result<Option<Permit>> {
        let Some(entry) = self.enter_soon().await? else {
            return Ok(None);
        };
        let slot = match self.locker().try_acquire(&self.0.queue).await {
            Ok(Some(head)) => {
                let slot = self.0.slots.try_any().await;
                give_back(&*head).await;
                slot
            }
            waiters_or_failure => waiters_or_failure.map(|_| None),
        };
        give_back(&*entry).await;
        Ok(slot?.map(|slot| Permit::new(&self.0.slots, slot)))
    }

    async fn enter_soon(&self) -> Result<Option<Box<dyn Lease>>> {
        let (locker, entry) = (self.locker(), &self.0.entry);
        // A try first, since only that reports a full locker at once.
        if let Some(entry) = locker.try_acquire(entry).await? {
            return Ok(Some(entry));
        }
        match locker.acquire_timeout(entry, ENTRY_PATIENCE).await {
            // And a try last, since only that tells a busy lock from a silent backend.
            Err(LockError::TimedOut { .. }) => locker.try_acquire(entry).await,
            entry => entry.map(Some),
        }
    }

    /// Takes a slot if that needs no wait, and else waits for the head of the queue.
    async fn arrive(&self) -> Result<Arrival> {
        let entry = self.locker().acquire(&self.0.entry).await?;
        if let Some(head) = if_room(self.locker().try_acquire(&self.0.queue).await)? {
            let Some(slot) = if_room(self.0.slots.try_any().await)? else {
                give_back(&*entry).await;
                return Ok(Arrival::AtHead(head));
            };
            give_back(&*head).await;
            give_back(&*entry).await;
            return Ok(Arrival::Served(slot));
        }
        // `join` polls in order, so this caller has its place before the next one enters.
        let (head, ()) = join(self.locker().acquire(&self.0.queue), give_back(&*entry)).await;
        head.map(Arrival::AtHead)
    }

    async fn wait_at_head(&self, head: Box<dyn Lease>) -> Result<Permit> {
        let renew = async {
            until_lost(&*head).await;
            pending().await
        };
        let slot = tokio::select! {
            biased;
            slot = self.0.slots.take_any() => slot?,
            never = renew => never,
        };
        give_back(&*head).await;
        Ok(Permit::new(&self.0.slots, slot))
    }

    fn locker(&self) -> &dyn Locker {
        &*self.0.slots.locker
    }
}

enum Arrival {
    Served(Slot),
    /// With the lock `queue`.
    AtHead(Box<dyn Lease>),
}

impl fmt::Debug for Permits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Permits")
            .field("name", &self.0.slots.name)
            .field("count", &self.0.slots.count)
            .finish()
    }
}
