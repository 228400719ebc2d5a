//! The mark that a backend stores, and `once_per` over it.

use std::{
    future::pending,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use futures_util::future::try_join_all;
use lock_core::{Fence, LockError, MAX_NAME_BYTES, Mark, MarkStore, OncePer, Result};
use tokio::sync::oneshot;

use crate::{
    KeepsMarks, Loses,
    kit::{Kit, assert_code, soon},
};

/// A century: no case crosses into the next period.
const PERIOD: Duration = Duration::from_secs(100 * 365 * 24 * 60 * 60);

const SECOND: i64 = 1_000_000;

type Store = Arc<dyn MarkStore>;

async fn store(kit: &Kit<impl KeepsMarks>) -> Store {
    Arc::new(kit.fixture.mark_store().await)
}

fn mark(micros: i64) -> Mark {
    Mark::new(micros).unwrap()
}

/// Raises the mark of `name` under a lease of its own, if asked to, and reads it.
async fn visit(store: &Store, name: &str, raise: Option<Mark>) -> Option<Mark> {
    let lease = soon("acquire", store.acquire(name)).await.unwrap();
    if let Some(mark) = raise {
        store.raise_mark(&*lease, mark).await.unwrap();
    }
    let mark = store.read_mark(&*lease).await.unwrap();
    lease.release().await.unwrap();
    mark
}

/// Whether a job that succeeds at once is run.
async fn runs(store: &Store, name: &str, period: Duration) -> Result<bool> {
    let job = store.once_per(name, period, |_| async { Ok(()) });
    soon("once_per", job).await.map(|ran| ran.is_some())
}

pub async fn a_mark_outlives_its_locker_and_only_rises(kit: &Kit<impl KeepsMarks>) {
    assert_eq!(visit(&store(kit).await, &kit.name, None).await, None);
    for (raise, stored) in [(1, 1), (7, 7), (7, 7), (3, 7), (i64::MAX, i64::MAX)] {
        let raised = visit(&store(kit).await, &kit.name, Some(mark(raise))).await;
        let read = visit(&store(kit).await, &kit.name, None).await;
        assert_eq!([raised, read], [Some(mark(stored)); 2], "the wrong mark");
    }
    // A mark is no fence: the highest one must not spoil later grants.
    kit.hold().await.release().await.unwrap();
}

pub async fn each_name_has_its_own_mark(kit: &Kit<impl KeepsMarks>) {
    let store = store(kit).await;
    let longest = |last| format!("{:x<1$}{last}", kit.name, MAX_NAME_BYTES - 1);
    let odd = ["a", "A", "a ", "a\0", "../a", "'; --", "é"].map(|name| kit.named(name));
    let names: Vec<_> = odd.into_iter().chain(['1', '2'].map(longest)).collect();
    for (name, number) in names.iter().zip(1..) {
        assert_eq!(visit(&store, name, None).await, None, "another name's mark");
        visit(&store, name, Some(mark(number))).await;
    }
    for (name, number) in names.iter().zip(1..) {
        assert_eq!(visit(&store, name, None).await, Some(mark(number)));
    }
}

pub async fn a_stale_holder_cannot_raise_the_mark(kit: &Kit<impl KeepsMarks>) {
    let (first, second) = (store(kit).await, store(kit).await);
    for (suffix, raise) in [("read", None), ("raised", Some(mark(5)))] {
        let name = kit.named(suffix);
        let stale = first.acquire(&name).await.unwrap();
        first.read_mark(&*stale).await.unwrap();
        stale.release().await.unwrap();
        visit(&second, &name, raise).await;
        let refused = first.raise_mark(&*stale, mark(9)).await;
        let is_stale = matches!(
            refused,
            Err(LockError::StaleFence { .. } | LockError::NotHeld { .. })
        );
        assert!(is_stale, "a stale holder got {refused:?}");
        assert_eq!(visit(&second, &name, None).await, raise);
    }
}

pub async fn once_per_runs_once_among_many_callers(kit: &Kit<impl KeepsMarks>) {
    let (stores, count) = (
        [store(kit).await, store(kit).await],
        Arc::new(AtomicUsize::new(0)),
    );
    let callers = stores.iter().cycle().take(20).map(|store| {
        let (store, name, count) = (Arc::clone(store), kit.name.clone(), Arc::clone(&count));
        tokio::spawn(async move {
            let job = |_| async { Ok::<_, LockError>(count.fetch_add(1, SeqCst)) };
            store.once_per(&name, PERIOD, job).await.unwrap()
        })
    });
    let values = soon("once_per", try_join_all(callers)).await.unwrap();
    assert_eq!(Vec::from_iter(values.into_iter().flatten()), [0]);
    kit.assert_freed(&kit.name).await;
    let again = runs(&store(kit).await, &kit.name, PERIOD).await.unwrap();
    assert!(!again, "the job ran twice");
}

pub async fn once_per_skips_a_job_that_is_running(kit: &Kit<impl KeepsMarks>) {
    let stores = [store(kit).await, store(kit).await];
    let job = stores[0].once_per(&kit.name, PERIOD, |_| async {
        kit.assert_held(&kit.name).await;
        for store in &stores {
            assert!(!runs(store, &kit.name, PERIOD).await?, "the job ran twice");
        }
        Ok::<_, LockError>(7)
    });
    assert_eq!(job.await.unwrap(), Some(7));
}

pub async fn a_failed_or_cancelled_run_leaves_the_period_open(kit: &Kit<impl KeepsMarks>) {
    let store = store(kit).await;
    let fail = |_| async { Err::<(), _>(LockError::timed_out("other", PERIOD)) };
    assert_code(
        store.once_per(&kit.name, PERIOD, fail).await,
        "LOCK_TIMED_OUT",
    );

    let (started, has_started) = oneshot::channel();
    let job = store.once_per(&kit.name, PERIOD, |_| async {
        started.send(()).unwrap();
        pending::<Result<()>>().await
    });
    tokio::select! {
        outcome = job => panic!("the period was closed: {outcome:?}"),
        _ = has_started => {}
    }
    kit.assert_freed(&kit.name).await;
    let ran = runs(&store, &kit.name, PERIOD).await.unwrap();
    assert!(ran, "the period was closed");
}

pub async fn once_per_runs_again_in_a_later_period(kit: &Kit<impl KeepsMarks>) {
    let (store, now) = (store(kit).await, i64::from(Fence::from_clock()));
    visit(&store, &kit.name, Some(mark(now - 3600 * SECOND))).await;
    assert!(!runs(&store, &kit.name, PERIOD).await.unwrap());
    let hourly = runs(&store, &kit.name, Duration::from_secs(3600)).await;
    assert!(
        hourly.unwrap(),
        "the last period's run counted for this one"
    );
    assert!(visit(&store, &kit.name, None).await >= Some(mark(now)));
}

pub async fn a_mark_far_in_the_future_is_an_error(kit: &Kit<impl KeepsMarks>) {
    let (store, now) = (store(kit).await, i64::from(Fence::from_clock()));
    let period = Duration::from_secs(1);
    visit(&store, &kit.name, Some(mark(now + 50 * SECOND))).await;
    assert!(!runs(&store, &kit.name, period).await.unwrap());
    visit(&store, &kit.name, Some(mark(now + 3600 * SECOND))).await;
    assert_code(runs(&store, &kit.name, period).await, "LOCK_MISCONFIGURED");
    kit.assert_freed(&kit.name).await;
}

pub async fn a_lost_run_leaves_the_period_open(kit: &Kit<impl KeepsMarks + Loses>) {
    let (first, second) = (store(kit).await, store(kit).await);
    let (started, has_started) = oneshot::channel();
    let job = first.once_per(&kit.name, PERIOD, |_| async {
        started.send(()).unwrap();
        pending::<Result<()>>().await
    });
    let (outcome, ()) = tokio::join!(soon("once_per", job), async {
        has_started.await.unwrap();
        kit.fixture.lose(&kit.name).await;
    });
    assert_code(outcome, "LOCK_NOT_HELD");
    kit.assert_freed(&kit.name).await;
    let ran = runs(&second, &kit.name, PERIOD).await.unwrap();
    assert!(ran, "the period was closed");
}
