//! What the locker allocates, and that it gives it back.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
    mem::forget,
    time::Duration,
};

use futures_util::{FutureExt, future::poll_immediate};
use lock_core::{KeepAlive, backend::Events};
use lock_local::LocalLocker;
use tokio::{runtime::Builder, time::sleep};

const TTL: Duration = Duration::from_secs(10);

/// What an empty locker may keep beyond its size when new: small tables, and its reaper.
const IDLE_BYTES: isize = 100_000;

thread_local! {
    // For each thread, so that tests running together do not count each other's.
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
    static BYTES: Cell<isize> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call goes unchanged to the system's allocator.
#[allow(unsafe_code)]
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        BYTES.set(BYTES.get() + layout.size().cast_signed());
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        BYTES.set(BYTES.get() - layout.size().cast_signed());
        unsafe { System.dealloc(pointer, layout) }
    }
}

fn name(index: usize) -> String {
    format!("{index:022}")
}

async fn forget_leases(locker: &LocalLocker, count: usize) {
    for index in 0..count {
        forget(locker.acquire(&name(index)).await.unwrap());
    }
}

#[track_caller]
fn assert_given_back(before: isize) {
    let kept = BYTES.get() - before;
    assert!(kept < IDLE_BYTES, "{kept} bytes are kept");
}

#[tokio::test(start_paused = true)]
async fn an_uncontended_short_name_allocates_nothing() {
    let names: Vec<_> = (0..10_000).map(name).collect();
    for locker in [
        LocalLocker::new(TTL).unwrap(),
        LocalLocker::without_expiry(),
    ] {
        // The first grant starts the reaper, and the first yield makes room in the scheduler.
        for warm in [false, true] {
            let before = ALLOCATIONS.get();
            for name in &names {
                drop(locker.acquire(name).await.unwrap());
                drop(locker.acquire_shared(name).await.unwrap());
                drop(locker.try_acquire(name).await.unwrap().unwrap());
            }
            assert!(!warm || ALLOCATIONS.get() == before);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_million_leases_take_200_bytes_each_and_give_them_back() {
    const LEASES: usize = 1_000_000;

    let locker = LocalLocker::new(TTL).unwrap();
    let before = BYTES.get();
    let mut leases = Vec::with_capacity(LEASES);
    for index in 0..LEASES {
        leases.push(locker.acquire(&name(index)).await.unwrap());
    }
    let each = (BYTES.get() - before) as f64 / LEASES as f64;
    println!("{each:.1} bytes a lease, the lease itself included");
    // With no subscriber, only the feature `metrics` wants events. It keeps a handle for each lease.
    let for_metrics = if Events::debug_wanted() { 50.0 } else { 0.0 };
    assert!(each <= 200.0 + for_metrics);
    drop(leases);
    assert_given_back(before);
}

#[tokio::test(start_paused = true)]
async fn forgotten_leases_are_given_back_after_expiry() {
    let locker = LocalLocker::new(TTL).unwrap();
    let before = BYTES.get();
    forget_leases(&locker, 50_000).await;
    assert!(BYTES.get() - before > IDLE_BYTES * 10);
    sleep(TTL * 2).await;
    assert_given_back(before);
}

#[tokio::test(start_paused = true)]
async fn forgotten_readers_are_given_back_each_after_its_own_expiry() {
    let locker = LocalLocker::new(TTL).unwrap();
    let before = BYTES.get();
    for _ in 0..2 {
        for index in 0..5_000 {
            forget(locker.acquire_shared(&name(index)).await.unwrap());
        }
        sleep(TTL / 2).await;
    }
    assert!(BYTES.get() - before > IDLE_BYTES * 10);
    sleep(TTL * 2).await;
    assert_given_back(before);
}

#[test]
fn forgotten_leases_are_given_back_though_the_first_runtime_stands_idle() {
    let runtime = || {
        let mut builder = Builder::new_current_thread();
        builder.enable_time().start_paused(true).build().unwrap()
    };
    let (idle, busy) = (runtime(), runtime());
    let locker = LocalLocker::new(TTL).unwrap();
    let before = BYTES.get();
    idle.block_on(forget_leases(&locker, 5_000));
    busy.block_on(async {
        sleep(TTL * 2).await;
        forget_leases(&locker, 50_000).await;
        sleep(TTL * 2).await;
    });
    assert_given_back(before);
}

#[tokio::test(start_paused = true)]
async fn waiters_that_give_up_leave_nothing() {
    let locker = LocalLocker::new(TTL).unwrap();
    let _holder = locker.acquire("a").await.unwrap();
    let before = BYTES.get();
    let mut waiters: Vec<_> = (0..20_000).map(|_| locker.acquire("a").boxed()).collect();
    for waiter in &mut waiters {
        assert!(poll_immediate(waiter).await.is_none());
    }
    drop(waiters);
    for index in 0..20_000 {
        let name = name(index);
        let _holder = locker.acquire(&name).await.unwrap();
        assert!(poll_immediate(locker.acquire(&name)).await.is_none());
    }
    assert_given_back(before);
}

#[tokio::test]
async fn keep_alives_that_come_and_go_leave_nothing_behind() {
    let locker = LocalLocker::new(TTL).unwrap();
    let _lasting = KeepAlive::start(locker.acquire("lasting").await.unwrap());
    let before = BYTES.get();
    for at_once in [1, 20] {
        for _ in 0..20_000 / at_once {
            let mut kept = Vec::new();
            for index in 0..at_once {
                kept.push(KeepAlive::start(
                    locker.acquire(&name(index)).await.unwrap(),
                ));
            }
        }
        assert_given_back(before);
    }
    // The same where the runtime never gets to run a task.
    for _ in 0..20_000 {
        let lease = locker.try_acquire("a").await.unwrap().unwrap();
        drop(KeepAlive::start(lease));
    }
    assert_given_back(before);
}
