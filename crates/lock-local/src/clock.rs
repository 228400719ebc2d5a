use std::time::Duration;

use tokio::time::Instant;

use crate::owner::Tick;

/// The coarse clock moves with the kernel's timer, which ticks at least every 10 ms.
const COARSE_LAG: Tick = 50_000_000;

/// Tokio's clock, which tests can pause, counted in ticks.
#[derive(Clone, Copy)]
pub(crate) struct Clock {
    epoch: Instant,
    coarse_epoch: Tick,
}

impl Clock {
    pub(crate) fn start() -> Self {
        Self {
            coarse_epoch: coarse_now().unwrap_or_default(),
            epoch: Instant::now(),
        }
    }

    #[inline]
    pub(crate) fn now(&self) -> Tick {
        let now = Instant::now();
        match now.checked_duration_since(self.epoch) {
            Some(since) => since.as_nanos() as Tick,
            // A paused runtime can be behind the clock that started this one.
            None => -((self.epoch - now).as_nanos() as Tick),
        }
    }

    /// Whether `deadline` may have come, by a clock that is several times cheaper to read than
    /// [`now`](Self::now). That one cannot be paused, so it misses a paused clock's jump ahead.
    #[inline]
    pub(crate) fn is_near(&self, deadline: Tick) -> bool {
        coarse_now().is_none_or(|now| now - self.coarse_epoch + COARSE_LAG >= deadline)
    }

    pub(crate) fn instant(&self, tick: Tick) -> Instant {
        let span = Duration::from_nanos(tick.unsigned_abs());
        if tick < 0 {
            self.epoch - span
        } else {
            self.epoch + span
        }
    }

    /// Sleeps until `tick`, or for ever without one.
    pub(crate) async fn sleep_until(&self, tick: Option<Tick>) {
        match tick {
            Some(tick) => tokio::time::sleep_until(self.instant(tick)).await,
            None => std::future::pending().await,
        }
    }
}

#[cfg(target_os = "linux")]
#[inline]
fn coarse_now() -> Option<Tick> {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::MonotonicCoarse);
    Some(now.tv_sec * 1_000_000_000 + now.tv_nsec)
}

#[cfg(not(target_os = "linux"))]
fn coarse_now() -> Option<Tick> {
    None
}
