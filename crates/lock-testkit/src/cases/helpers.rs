//! The helpers of lock-core over this backend.

use std::{future::pending, panic::resume_unwind, sync::Arc, time::Duration};

use lock_core::{KeepAlive, Lease, Leases, LockError, LockerExt, Result};
use tokio::{
    sync::oneshot,
    task::{JoinSet, yield_now},
    time::Instant,
};

use crate::{
    Fixture,
    kit::{Kit, MOMENT, assert_code, assert_pending, eventually, soon, take},
};

pub async fn acquire_timeout_gives_up_and_holds_nothing(kit: &Kit<impl Fixture>) {
    let holder = kit.hold().await;
    for locker in kit.both() {
        for wait in [Duration::ZERO, MOMENT] {
            let start = Instant::now();
            let outcome = locker.acquire_timeout(&kit.name, wait).await;
            assert_code(outcome, "LOCK_TIMED_OUT");
            assert!(start.elapsed() >= wait, "it gave up early");
        }
    }
    holder.release().await.unwrap();
    kit.assert_freed(&kit.name).await;
}

pub async fn acquire_timeout_takes_any_duration(kit: &Kit<impl Fixture>) {
    let holder = kit.locker.acquire_timeout(&kit.name, Duration::ZERO).await;
    let holder = holder.expect("zero means one try");
    let mut waiter = Box::pin(kit.rival.acquire_timeout(&kit.name, Duration::MAX));
    assert_pending("acquire_timeout", &mut waiter).await;
    drop(holder);
    drop(soon("acquire_timeout", waiter).await.unwrap());
}

pub async fn acquire_all_finishes_in_any_order(kit: &Kit<impl Fixture>) {
    let mut tasks = JoinSet::new();
    for locker in kit.both() {
        for (names, distinct) in [(["a", "b"], 2), (["b", "a"], 2), (["a", "a"], 1)] {
            let (locker, names) = (Arc::clone(locker), names.map(|name| kit.named(name)));
            tasks.spawn(async move {
                for _ in 0..10 {
                    let set = locker.acquire_all(&names).await.unwrap();
                    assert_eq!(set.len(), distinct);
                    assert!(names.iter().all(|name| set.fence(name).is_some()));
                    yield_now().await;
                    set.release().await.unwrap();
                }
            });
        }
    }
    tasks.join_all().await;
}

pub async fn a_cancelled_acquire_all_holds_nothing(kit: &Kit<impl Fixture>) {
    let [a, b] = ["a", "b"].map(|name| kit.named(name));
    let holder = take(&kit.rival, &b).await;
    let has_a = eventually("taking the first name", async || {
        let Some(probe) = kit.rival.try_acquire(&a).await.unwrap() else {
            return true;
        };
        // Not just dropped, or the next try could be refused because of this one.
        probe.release().await.unwrap();
        false
    });
    tokio::select! {
        biased;
        set = kit.locker.acquire_all([&b, &a]) => panic!("a held name was granted: {set:?}"),
        () = has_a => {}
    }
    kit.assert_freed(&a).await;
    holder.release().await.unwrap();
    kit.assert_freed(&b).await;
}

pub async fn with_lock_holds_the_name_while_it_works(kit: &Kit<impl Fixture>) {
    let work = kit.locker.with_lock(&kit.name, |fence| async move {
        kit.assert_held(&kit.name).await;
        let inner = kit.rival.try_with_lock(&kit.name, |_| async { Ok(()) });
        let inner: Result<_> = inner.await;
        assert_eq!(inner?, None);
        Ok::<_, LockError>(fence)
    });
    let first = work.await.unwrap();
    let second = kit.rival.try_with_lock(&kit.name, |f| async move { Ok(f) });
    let second: Result<_> = second.await;
    assert!(second.unwrap() > Some(first), "the fence did not rise");
}

pub async fn with_lock_frees_on_error_panic_and_abort(kit: &Kit<impl Fixture>) {
    for path in ["error", "panic", "abort"] {
        let (locker, name) = (Arc::clone(&kit.locker), kit.name.clone());
        let (started, has_started) = oneshot::channel();
        let task = tokio::spawn(async move {
            let work = locker.with_lock(&name, |_| async {
                started.send(()).unwrap();
                match path {
                    "error" => Err::<(), _>(LockError::timed_out("the work", MOMENT)),
                    "panic" => resume_unwind(Box::new(())),
                    _ => pending().await,
                }
            });
            work.await
        });
        soon("with_lock", has_started).await.unwrap();
        if path == "abort" {
            task.abort();
        }
        match task.await {
            Ok(outcome) => assert_code(outcome, "LOCK_TIMED_OUT"),
            Err(error) => assert_eq!(error.is_panic(), path == "panic"),
        }
        kit.assert_freed(&kit.name).await;
    }
}

pub async fn run_holds_a_lease_or_a_set_and_then_frees_it(kit: &Kit<impl Fixture>) {
    let names = ["a", "b"].map(|name| kit.named(name));
    let lease = kit.hold().await;
    let set = kit.locker.acquire_all(&names).await.unwrap();
    let all = [&kit.name, &names[0], &names[1]];
    let work = async {
        for name in all {
            kit.assert_held(name).await;
        }
        Ok::<_, LockError>(7)
    };
    assert_eq!(soon("run", lease.run(set.run(work))).await.unwrap(), 7);
    for name in all {
        let next = kit.rival.try_acquire(name).await.unwrap();
        next.expect("run has released").release().await.unwrap();
    }
}

pub async fn run_does_not_start_on_a_released_lease(kit: &Kit<impl Fixture>) {
    let lease = kit.hold().await;
    lease.release().await.unwrap();
    let outcome = lease.run(async { panic!("the work started") });
    assert_code::<()>(soon("run", outcome).await, "LOCK_NOT_HELD");
}

pub async fn keep_alive_hands_the_lease_back_held(kit: &Kit<impl Fixture>) {
    let kept = KeepAlive::start(kit.hold().await);
    assert_pending("the token", kept.token().cancelled()).await;
    let lease = kept.stop().await.unwrap();
    kit.assert_held(&kit.name).await;

    let kept = KeepAlive::start(lease);
    kept.release().await.unwrap();
    assert!(kept.token().is_cancelled());
    kit.assert_freed(&kit.name).await;
}
