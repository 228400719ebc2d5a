//! Standing for leadership again and again.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::{Fence, LockError, Locker, Loss, Result, backend::HELPERS, run::run_under};

const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

pub(crate) async fn lead<L, T, E, W>(
    locker: &L,
    name: &str,
    mut work: impl FnMut(Fence) -> W,
) -> Result<T, E>
where
    L: Locker + ?Sized,
    W: Future<Output = Result<T, E>>,
    E: From<LockError>,
{
    let mut pause = FIRST_PAUSE;
    loop {
        match locker.acquire(name).await {
            Ok(lease) => {
                let (elected, mut outcome) = (Instant::now(), None);
                let term = async {
                    outcome = Some(work(lease.fence()).await);
                    Ok::<_, LockError>(())
                };
                match (run_under(&[&*lease], term).await, outcome) {
                    (Ok(()), Some(outcome)) => return outcome,
                    (Err(unconfirmed), Some(Ok(_))) => return Err(unconfirmed.into()),
                    (Err(also), Some(Err(error))) => {
                        HELPERS.warn_of(&also);
                        return Err(error);
                    }
                    (
                        Err(
                            closed @ LockError::NotHeld {
                                reason: Loss::Closed,
                                ..
                            },
                        ),
                        None,
                    ) => {
                        return Err(closed.into());
                    }
                    (_, None) => {}
                }
                // Terms that end at once count as failures, or they could follow each other in a spin.
                if elected.elapsed() > LONGEST_PAUSE {
                    pause = FIRST_PAUSE;
                }
            }
            Err(error) if error.is_transient() => HELPERS.warn_of(&error),
            Err(error) => return Err(error.into()),
        }
        // At random, so that replicas that failed together do not come back together.
        sleep(pause.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}
