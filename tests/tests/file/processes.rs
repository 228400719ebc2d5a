//! Exclusion and fairness between processes that die, stop and compete.

use std::{fs, time::Duration};

use lock_core::{Lease, LockerExt};
use lock_tests::child::Child;
use rustix::process::{Pid, Signal, kill_process};
use tokio::{
    process::Command,
    time::{sleep, timeout},
};

use crate::support::*;

/// Runs eight workers at `task` and kills one `kills` times. Checks that each saw the count that
/// the one before it left, and had a higher fence.
async fn count_together(task: &str, kills: usize) {
    let site = Site::new();
    let (counter, log) = (site.root.join("counter"), site.root.join("log"));
    fs::write(&counter, "0").unwrap();
    fs::write(&log, "").unwrap();
    let start = async || {
        let mut worker = site.worker().await;
        tell(
            &mut worker,
            &format!("start {task} {}", site.root.display()),
        )
        .await;
        worker
    };
    let kill = async |mut worker: Child| {
        worker.kill().await;
        assert_eq!(worker.next_line().await, None, "the worker had an error");
    };
    let progress = async |lines: u64| {
        let goal = fs::metadata(&log).unwrap().len() + lines * 32;
        eventually(|| fs::metadata(&log).unwrap().len() >= goal).await;
    };

    let mut workers = Vec::new();
    for _ in 0..8 {
        workers.push(start().await);
    }
    let mut random = fastrand::Rng::with_seed(3);
    for _ in 0..kills {
        progress(random.u64(1..100)).await;
        kill(workers.swap_remove(random.usize(..8))).await;
        workers.push(start().await);
    }
    progress(2000).await;
    for worker in workers {
        kill(worker).await;
    }

    let (mut last_count, mut last_fence, mut lines) = (0, 0, 0);
    for line in fs::read_to_string(&log).unwrap().lines() {
        let mut numbers = line.split_whitespace().map(|n| n.parse::<usize>().unwrap());
        let (count, fence) = (numbers.next().unwrap(), numbers.next().unwrap());
        assert!(count > last_count, "an update was lost at {count}");
        assert!(fence > last_fence, "{fence} came after {last_fence}");
        (last_count, last_fence, lines) = (count, fence, lines + 1);
    }
    // A worker may be killed between its update and its line.
    let total: usize = fs::read_to_string(counter).unwrap().parse().unwrap();
    assert!((lines..=lines + kills + 8).contains(&total));
}

#[tokio::test]
async fn no_update_is_lost_while_processes_are_killed() {
    count_together("counting", 60).await;
}

#[tokio::test]
async fn spinning_tries_never_overlap_while_lock_files_are_removed() {
    count_together("counting-by-try", 10).await;
}

#[tokio::test]
async fn a_stopped_holder_keeps_its_lock_and_a_killed_one_frees_it_at_once() {
    let site = Site::new();
    let (locks, mut holder) = (site.locker().await, site.worker().await);
    let held = fence(&mut holder, "acquire job").await;
    holder.stop();
    assert!(timeout(MOMENT, locks.acquire("job")).await.is_err());
    assert!(locks.try_acquire("job").await.unwrap().is_none());
    holder.kill().await;
    let lease = locks.try_acquire("job").await.unwrap().unwrap();
    assert!(lease.fence().get() > held);
}

#[tokio::test]
async fn a_stopped_or_killed_waiter_blocks_nobody() {
    for way in ["acquire", "try", "short waits", "kill"] {
        let site = Site::new();
        let (locks, mut waiter) = (site.locker().await, site.worker().await);
        let lease = locks.acquire("job").await.unwrap();
        tell(&mut waiter, "start waiting job").await;
        until_in_line(&locks, "job").await;
        waiter.stop();
        drop(lease);
        match way {
            "try" => assert!(locks.try_acquire("job").await.unwrap().is_some()),
            "short waits" => {
                let wait = Duration::from_millis(10);
                soon(async { while locks.acquire_timeout("job", wait).await.is_err() {} }).await;
            }
            "kill" => waiter.kill().await,
            _ => {}
        }
        cycle(&locks, "job", 1).await;
        let marker = locks.lock_path("job").unwrap().with_extension("next");
        assert!(!marker.exists(), "{way}: later grants would be slow too");
    }
}

#[tokio::test]
async fn a_process_stopped_at_any_point_holds_up_no_other_name() {
    let site = Site::new();
    let mut worker = site.worker().await;
    tell(&mut worker, "start churning").await;
    let mut last = 0;
    for _ in 0..100 {
        sleep(Duration::from_millis(1)).await;
        worker.stop();
        let next = cycle(&soon(site.locker()).await, "job", 1).await;
        assert!(next > last);
        last = next;
        worker.resume();
    }
    tell(&mut worker, "abort").await;
}

#[tokio::test]
async fn tight_loops_in_other_processes_do_not_starve_a_waiter() {
    for (task, hogs) in [("hogging", 1), ("hogging-by-try", 1), ("hogging", 4)] {
        let site = Site::new();
        let (locks, mut workers) = (site.locker().await, Vec::new());
        for _ in 0..hogs {
            let mut hog = site.worker().await;
            tell(&mut hog, &format!("start {task} job")).await;
            workers.push(hog);
        }
        for _ in 0..20 {
            sleep(Duration::from_millis(5)).await;
            cycle(&locks, "job", 1).await;
        }
        for mut hog in workers {
            tell(&mut hog, "abort").await;
        }
    }
}

#[tokio::test]
async fn a_holder_that_comes_straight_back_lets_a_waiter_go_first() {
    let site = Site::new();
    let (locks, mut waiter) = (site.locker().await, site.worker().await);
    cycle(&locks, "job", 10).await;
    let lease = locks.acquire("job").await.unwrap();
    tell(&mut waiter, "start waiting job").await;
    until_in_line(&locks, "job").await;
    // A waiter that cannot take the lock shows, with no race, how long it is left free.
    waiter.stop();
    drop(lease);
    let start = std::time::Instant::now();
    cycle(&locks, "job", 1).await;
    assert!(start.elapsed() >= Duration::from_millis(50));
}

#[tokio::test]
async fn a_release_wakes_a_waiter_before_its_next_poll() {
    let site = Site::new();
    let patient = lock_file::FileLocker::builder(&site.dir).poll_interval(Duration::MAX);
    let (locks, mut holder) = (patient.open().await.unwrap(), site.worker().await);
    fence(&mut holder, "acquire job").await;
    tokio::join!(cycle(&locks, "job", 1), async {
        until_in_line(&locks, "job").await;
        sleep(MOMENT).await;
        tell(&mut holder, "release job").await;
    });
}

#[tokio::test]
async fn a_spawned_child_does_not_keep_a_killed_holders_lock() {
    let site = Site::new();
    let (locks, mut holder) = (site.locker().await, site.worker().await);
    fence(&mut holder, "acquire job").await;
    let child = Pid::from_raw(holder.ask("spawn").await.parse().unwrap()).unwrap();
    holder.kill().await;
    // The child may still be closing descriptors in its `exec`.
    let freed = timeout(lock_tests::PATIENCE, locks.acquire("job")).await;
    kill_process(child, Signal::KILL).expect("the child was still running");
    freed.unwrap().unwrap().release().await.unwrap();
}

#[tokio::test]
async fn a_forked_child_does_not_keep_a_released_lock() {
    let site = Site::new();
    let (locks, mut holder) = (site.locker().await, site.faulty_worker().await);
    site.fault("fork", true);
    fence(&mut holder, "acquire job").await;
    tokio::join!(cycle(&locks, "job", 1), async {
        until_in_line(&locks, "job").await;
        tell(&mut holder, "release job").await;
    });
}

#[tokio::test]
async fn the_flock_command_and_a_lease_exclude_each_other() {
    let site = Site::new();
    let locks = site.locker().await;
    let path = locks.lock_path("job").unwrap();
    let try_flock = async || {
        let mut flock = Command::new("flock");
        let status = flock.arg("--nonblock").arg(&path).arg("true").status();
        status.await.unwrap().code()
    };
    let lease = locks.acquire("job").await.unwrap();
    assert_eq!(try_flock().await, Some(1));
    lease.release().await.unwrap();
    assert_eq!(try_flock().await, Some(0));

    let mut script = Child::spawn(Command::new("flock").arg(&path).arg("cat"));
    assert_eq!(script.ask("inside").await, "inside");
    assert!(locks.try_acquire("job").await.unwrap().is_none());
    // Dropping a locker removes its files, but not one that is locked.
    drop((lease, locks));
    let locks = site.locker().await;
    assert!(timeout(MOMENT, locks.acquire("job")).await.is_err());
    assert!(script.finish().await.success());
    cycle(&locks, "job", 1).await;
}

#[tokio::test]
async fn the_documented_script_survives_the_removal_of_its_file() {
    let site = Site::new();
    let page = include_str!("../../../docs/file.md");
    let (_, script) = page.split_once("```sh\n").unwrap();
    let (script, _) = script.split_once("```").unwrap();
    let script = script.replace("/var/lib/backup/locks", "\"$0\"") + "exec cat";

    let locks = site.locker().await;
    let path = locks.lock_path("nightly-backup").unwrap();
    let lease = locks.acquire("nightly-backup").await.unwrap();
    let mut script = Child::spawn(Command::new("sh").args(["-c", &script]).arg(&site.dir));
    script.send("inside").await;
    assert_eq!(script.recv_within(MOMENT).await, None);
    fs::remove_file(&path).unwrap();
    drop(lease);
    assert_eq!(script.recv().await, "inside");
    assert!(locks.try_acquire("nightly-backup").await.unwrap().is_none());
}

#[tokio::test]
async fn a_relative_path_means_the_same_after_a_change_of_directory() {
    let site = Site::new();
    let mut worker = opened(worker_on("locks".as_ref()).current_dir(&site.root)).await;
    let lease = site.locker().await.acquire("job").await.unwrap();
    tell(&mut worker, "cd locks/ledger").await;
    assert_eq!(worker.ask("try job").await, "busy");
    drop(lease);
    fence(&mut worker, "acquire job").await;
    tell(&mut worker, "release job").await;
}

#[tokio::test]
async fn a_waiter_whose_blocking_pool_lags_is_not_starved() {
    let site = Site::new();
    let (locks, waiter) = (site.locker().await, site.locker().await);
    let mut held = locks.acquire("job").await.unwrap();
    let mut wait = tokio::task::spawn_blocking(move || {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime
            .enable_all()
            .max_blocking_threads(1)
            .build()
            .unwrap();
        // Every step then waits for longer than the courtesy lasts.
        runtime.spawn(async {
            while tokio::task::spawn_blocking(|| std::thread::sleep(MOMENT))
                .await
                .is_ok()
            {}
        });
        runtime.block_on(async {
            tokio::task::yield_now().await;
            waiter.acquire_timeout("job", MOMENT * 50).await.map(drop)
        })
    });
    loop {
        match timeout(Duration::from_millis(20), &mut wait).await {
            Ok(waited) => return waited.unwrap().unwrap(),
            Err(_) => drop(held),
        }
        held = locks.acquire("job").await.unwrap();
    }
}
