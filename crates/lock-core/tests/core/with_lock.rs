use std::{
    fmt::Debug,
    future::pending,
    io::{Read, pipe},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::FutureExt;
use lock_core::{Fenced, KeepAlive, Lease, LeaseSet, LockError, Locker, LockerExt, Result};
use tokio::{
    task::yield_now,
    time::{Instant, advance, sleep},
};

use crate::{
    TTL, code, is_free, locker,
    mock::{Fault, Faulty},
};

async fn work_for(time: Duration) -> Result<u8> {
    sleep(time).await;
    Ok(7)
}

#[tokio::test(start_paused = true)]
async fn long_work_outlasts_a_few_failed_renewals() {
    let locker = Faulty::new(Fault::Extends(3));
    let outcome = locker.with_lock("a", |_| work_for(TTL * 10)).await;
    assert_eq!(outcome.unwrap(), 7);
    assert!(is_free(&locker, "a").await);
}

#[tokio::test(start_paused = true)]
async fn work_is_dropped_at_the_deadline_if_renewal_fails_or_hangs() {
    for fault in [Fault::Extends(usize::MAX), Fault::ExtendsHang] {
        let (locker, start) = (Faulty::new(fault), Instant::now());
        let outcome = locker.with_lock("a", |_| work_for(TTL * 2)).await;
        assert_eq!((code(outcome), start.elapsed()), ("LOCK_NOT_HELD", TTL));
    }
}

#[tokio::test(start_paused = true)]
async fn work_does_not_resume_after_a_stall_past_the_deadline() {
    let (locker, resumed) = (locker(), AtomicBool::new(false));
    let outcome = locker.with_lock("a", |_| async {
        advance(TTL).await;
        resumed.store(true, Relaxed);
        Ok(())
    });
    assert_eq!(code(outcome.await), "LOCK_NOT_HELD");
    assert!(!resumed.into_inner());
}

#[tokio::test]
async fn work_that_blocks_past_the_deadline_is_no_success() {
    let ttl = Duration::from_millis(5);
    let locker = lock_local::LocalLocker::new(ttl).unwrap();
    let outcome = locker.with_lock("a", |_| async {
        std::thread::sleep(ttl);
        Ok(())
    });
    assert_eq!(code(outcome.await), "LOCK_NOT_HELD");
}

#[tokio::test(start_paused = true)]
async fn a_failed_release_is_no_success() {
    let locker = Faulty::new(Fault::Releases);
    let outcome = locker.with_lock("a", |_| work_for(TTL)).await;
    assert_eq!(code(outcome), "LOCK_BACKEND_FAILED");
    let outcome = locker.try_with_lock("a", |_| work_for(TTL)).await;
    assert_eq!(code(outcome), "LOCK_BACKEND_FAILED");
    assert!(is_free(&locker, "a").await);
}

#[tokio::test]
async fn the_works_error_wins_and_a_failed_release_is_logged() {
    let (mut reader, writer) = pipe().unwrap();
    // A second subscriber makes tracing ask each one, whichever thread reaches an event first.
    let _other = tracing::Dispatch::new(tracing_subscriber::fmt().finish());
    let subscriber = tracing_subscriber::fmt().with_writer(Arc::new(writer));
    let guard = tracing::subscriber::set_default(subscriber.with_ansi(false).finish());

    let locker = Faulty::new(Fault::Releases);
    let failure = LockError::timed_out("the work", TTL);
    let outcome: Result<()> = locker.with_lock("a", |_| async { Err(failure) }).await;
    assert_eq!(code(outcome), "LOCK_TIMED_OUT");

    drop(guard);
    let mut log = String::new();
    reader.read_to_string(&mut log).unwrap();
    assert!(
        log.contains("WARN") && log.contains("release of lock \"a\" failed"),
        "{log}"
    );
}

#[tokio::test]
async fn cancelled_work_is_dropped_before_the_lock_is_freed() {
    struct AssertHeld<'a>(&'a dyn Locker);

    impl Drop for AssertHeld<'_> {
        fn drop(&mut self) {
            assert!(!is_free(self.0, "a").now_or_never().unwrap());
        }
    }

    let locker = locker();
    let work = locker.with_lock("a", |_| async {
        let _guard = AssertHeld(&locker);
        pending::<Result<()>>().await
    });
    assert!(work.now_or_never().is_none());
    assert!(is_free(&locker, "a").await);
}

#[tokio::test]
async fn work_does_not_start_without_the_lock() {
    let locker = locker();
    let never = |_| -> std::future::Ready<Result<()>> { panic!("the work started") };
    assert_eq!(
        code(locker.with_lock("", never).await),
        "LOCK_NAME_REJECTED"
    );
    let _holder = locker.acquire("a").await.unwrap();
    assert_eq!(locker.try_with_lock("a", never).await.unwrap(), None);
}

#[tokio::test(start_paused = true)]
async fn acquire_timeout_waits_exactly_as_long_as_it_is_told() {
    let (locker, start) = (locker(), Instant::now());
    let _holder = locker.acquire("a").await.unwrap();
    let outcome = locker.acquire_timeout("a", TTL / 3).await;
    assert_eq!(
        (code(outcome), start.elapsed()),
        ("LOCK_TIMED_OUT", TTL / 3)
    );
    drop(locker.acquire_timeout("a", Duration::MAX).await.unwrap());
    assert_eq!(start.elapsed(), TTL);
}

#[tokio::test(flavor = "multi_thread")]
async fn every_helper_runs_in_a_spawned_task_through_dyn() {
    fn shareable<T: Send + Sync + Debug + 'static>() {}
    shareable::<(Box<dyn Lease>, LeaseSet, KeepAlive, LockError, Fenced<u8>)>();

    let locker: Arc<dyn Locker> = Arc::new(lock_local::LocalLocker::without_expiry());
    let task = tokio::spawn(async move {
        let (names, rows) = (vec![String::from("a"), "b".into()], Fenced::new(0));
        let lease = locker.acquire_timeout("a", TTL).await?;
        KeepAlive::start(lease).stop().await?.release().await?;
        let set = locker.acquire_all(names.iter().map(String::as_str)).await?;
        set.extend().await?;
        set.release().await?;
        set.lost().await;
        let rows = &rows;
        let add = |fence| async move {
            yield_now().await;
            rows.write(fence, |rows| *rows += 1)
        };
        locker.with_lock("a", add).await?;
        locker.try_with_lock("a", add).await?;
        Ok::<_, LockError>(rows.peek(|rows| *rows))
    });
    assert_eq!(task.await.unwrap().unwrap(), 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_pointer_to_any_locker_is_a_locker() {
    #[derive(Debug)]
    struct State(Arc<dyn Locker>, Box<dyn Locker>);

    async fn both_ways(locker: impl Locker) -> Result<Option<u8>> {
        drop(locker.acquire_all(["a", "b"]).await?);
        locker.try_with_lock("a", |_| async { Ok(7) }).await
    }

    let state = State(Arc::new(locker()), Box::new(locker()));
    assert_eq!(format!("{state:?}"), "State(Locker { .. }, Locker { .. })");
    let task = tokio::spawn(async { (both_ways(state.0).await, both_ways(state.1).await) });
    assert!(matches!(task.await, Ok((Ok(Some(7)), Ok(Some(7))))));

    // A known locker keeps its own methods.
    let _: lock_local::LocalLease = Arc::new(locker()).acquire("a").await.unwrap();
}
