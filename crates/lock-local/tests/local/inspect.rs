//! `holders` and `snapshot`, of a locker and of a name queue.

use std::{
    collections::HashSet,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
};

use futures_util::{FutureExt, future::poll_immediate};
use lock_core::{Fence, Inspect, Lease, Locker, MarkStore, Mode, NameInUse, OncePer, SharedLocker};
use lock_local::{LocalLocker, NameQueue};
use tokio::{runtime::Builder, time::advance};

use crate::{TTL, locker, queue};

#[tokio::test]
async fn a_holder_is_shown_with_its_fence_and_this_process() {
    let locker = locker();
    let lease = locker.acquire("a").await.unwrap();
    let holders = locker.holders("a").await.unwrap();
    let shown: Vec<_> = holders.iter().map(ToString::to_string).collect();
    let (pid, fence) = (std::process::id(), lease.fence());
    assert_eq!(shown, [format!("exclusive, pid {pid}, fence {fence}")]);
    assert!(locker.holders("").await.is_err());
}

#[test]
fn a_lease_is_no_holder_from_its_deadline_on_though_nobody_has_ended_it() {
    let mut builder = Builder::new_current_thread();
    let runtime = builder.enable_time().start_paused(true).build().unwrap();
    let _guard = runtime.enter();
    let locker = locker();
    // The runtime never runs, and so neither does the reaper.
    let _leases = ["a", "b"].map(|name| locker.acquire_shared(name).now_or_never());
    let _waiter = queue(&locker, "a").now_or_never();
    advance(TTL).now_or_never();
    assert_eq!(locker.holders("a").now_or_never().unwrap().unwrap(), []);
    let waited_for = NameInUse::new("a", None, Mode::Exclusive, 1);
    assert_eq!(locker.snapshot(), [waited_for]);
}

#[tokio::test]
async fn a_turn_waits_until_it_is_granted_and_holds_until_it_is_dropped() {
    let queue = NameQueue::default();
    let [low, high] = [7, 9].map(|fence| Fence::new(fence).unwrap());
    let shows = |fence, mode, waiters| {
        assert_eq!(
            queue.snapshot(),
            [NameInUse::new("a", fence, mode, waiters)]
        );
    };
    let reader = || queue.try_enter_as("a", Mode::Shared).unwrap().unwrap();
    let (first, second) = (reader(), reader());
    let mut writer = queue.enter("a", || ()).boxed();
    assert!(poll_immediate(&mut writer).await.is_none());
    shows(None, Mode::Shared, 3);

    first.granted(high);
    shows(Some(high), Mode::Shared, 2);
    second.granted(low);
    first.step_aside();
    second.step_aside();
    shows(Some(high), Mode::Shared, 1);
    let writer = poll_immediate(writer).await.unwrap().unwrap();
    drop(first);
    shows(Some(low), Mode::Shared, 1);
    drop(second);
    shows(None, Mode::Exclusive, 1);
    assert!(queue.try_enter("a").unwrap().is_none());

    writer.granted(high);
    shows(Some(high), Mode::Exclusive, 0);
    drop(writer);
    assert_eq!(queue.snapshot(), []);
}

/// Takes snapshots while another thread makes the tables grow and shrink.
fn lasting_names_are_shown_once<T>(
    take: impl Fn(&str) -> T + Sync,
    snapshot: impl Fn() -> Vec<NameInUse>,
) {
    const LASTING: usize = 12_000;

    let hold =
        |kind, count| -> Vec<_> { (0..count).map(|n| take(&format!("{kind}{n}"))).collect() };
    let (_lasting, is_done) = (hold("lasting", LASTING), AtomicBool::new(false));
    thread::scope(|scope| {
        scope.spawn(|| {
            for _ in 0..2 {
                drop(hold("passing", LASTING * 10));
            }
            is_done.store(true, Relaxed);
        });
        let mut is_last = false;
        while !is_last {
            is_last = is_done.load(Relaxed);
            let found = snapshot();
            let names: HashSet<_> = found.iter().map(|it| &it.name).collect();
            assert_eq!(names.len(), found.len());
            let lasting = names.iter().filter(|name| name.starts_with("lasting"));
            assert_eq!(lasting.count(), LASTING);
        }
    });
}

#[test]
fn a_snapshot_misses_no_lease_while_others_come_and_go() {
    let locker = LocalLocker::without_expiry();
    let take = |name: &str| locker.try_acquire(name).now_or_never();
    lasting_names_are_shown_once(take, || locker.snapshot());
}

#[test]
fn a_snapshot_misses_no_turn_while_others_come_and_go() {
    let queue = NameQueue::default();
    let take = |name: &str| {
        let turn = queue.try_enter(name).unwrap().unwrap();
        if !name.ends_with('0') {
            turn.granted(Fence::from_clock());
        }
        turn
    };
    lasting_names_are_shown_once(take, || queue.snapshot());
}

#[tokio::test]
async fn a_pointer_to_any_kind_of_dyn_locker_is_that_kind_of_locker() {
    async fn read(locks: impl SharedLocker) -> Box<dyn Lease> {
        assert!(Locker::try_acquire(&locks, "a").await.unwrap().is_some());
        locks.acquire_shared("a").await.unwrap()
    }
    async fn count(locks: impl Inspect) -> (usize, usize) {
        (
            locks.holders("a").await.unwrap().len(),
            locks.snapshot().len(),
        )
    }
    async fn runs(locks: impl MarkStore) -> bool {
        let work = async |_| lock_core::Result::Ok(());
        let decades = TTL * 90_000_000;
        let ran: lock_core::Result<_> = locks.once_per("b", decades, work).await;
        ran.unwrap().is_some()
    }

    let locker = locker();
    let _lease = read(Arc::new(locker.clone()) as Arc<dyn SharedLocker>).await;
    assert_eq!(
        count(Box::new(locker.clone()) as Box<dyn Inspect>).await,
        (1, 1)
    );
    let marks: Arc<dyn MarkStore> = Arc::new(locker);
    assert_eq!(
        (runs(marks.clone()).await, runs(marks).await),
        (true, false)
    );
}
