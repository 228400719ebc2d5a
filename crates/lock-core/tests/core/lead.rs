//! When `lead` stands again, how soon, and when it gives up.

use std::{
    future::{pending, ready},
    sync::Mutex,
    time::Duration,
};

use async_trait::async_trait;
use lock_core::{Cause, Deadliner, Fence, Lease, LockError, Locker, LockerExt, Loss, Result};
use tokio::time::{Instant, advance, sleep, timeout};

use crate::{
    TTL, code, fence, is_free, locker,
    mock::{Fault, Faulty},
};

const MINUTE: Duration = Duration::from_secs(60);

/// A locker that answers every call in one way, and notes when it was asked.
struct Broken(fn() -> Result<Box<dyn Lease>>, Mutex<Vec<Instant>>);

#[async_trait]
impl Locker for Broken {
    async fn acquire(&self, _: &str) -> Result<Box<dyn Lease>> {
        self.1.lock().unwrap().push(Instant::now());
        self.0()
    }

    async fn try_acquire(&self, name: &str) -> Result<Option<Box<dyn Lease>>> {
        self.acquire(name).await.map(Some)
    }
}

/// A lease that is lost as soon as it is granted.
struct Lost(Loss);

#[async_trait]
impl Lease for Lost {
    fn name(&self) -> &str {
        "a"
    }

    fn fence(&self) -> Fence {
        fence(1)
    }

    fn deadliner(&self) -> Option<&dyn Deadliner> {
        None
    }

    async fn extend(&self) -> Result<()> {
        Err(self.lost().await)
    }

    async fn release(&self) -> Result<()> {
        Err(self.lost().await)
    }

    async fn lost(&self) -> LockError {
        LockError::not_held("hold", "a", fence(1), self.0)
    }
}

/// Leads for a minute at most. Gives the outcome, and the times of the attempts.
async fn attempts(answer: fn() -> Result<Box<dyn Lease>>) -> (Option<Result<()>>, Vec<Instant>) {
    let locker = Broken(answer, Mutex::default());
    let outcome = timeout(MINUTE, locker.lead("a", |_| pending())).await;
    (outcome.ok(), locker.1.into_inner().unwrap())
}

#[tokio::test(start_paused = true)]
async fn failures_and_losses_are_retried_after_growing_random_pauses() {
    for answer in [
        || Err(LockError::backend_failed("acquire", "a", "it is down")),
        || Ok(Box::new(Lost(Loss::ConnectionLost)) as _),
    ] {
        let (outcome, times) = attempts(answer).await;
        assert!(outcome.is_none());
        let pauses: Vec<_> = times
            .windows(2)
            .map(|t| (t[1] - t[0]).as_millis())
            .collect();
        assert!((10..=21).contains(&pauses[0]), "{pauses:?}");
        let late = &pauses[8..];
        assert!(late.iter().all(|pause| (1000..=2001).contains(pause)));
        assert!(late.iter().any(|pause| *pause != late[0]));
    }
}

#[tokio::test(start_paused = true)]
async fn a_closed_locker_ends_it_at_once() {
    for answer in [
        || {
            Err(LockError::backend_failed(
                "acquire",
                "a",
                Cause::from("closed").permanent(),
            ))
        },
        || Ok(Box::new(Lost(Loss::Closed)) as _),
    ] {
        let (outcome, times) = attempts(answer).await;
        assert!(matches!(outcome, Some(Err(_))));
        assert_eq!(times.len(), 1);
    }
    let nameless = locker().lead("", |_| ready(Ok(()))).await;
    assert_eq!(code(nameless), "LOCK_NAME_REJECTED");
}

#[tokio::test(start_paused = true)]
async fn the_works_error_ends_it_even_if_transient() {
    let (locker, mut terms) = (locker(), 0);
    let fail = |_| {
        terms += 1;
        ready(Err::<(), _>(LockError::timed_out("other", TTL)))
    };
    assert_eq!(code(locker.lead("a", fail).await), "LOCK_TIMED_OUT");
    assert_eq!(terms, 1);
    assert!(is_free(&locker, "a").await);
}

#[tokio::test(start_paused = true)]
async fn work_that_ends_without_its_lock_is_no_success() {
    let unconfirmed = Faulty::new(Fault::Releases);
    let outcome = unconfirmed.lead("a", |_| ready(Ok(()))).await;
    assert_eq!(code(outcome), "LOCK_BACKEND_FAILED");
}

#[tokio::test(start_paused = true)]
async fn a_stalled_leader_starts_anew_in_a_spawned_task() {
    let leader = tokio::spawn(async {
        let fences = Mutex::new(Vec::new());
        let work = async |fence| {
            fences.lock().unwrap().push(fence);
            if fences.lock().unwrap().len() == 1 {
                advance(TTL * 2).await;
            }
            sleep(TTL * 3).await;
            Ok::<_, LockError>(fence)
        };
        let last = locker().lead("a", work).await.unwrap();
        (fences.into_inner().unwrap(), last)
    });
    let (fences, last) = leader.await.unwrap();
    assert!(matches!(fences[..], [first, second] if first < second && second == last));
}
