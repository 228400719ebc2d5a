//! When to ask the server for a name: often enough for a quick hand-off, seldom enough to spare the
//! server, and with gaps for other processes, since polling has no queue.

use std::{
    collections::HashMap,
    hash::Hash,
    sync::{
        Mutex,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::time::{Instant, sleep_until};

use super::lock;

/// A name that this locker has held with no real gap for `STREAK` is left free for `GAP`, which is
/// two polls of another process.
const STREAK: Duration = Duration::from_millis(100);
const GAP: Duration = Duration::from_millis(8);

pub(super) struct Pacing<K> {
    epoch: Instant,
    pollers: AtomicU32,
    streaks: Mutex<Streaks<K>>,
}

/// The names that were released a moment ago.
struct Streaks<K> {
    by_key: HashMap<K, Streak>,
    prune_at: usize,
}

#[derive(Clone, Copy)]
struct Streak {
    began: Instant,
    released: Instant,
}

impl<K: Eq + Hash> Pacing<K> {
    pub(super) fn new() -> Self {
        Self {
            epoch: Instant::now(),
            pollers: AtomicU32::new(0),
            streaks: Mutex::new(Streaks {
                by_key: HashMap::new(),
                prune_at: 0,
            }),
        }
    }

    /// Leaves a gap if one is due. Otherwise returns the start of the streak that this continues.
    pub(super) async fn give_way(&self, key: &K) -> Option<Instant> {
        let streak = *lock(&self.streaks).by_key.get(key)?;
        if streak.released.elapsed() >= GAP {
            return None;
        }
        if streak.released - streak.began < STREAK {
            return Some(streak.began);
        }
        sleep_until(streak.released + GAP).await;
        None
    }

    pub(super) fn released(&self, key: K, began: Instant) {
        let (released, streaks) = (Instant::now(), &mut *lock(&self.streaks));
        if streaks.by_key.len() >= streaks.prune_at {
            streaks
                .by_key
                .retain(|_, streak| released - streak.released < GAP);
            streaks.prune_at = 2 * streaks.by_key.len() + 64;
            streaks.by_key.shrink_to(streaks.prune_at);
        }
        streaks.by_key.insert(key, Streak { began, released });
    }

    pub(super) fn poller(&self) -> Poller<'_, K> {
        self.pollers.fetch_add(1, Relaxed);
        Poller {
            pacing: self,
            since: Instant::now(),
        }
    }
}

/// One task that polls for a name.
pub(super) struct Poller<'a, K> {
    pacing: &'a Pacing<K>,
    since: Instant,
}

impl<K> Poller<'_, K> {
    /// Sleeps until the next multiple of the interval, so that many pollers share one statement.
    pub(super) async fn pause(&self) {
        let (now, epoch) = (Instant::now(), self.pacing.epoch);
        let interval = interval_ms(now - self.since, self.pacing.pollers.load(Relaxed));
        let elapsed = (now - epoch).as_millis() as u64;
        sleep_until(epoch + Duration::from_millis((elapsed + 1).next_multiple_of(interval))).await;
    }
}

impl<K> Drop for Poller<'_, K> {
    fn drop(&mut self) {
        self.pacing.pollers.fetch_sub(1, Relaxed);
    }
}

/// Starts at 1 ms and settles at 4. It is longer after a long wait, by a thousandth of that up to
/// 128 ms, and among many pollers, so that together they try at most 10,000 names a second.
fn interval_ms(waited: Duration, pollers: u32) -> u64 {
    let waited = waited.as_millis() as u64;
    let settled = (waited / 1000).clamp(4, 128).max(u64::from(pollers) / 10);
    (waited / 4).min(settled).next_power_of_two()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn polling_slows_with_the_wait_and_with_the_crowd() {
        let after = |millis, pollers| interval_ms(Duration::from_millis(millis), pollers);
        assert_eq!([after(0, 1), after(100, 1), after(4_000, 1)], [1, 4, 4]);
        assert_eq!([after(60_000, 1), after(86_400_000, 1)], [64, 128]);
        assert_eq!([after(0, 1_000), after(1_000, 1_000)], [1, 128]);
    }
}
