//! Locks on many names at once. They guard no resource, so they are cheap enough to take by the
//! million, and the checker goes by their fences and times alone.

use std::ops::Range;

use futures_util::future::join_all;
use lock_core::{Lease, LockerExt};
use tokio::time::timeout;

use crate::{
    SHELVES,
    history::{Role, Time, now},
    task::{Task, deadline, granted},
    teller::stall,
};

/// Behind a pooler each lease takes a connection, so ranges are short. It also takes round trips of
/// its own, and one more in a set, so sets are rare.
const POOLED_RANGE: usize = 4;

/// Padded, so that `acquire_all` takes names in the order of their numbers.
pub(crate) fn lock_name(item: usize) -> String {
    format!("item {item:06}")
}

impl Task {
    /// Asks for as many items as the plan has for each turn at the bank. Most are on its own shelf,
    /// since a wait costs a hundred times as much as a free name.
    pub(crate) async fn lock_items(&mut self, shelf: usize) {
        let width = self.plan.stock / SHELVES;
        let mut left = self.plan.items;
        while left > 0 {
            let (count, sets_in_four) = match self.plan.is_pooled() {
                true => (width.min(POOLED_RANGE), 1),
                false => (self.random.usize(1..=width), 3),
            };
            let count = count.min(left);
            let first = match self.random.u8(..8) {
                0 => self.random.usize(..=self.plan.stock - count),
                _ => shelf * width + self.random.usize(..=width - count),
            };
            match self.random.u8(..4) < sets_in_four {
                false => self.try_each(first..first + count).await,
                true => self.take_set(first..first + count).await,
            }
            left -= count;
        }
    }

    async fn take_set(&mut self, items: Range<usize>) {
        let (wait, asked) = (self.wait(), now());
        let set = timeout(wait, self.locker.acquire_all(items.clone().map(lock_name))).await;
        if let Some(set) = granted(asked, set.ok().map(|set| set.map(Some))).await {
            self.hold_items(Role::ItemWriter, asked, items.zip(set.iter()).collect())
                .await;
        }
    }

    /// Takes those that are free, half the time to share if the backend can.
    async fn try_each(&mut self, items: Range<usize>) {
        let shares = self.random.bool();
        let (shared, asked) = (self.shared.as_ref().filter(|_| shares), now());
        let role = shared.map_or(Role::ItemWriter, |_| Role::ItemReader);
        let tries = join_all(items.map(async |item| {
            let tried = match shared {
                Some(locker) => locker.try_acquire_shared(&lock_name(item)).await,
                None => self.locker.try_acquire(&lock_name(item)).await,
            };
            Some((item, granted(asked, Some(tried)).await?))
        }));
        let won = Vec::from_iter(tries.await.into_iter().flatten());
        let leases = won.iter().map(|(item, lease)| (*item, &**lease));
        self.hold_items(role, asked, leases.collect()).await;
    }

    async fn hold_items(&mut self, role: Role, asked: Time, leases: Vec<(usize, &dyn Lease)>) {
        let wait = (asked, now());
        let lines = leases.iter().map(|&(item, lease)| {
            "hold ".to_owned() + &self.grant(role, item, lease.fence(), wait, deadline(lease))
        });
        print!("{}", String::from_iter(lines));
        stall(self.stall()).await;
        let (items, leases): (Vec<_>, Vec<_>) = leases.into_iter().unzip();
        self.end(&items, &leases).await;
    }
}
