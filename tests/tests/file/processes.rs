//! Exclusion and fairness between processes that die and compete.

use std::{fs, path::Path, time::Duration};

use futures_util::future::try_join_all;
use lock_core::LockerExt;
use lock_tests::child::Child;
use tokio::{process::Command, time::sleep};

use crate::support::*;

/// Runs eight workers, of each of `programs` in turn, at `task` and kills one `kills` times. Checks that each saw the count that
/// the one before it left, and had a higher fence.
pub(crate) async fn count_together(
    sandbox: &Sandbox,
    programs: &[&Path],
    task: &str,
    kills: usize,
) {
    let (counter, log) = (sandbox.root.join("counter"), sandbox.root.join("log"));
    fs::write(&counter, "0").unwrap();
    fs::write(&log, "").unwrap();
    let mut programs = programs.iter().cycle();
    let mut start = async || {
        let mut worker = opened(Command::new(programs.next().unwrap()).arg(&sandbox.dir)).await;
        tell(
            &mut worker,
            &format!("start {task} {}", sandbox.root.display()),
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
    for _ in 0..if cfg!(windows) { 5 } else { 20 } {
        progress(100).await;
    }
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
    count_together(&Sandbox::new(), &[WORKER.as_ref()], "counting", 60).await;
}

#[tokio::test]
async fn spinning_tries_never_overlap_while_lock_files_are_removed() {
    count_together(&Sandbox::new(), &[WORKER.as_ref()], "counting-by-try", 10).await;
}

#[tokio::test]
async fn tight_loops_in_other_processes_do_not_starve_a_waiter() {
    for (task, hogs) in [("hogging", 1), ("hogging-by-try", 1), ("hogging", 4)] {
        let sandbox = Sandbox::new();
        let (locks, mut workers) = (sandbox.locker().await, Vec::new());
        for _ in 0..hogs {
            let mut hog = sandbox.worker().await;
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
async fn a_relative_path_means_the_same_after_a_change_of_directory() {
    let sandbox = Sandbox::new();
    let mut worker = opened(worker_on("locks".as_ref()).current_dir(&sandbox.root)).await;
    let lease = sandbox.locker().await.acquire("job").await.unwrap();
    tell(&mut worker, "cd locks/ledger").await;
    assert_eq!(worker.ask("try job").await, "busy");
    drop(lease);
    fence(&mut worker, "acquire job").await;
    tell(&mut worker, "release job").await;
}

#[tokio::test]
async fn a_waiter_whose_blocking_pool_lags_is_not_starved() {
    let sandbox = Sandbox::new();
    let (waiter, mut hogs) = (sandbox.locker().await, Vec::new());
    for _ in 0..3 {
        let mut hog = sandbox.worker().await;
        tell(&mut hog, "start hogging job").await;
        hogs.push(hog);
    }
    let wait = tokio::task::spawn_blocking(move || {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime
            .enable_all()
            .max_blocking_threads(1)
            .build()
            .unwrap();
        // Every step then waits for longer than the grace lasts.
        runtime.spawn(async {
            while tokio::task::spawn_blocking(|| std::thread::sleep(MOMENT))
                .await
                .is_ok()
            {}
        });
        runtime.block_on(async {
            tokio::task::yield_now().await;
            waiter.acquire_timeout("job", MOMENT * 100).await.map(drop)
        })
    });
    wait.await.unwrap().unwrap();
}

#[tokio::test]
async fn a_killed_holder_frees_its_lock_for_a_higher_fence() {
    let sandbox = Sandbox::new();
    let (locks, mut last) = (sandbox.locker().await, 0);
    for _ in 0..3 {
        let mut holder = sandbox.worker().await;
        let held = fence(&mut holder, "acquire job").await;
        assert!(held > last);
        assert!(locks.try_acquire("job").await.unwrap().is_none());
        holder.kill().await;
        last = cycle(&locks, "job", 10).await;
        assert!(last > held);
    }
}

/// Two lockers that both won one step of the ledger would hand out the same fences.
#[tokio::test(flavor = "multi_thread")]
async fn lockers_that_race_for_the_ledger_never_share_a_fence() {
    let sandbox = Sandbox::new();
    let mut racers = Vec::new();
    for racer in 0..6 {
        let locks = sandbox.locker().await;
        racers.push(tokio::spawn(async move {
            let mut fences = Vec::new();
            for name in 0..200 {
                fences.push(cycle(&locks, &format!("{racer}:{name}"), 1).await);
            }
            fences
        }));
    }
    let mut fences = try_join_all(racers).await.unwrap().concat();
    fences.sort_unstable();
    fences.dedup();
    assert_eq!(fences.len(), 6 * 200);
}

#[tokio::test]
async fn names_that_no_file_could_have_are_locks_of_their_own() {
    let sandbox = Sandbox::new();
    let (locks, mut holder) = (sandbox.locker().await, sandbox.worker().await);
    for name in [
        "CON", "con", "NUL", "COM1.txt", "a", "a.", "a:b", "..", "C:\\x", "*?<|>",
    ] {
        fence(&mut holder, &format!("try {name}")).await;
        assert!(locks.try_acquire(name).await.unwrap().is_none(), "{name}");
    }
}
