use std::time::Duration;

use tokio::time::Instant;

use crate::owner::Tick;

/// Tokio's clock, which tests can pause, counted in ticks.
#[derive(Clone, Copy)]
pub(crate) struct Clock {
    epoch: Instant,
}

impl Clock {
    pub(crate) fn start() -> Self {
        Self {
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
