use std::time::Duration;

use tokio::{
    runtime::Handle,
    time::{Instant, Sleep, sleep_until},
};

/// Whose time a limit is counted in: a given runtime's, or else the caller's.
///
/// A limit on a server's answer must not use the caller's clock, which a test can pause.
#[derive(Clone)]
pub(crate) struct Clock(pub(crate) Option<Handle>);

impl Clock {
    pub(crate) fn now(&self) -> Instant {
        match self.0 {
            Some(_) => Instant::from_std(std::time::Instant::now()),
            None => Instant::now(),
        }
    }

    pub(crate) fn sleep_until(&self, deadline: Instant) -> Sleep {
        let _runtime = self.0.as_ref().map(Handle::enter);
        sleep_until(deadline)
    }

    pub(crate) fn sleep(&self, span: Duration) -> Sleep {
        self.sleep_until(self.now() + span)
    }

    /// `None` if `work` takes longer than `limit`. An answer that has come is never missed.
    pub(crate) async fn within<T>(
        &self,
        limit: Duration,
        work: impl Future<Output = T>,
    ) -> Option<T> {
        tokio::select! {
            biased;
            done = work => Some(done),
            () = self.sleep(limit) => None,
        }
    }
}
