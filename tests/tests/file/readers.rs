//! Shared leases between processes.

use std::{fs, path::Path};

use futures_util::future::{poll_immediate, try_join_all};
use lock_core::Lease;
use lock_tests::child::Child;
use tokio::time::timeout;

use crate::support::*;

/// Has a worker that reads and `writer` take turns, each coming back often enough to have reserved
/// a block of fences.
pub(crate) async fn assert_fences_interleave(sandbox: &Sandbox, writer: &mut Child) {
    let (mut reader, mut last) = (sandbox.worker().await, 0);
    for reads in [1, 10, 1, 3] {
        let written = fence(writer, "cycle job 10").await;
        assert!(written > last, "{written} came after {last}");
        for _ in 0..reads {
            let read = fence(&mut reader, "read job").await;
            assert!(read > written, "{read} came after {written}");
            assert_eq!(writer.ask("try job").await, "busy");
            tell(&mut reader, "release job").await;
            last = last.max(read);
        }
        let next = fence(writer, "acquire job").await;
        assert!(next > last, "{next} came after {last}");
        assert_eq!(reader.ask("try-read job").await, "busy");
        tell(writer, "release job").await;
    }
}

#[tokio::test]
async fn a_reader_ends_a_writers_block_of_fences() {
    let sandbox = Sandbox::new();
    assert_fences_interleave(&sandbox, &mut sandbox.worker().await).await;
}

/// Two readers can write their records in either order.
#[tokio::test]
async fn a_writer_uses_no_fence_that_was_reserved_for_reading() {
    let sandbox = Sandbox::new();
    let (locks, other) = (sandbox.locker().await, sandbox.locker().await);
    for _ in 0..3 {
        drop(locks.acquire_shared("job").await.unwrap());
    }
    let path = locks.lock_path("job").unwrap();
    let record = fs::read(&path).unwrap();
    let read = other.acquire_shared("job").await.unwrap().fence().get();
    fs::write(&path, record).unwrap();
    assert!(cycle(&locks, "job", 1).await > read);
}

#[tokio::test]
async fn a_writer_waits_until_the_last_reader_is_killed() {
    let sandbox = Sandbox::new();
    let (locks, mut writer) = (sandbox.locker().await, sandbox.worker().await);
    let (mut readers, mut highest) = ([sandbox.worker().await, sandbox.worker().await], 0);
    for reader in &mut readers {
        highest = highest.max(fence(reader, "read job").await);
    }
    writer.send("acquire job").await;
    until_queued(&locks, "job", 1).await;
    for reader in &mut readers {
        assert_eq!(writer.recv_within(MOMENT).await, None);
        reader.kill().await;
    }
    assert!(writer.recv().await.parse::<u64>().unwrap() > highest);
}

#[tokio::test]
async fn readers_and_writers_of_several_processes_are_served_in_order() {
    let sandbox = Sandbox::new();
    let (locks, mut holder) = (sandbox.locker().await, sandbox.worker().await);
    let mut last = fence(&mut holder, "read job").await;
    let (mut groups, mut waiters) = (Vec::new(), 0);
    let (read, write) = ("read job", "acquire job");
    for (command, count) in [(write, 1), (read, 3), (write, 1), (write, 1), (read, 2)] {
        let mut group = Vec::new();
        for _ in 0..count {
            let mut waiter = sandbox.worker().await;
            waiter.send(command).await;
            waiters += 1;
            until_queued(&locks, "job", waiters).await;
            group.push(waiter);
        }
        groups.push(group);
    }
    let mut holders = vec![holder];
    for mut group in groups {
        assert_eq!(group[0].recv_within(MOMENT).await, None);
        assert!(locks.try_acquire_shared("job").await.unwrap().is_none());
        for holder in &mut holders {
            tell(holder, "release job").await;
        }
        let before = last;
        for waiter in &mut group {
            let granted = waiter.recv().await.parse().unwrap();
            assert!(granted > before, "{granted} came after {before}");
            last = last.max(granted);
        }
        holders = group;
    }
}

#[tokio::test]
async fn a_killed_writer_lets_the_readers_behind_it_join_the_holder() {
    let sandbox = Sandbox::new();
    let locks = sandbox.locker().await;
    let _held = locks.acquire_shared("job").await.unwrap();
    let mut waiters = Vec::new();
    for command in ["acquire job", "read job", "read job", "acquire job"] {
        let mut waiter = sandbox.worker().await;
        waiter.send(command).await;
        waiters.push(waiter);
        until_queued(&locks, "job", waiters.len()).await;
    }
    waiters[0].kill().await;
    for reader in &mut waiters[1..3] {
        reader.recv().await.parse::<u64>().unwrap();
    }
    assert!(locks.try_acquire_shared("job").await.unwrap().is_none());
    waiters[3].kill().await;
    soon(locks.acquire_shared("job")).await.map(drop).unwrap();
}

#[tokio::test]
async fn a_lockers_readers_go_before_or_after_another_process_as_they_came() {
    let sandbox = Sandbox::new();
    let (locks, mut writer) = (sandbox.locker().await, sandbox.worker().await);
    let held = sandbox.locker().await.acquire("job").await.unwrap();
    let read = || {
        let locks = locks.clone();
        Box::pin(async move { locks.acquire_shared("job").await.unwrap().fence().get() })
    };
    let mut early = Vec::new();
    for _ in 0..5 {
        let mut reader = read();
        assert_eq!(poll_immediate(&mut reader).await, None);
        early.push(tokio::spawn(reader));
    }
    until_queued(&locks, "job", 1).await;
    writer.send("cycle job 1").await;
    until_queued(&locks, "job", 2).await;
    let mut late = read();
    assert_eq!(poll_immediate(&mut late).await, None);
    let late = tokio::spawn(late);

    drop(held);
    let written: u64 = writer.recv().await.parse().unwrap();
    let early = soon(try_join_all(early)).await.unwrap();
    assert!(early.iter().all(|read| *read < written), "{early:?}");
    assert!(soon(late).await.unwrap() > written);
}

/// A waiter whose future is not polled is as good as stopped.
#[tokio::test]
async fn a_reader_passes_a_reader_that_does_not_move_and_such_a_writer_once_the_name_is_free() {
    for idle_one_writes in [false, true] {
        let sandbox = Sandbox::new();
        let (locks, other) = (sandbox.locker().await, sandbox.locker().await);
        let held = locks.acquire("job").await.unwrap();
        let (mut writer, mut first) = (sandbox.worker().await, sandbox.worker().await);
        writer.send("cycle job 1").await;
        until_queued(&locks, "job", 1).await;
        first.send("read job").await;
        until_queued(&locks, "job", 2).await;
        let mut idle = Box::pin(async {
            match idle_one_writes {
                true => other.acquire("job").await,
                false => other.acquire_shared("job").await,
            }
        });
        tokio::select! {
            _ = &mut idle => panic!("a held name was granted"),
            () = until_queued(&locks, "job", 3) => {}
        }
        drop(held);
        first.recv().await.parse::<u64>().unwrap();
        let mut late = Box::pin(locks.acquire_shared("job"));
        if idle_one_writes {
            timeout(MOMENT, &mut late).await.unwrap_err();
            tell(&mut first, "release job").await;
        }
        let late = soon(late).await.unwrap();
        assert_eq!(sandbox.worker().await.ask("try job").await, "busy");
        drop(late);
        soon(idle).await.map(drop).unwrap();
    }
}

#[tokio::test]
async fn no_clean_up_removes_a_lock_file_under_a_reader() {
    let sandbox = Sandbox::new();
    let (locks, other) = (sandbox.locker().await, sandbox.locker().await);
    let held = locks.acquire_shared("job").await.unwrap();
    drop(other.acquire_shared("job").await.unwrap());
    drop(other);
    sandbox.sweep_by(sandbox.locker()).await;
    held.extend().await.unwrap();
    assert_eq!(sandbox.worker().await.ask("try job").await, "busy");
    drop((held, locks));
    eventually(|| leftovers(&sandbox).is_empty()).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn readers_that_only_try_never_refuse_each_other() {
    let (sandbox, mut lockers) = (Sandbox::new(), Vec::new());
    for _ in 0..4 {
        lockers.push(sandbox.locker().await);
    }
    let tries = lockers.iter().cycle().take(12).cloned().map(|locks| {
        tokio::spawn(async move {
            for _ in 0..50 {
                assert!(locks.try_acquire_shared("job").await.unwrap().is_some());
            }
        })
    });
    try_join_all(tries).await.unwrap();
}

/// Two processes read in a tight loop while those of `writers` count and are killed.
pub(crate) async fn read_beside(writers: &Path) {
    let sandbox = Sandbox::new();
    fs::write(sandbox.root.join("log"), "").unwrap();
    let mut readers = [sandbox.worker().await, sandbox.worker().await];
    for reader in &mut readers {
        tell(
            reader,
            &format!("start auditing {}", sandbox.root.display()),
        )
        .await;
    }
    crate::processes::count_together(&sandbox, &[writers], "counting", 5).await;
    for reader in &mut readers {
        tell(reader, "abort").await;
    }
}

#[tokio::test]
async fn busy_readers_neither_overlap_writers_nor_starve_them() {
    read_beside(WORKER.as_ref()).await;
}
