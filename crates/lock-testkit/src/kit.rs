//! What the cases share: their set-up, and ways to wait and to cancel.

use std::{
    future::poll_fn,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    task::Poll,
    time::Duration,
};

use futures_util::future::{BoxFuture, poll_immediate};
use lock_core::{Fence, Lease, LockError, Locker, Loss, Result};
use tokio::{
    runtime::Builder,
    time::{sleep, timeout},
};

use crate::Fixture;

/// Longer than any case, so that a leaked lock stays leaked.
pub const LONG_TTL: Duration = Duration::from_secs(60 * 60);

/// How long something that must happen may take. Only a failing case waits this long.
const PATIENCE: Duration = Duration::from_secs(30);

/// How long something that must not happen is watched for.
pub(crate) const MOMENT: Duration = Duration::from_millis(50);

/// One case's store, two lockers that compete over it, and a name that no other case uses.
#[allow(missing_debug_implementations)]
pub struct Kit<F> {
    pub(crate) fixture: Arc<F>,
    pub(crate) locker: Arc<dyn Locker>,
    pub(crate) rival: Arc<dyn Locker>,
    pub(crate) name: String,
}

/// Runs one case on a new runtime and a new fixture.
pub fn run<F: Fixture>(ttl: Duration, case: impl AsyncFnOnce(&Kit<F>)) {
    static CASES: AtomicU64 = AtomicU64::new(0);

    let runtime = if F::PAUSE_TIME {
        let mut builder = Builder::new_current_thread();
        builder.enable_all().start_paused(true).build()
    } else {
        let mut builder = Builder::new_multi_thread();
        builder.enable_all().worker_threads(2).build()
    };
    runtime.expect("a runtime").block_on(async {
        let fixture = Arc::new(F::create(ttl).await);
        let (process, number) = (std::process::id(), CASES.fetch_add(1, Relaxed));
        let kit = Kit {
            locker: Arc::new(fixture.locker().await),
            rival: Arc::new(fixture.locker().await),
            name: format!("{}-{process}-{number}", Fence::from_clock()),
            fixture,
        };
        let ended = timeout(PATIENCE * 6, case(&kit)).await;
        ended.expect("the case hangs");
    });
}

impl<F> Kit<F> {
    /// Another name of this case's own.
    pub(crate) fn named(&self, suffix: impl std::fmt::Display) -> String {
        format!("{}:{suffix}", self.name)
    }

    pub(crate) fn both(&self) -> [&Arc<dyn Locker>; 2] {
        [&self.locker, &self.rival]
    }

    /// Takes the case's name through the first locker.
    pub(crate) async fn hold(&self) -> Box<dyn Lease> {
        take(&self.locker, &self.name).await
    }

    pub(crate) async fn assert_held(&self, name: &str) {
        for locker in self.both() {
            let second = soon("try_acquire", locker.try_acquire(name)).await.unwrap();
            assert!(second.is_none(), "a held name was granted: {second:?}");
        }
    }

    /// Clean-up may run in the background, so this allows it time.
    pub(crate) async fn assert_freed(&self, name: &str) {
        // The rival first: a locker that leaked a lock in the store may be granted it again.
        for locker in [&self.rival, &self.locker] {
            eventually("freeing the name", async || {
                match locker.try_acquire(name).await.unwrap() {
                    Some(lease) => lease.release().await.is_ok(),
                    None => false,
                }
            })
            .await;
        }
    }

    /// Checks that nothing `old` does disturbs `new`, which has its name now.
    pub(crate) async fn assert_powerless(&self, old: Box<dyn Lease>, new: Box<dyn Lease>) {
        assert!(new.fence() > old.fence(), "the fence did not rise");
        let (extended, released) = (old.extend().await, old.release().await);
        self.assert_held(new.name()).await;
        loss_of(&*old, extended);
        loss_of(&*old, released);
        drop(old);
        sleep(MOMENT).await;
        self.assert_held(new.name()).await;
        new.release().await.expect("the new holder keeps its lock");
    }
}

pub(crate) async fn take(locker: &Arc<dyn Locker>, name: &str) -> Box<dyn Lease> {
    soon("acquire", locker.acquire(name)).await.unwrap()
}

/// An `acquire` of a held name that has been polled once, and so has its place in the queue.
pub(crate) async fn queue(
    locker: &Arc<dyn Locker>,
    name: &str,
) -> BoxFuture<'static, Box<dyn Lease>> {
    let (locker, name) = (Arc::clone(locker), name.to_owned());
    let mut waiter = Box::pin(async move { locker.acquire(&name).await.unwrap() });
    let early = poll_immediate(&mut waiter).await;
    assert!(early.is_none(), "a held name was granted: {early:?}");
    waiter
}

pub(crate) async fn soon<T>(what: &str, future: impl Future<Output = T>) -> T {
    let outcome = timeout(PATIENCE, future).await;
    outcome.unwrap_or_else(|_| panic!("{what} did not finish within {PATIENCE:?}"))
}

pub(crate) async fn eventually(what: &str, mut done: impl AsyncFnMut() -> bool) {
    soon(what, async {
        while !done().await {
            sleep(Duration::from_millis(2)).await;
        }
    })
    .await;
}

/// Drives `future` for a moment, in which it must not finish.
pub(crate) async fn assert_pending(what: &str, future: impl Future) {
    let finished = timeout(MOMENT, future).await.is_ok();
    assert!(!finished, "{what} finished too early");
}

/// Polls `future` at most `polls` times, each when it asks to be, and drops it after `linger`.
/// Says whether it finished.
pub(crate) async fn cancel_at(polls: usize, linger: Duration, future: impl Future) -> bool {
    let (mut future, mut left) = (pin!(future), polls);
    let finished = poll_fn(|cx| {
        left -= 1;
        match future.as_mut().poll(cx) {
            Poll::Pending if left > 0 => Poll::Pending,
            poll => Poll::Ready(poll.is_ready()),
        }
    });
    let finished = soon("the call", finished).await;
    if !linger.is_zero() {
        sleep(linger).await;
    }
    finished
}

/// Runs `job` on a thread that knows of no runtime.
pub(crate) async fn on_plain_thread<T: Send + 'static>(
    job: impl FnOnce() -> T + Send + 'static,
) -> std::thread::Result<T> {
    // Joined in `spawn_blocking`, during which a paused clock stands still.
    let joined = tokio::task::spawn_blocking(|| std::thread::spawn(job).join());
    joined.await.unwrap()
}

/// The reason in `outcome`, which must be a `NotHeld` that describes `lease`.
#[track_caller]
pub(crate) fn loss_of(lease: &dyn Lease, outcome: Result<()>) -> Loss {
    match outcome {
        Err(LockError::NotHeld {
            name,
            fence,
            reason,
            ..
        }) => {
            assert_eq!((&*name, fence), (lease.name(), lease.fence()));
            reason
        }
        other => panic!("expected NotHeld, got {other:?}"),
    }
}

#[track_caller]
pub(crate) fn assert_code<T: std::fmt::Debug>(outcome: Result<T>, code: &str) {
    let found = outcome.as_ref().err().map(LockError::code);
    assert_eq!(found, Some(code), "got {outcome:?}");
}
