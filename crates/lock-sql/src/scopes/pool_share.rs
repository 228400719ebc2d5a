//! How much of a pool its scopes may use, whichever lockers they belong to.
//!
//! A scope that waits for a name keeps its connection, and the name's holder may need one to
//! finish. So when the pool has run dry and nothing moves, the newest waiter takes its connection
//! out of the pool, which then opens another. Only when as many are out as the pool has places is
//! a waiter refused.

use std::{
    collections::BTreeSet,
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use sqlx::{Database, Pool};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::Instant,
};

use crate::{clock::Clock, room::Room, sync::lock};

const LOOK_EVERY: Duration = Duration::from_millis(100);
const LEAVE_AFTER: Duration = Duration::from_millis(250);
/// A lease's holder very likely needs the pool. Any other has a connection, or may be elsewhere.
const REFUSE_FOR_LEASE_AFTER: Duration = Duration::from_secs(2);
const REFUSE_AFTER: Duration = Duration::from_secs(15);

pub(super) struct PoolShare {
    pub(super) size: usize,
    /// One for each connection that a scope has on the server: in the pool, out of it, or
    /// abandoned and not yet gone. There are twice as many as the pool has places.
    permits: Arc<Semaphore>,
    /// How many scopes have ended, other than by being refused.
    ended: AtomicU64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    rooms: Vec<Weak<Room>>,
    /// The waiters whose connections are in the pool.
    waiters: BTreeSet<u64>,
    next_waiter: u64,
    out_of_pool: usize,
    /// The last value of `ended` that a waiter saw, and when it first did.
    seen: Option<(u64, Instant)>,
    /// The last waiter to be refused, and when.
    refused: Option<(u64, Instant)>,
}

/// A scope's right to a connection.
pub(super) struct Permit {
    share: Arc<PoolShare>,
    is_out_of_pool: bool,
    was_refused: bool,
    _permit: OwnedSemaphorePermit,
}

/// What a waiter has to do for the holders' sake.
#[derive(Clone, Copy)]
pub(super) enum MakeWay {
    LeavePool,
    GiveUp,
}

impl PoolShare {
    /// The share of `pool`, which a locker with `room` also uses from now on.
    pub(super) fn of<DB: Database>(pool: &Pool<DB>, room: &Arc<Room>) -> Arc<Self> {
        static SHARES: Mutex<Vec<(usize, Weak<PoolShare>)>> = Mutex::new(Vec::new());

        // The clones of a pool have their options in common, and each locker keeps a clone.
        let identity = std::ptr::from_ref(pool.options()).addr();
        let mut shares = lock(&SHARES);
        shares.retain(|(_, share)| share.strong_count() > 0);
        let size = pool.options().get_max_connections() as usize;
        let found = shares.iter().filter(|(pool, _)| *pool == identity);
        let found = found
            .filter_map(|(_, share)| share.upgrade())
            .find(|share| share.size == size);
        let share = found.unwrap_or_else(|| {
            let permits = size.saturating_mul(2).min(Semaphore::MAX_PERMITS);
            let share = Arc::new(Self {
                size,
                permits: Arc::new(Semaphore::new(permits)),
                ended: AtomicU64::new(0),
                state: Mutex::default(),
            });
            shares.push((identity, Arc::downgrade(&share)));
            share
        });
        let mut state = lock(&share.state);
        state.rooms.retain(|room| room.strong_count() > 0);
        state.rooms.push(Arc::downgrade(room));
        drop(state);
        share
    }

    /// `None` if none comes within `patience`.
    pub(super) async fn permit(
        self: &Arc<Self>,
        patience: Duration,
        clock: &Clock,
    ) -> Option<Permit> {
        let permits = || Arc::clone(&self.permits);
        let permit = match permits().try_acquire_owned() {
            Ok(permit) => permit,
            Err(_) => clock
                .within(patience, permits().acquire_owned())
                .await?
                .ok()?,
        };
        Some(Permit {
            share: Arc::clone(self),
            is_out_of_pool: false,
            was_refused: false,
            _permit: permit,
        })
    }

    /// Counts as a waiter in `pool`, for a name that `is_leased` here or not, and resolves if that
    /// has to make way.
    pub(super) async fn until_crowded<DB: Database>(
        &self,
        pool: &Pool<DB>,
        is_leased: bool,
        clock: &Clock,
    ) -> MakeWay {
        let patience = if is_leased {
            REFUSE_FOR_LEASE_AFTER
        } else {
            REFUSE_AFTER
        };
        let waiter = Waiter::join(self);
        loop {
            let is_dry = pool.num_idle() == 0 && pool.size() as usize >= self.size;
            if let Some(way) = self.verdict(waiter.1, is_dry, patience, clock.now()) {
                return way;
            }
            clock.sleep(LOOK_EVERY).await;
        }
    }

    fn verdict(
        &self,
        waiter: u64,
        is_dry: bool,
        patience: Duration,
        now: Instant,
    ) -> Option<MakeWay> {
        let (mut state, ended) = (lock(&self.state), self.ended.load(Relaxed));
        let mut rooms = state.rooms.iter().filter_map(Weak::upgrade);
        let has_holder = rooms.any(|room| room.is_in_use());
        state
            .seen
            .take_if(|(seen, _)| *seen != ended || !has_holder);
        let still_for = now - state.seen.get_or_insert((ended, now)).1;
        // The place of one that was refused may be on its way to the holder.
        let is_spared = |(last, at): (u64, Instant)| waiter < last && now - at < patience;
        let is_spared = state.refused.is_some_and(is_spared);
        match is_dry && state.waiters.last() == Some(&waiter) {
            true if state.out_of_pool < self.size && still_for >= LEAVE_AFTER => {
                Some(MakeWay::LeavePool)
            }
            true if still_for >= patience && !is_spared => {
                state.refused = Some((waiter, now));
                Some(MakeWay::GiveUp)
            }
            _ => None,
        }
    }
}

impl Permit {
    /// False if others have taken the last places outside.
    pub(super) fn leave_pool(&mut self) -> bool {
        let mut state = lock(&self.share.state);
        self.is_out_of_pool = state.out_of_pool < self.share.size;
        state.out_of_pool += usize::from(self.is_out_of_pool);
        self.is_out_of_pool
    }

    pub(super) fn refuse(&mut self) {
        self.was_refused = true;
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.share
            .ended
            .fetch_add((!self.was_refused).into(), Relaxed);
        if self.is_out_of_pool {
            lock(&self.share.state).out_of_pool -= 1;
        }
    }
}

struct Waiter<'a>(&'a PoolShare, u64);

impl<'a> Waiter<'a> {
    fn join(share: &'a PoolShare) -> Self {
        let mut state = lock(&share.state);
        state.next_waiter += 1;
        let waiter = state.next_waiter;
        state.waiters.insert(waiter);
        Self(share, waiter)
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        lock(&self.0.state).waiters.remove(&self.1);
    }
}
