//! The marks of periodic jobs, between processes and on the disk.

use std::{fs, path::PathBuf};

use lock_core::{Fence, Lease, LockError, Mark, MarkStore};

use crate::support::*;

const HOUR: u64 = 3_600_000_000;

/// The directory of the mark of `nightly-backup`.
pub(crate) fn mark_dir(sandbox: &Sandbox) -> PathBuf {
    let stem = "38b131d22186765aa9d450a07d8ed835b4200ad89146a02e3844e777a4cac428";
    sandbox.dir.join(format!("{stem}.mark"))
}

/// Starts twenty processes, fires the hourly job in each, kills them, and counts who ran it.
async fn fire_twenty(sandbox: &Sandbox) -> usize {
    let mut workers = Vec::new();
    for _ in 0..20 {
        workers.push(sandbox.worker().await);
    }
    for worker in &mut workers {
        worker.send("once digest 3600").await;
    }
    let mut runs = 0;
    for worker in &mut workers {
        match &*worker.recv().await {
            "ran" => runs += 1,
            reply => assert_eq!(reply, "skipped"),
        }
        worker.kill().await;
    }
    runs
}

#[tokio::test]
async fn twenty_processes_run_an_hourly_job_once_also_across_a_restart() {
    let hour = || Fence::from_clock().get() / HOUR;
    let runs = loop {
        let (sandbox, started) = (Sandbox::new(), hour());
        let first = fire_twenty(&sandbox).await;
        sandbox.sweep_by(sandbox.locker()).await;
        let runs = [first, fire_twenty(&sandbox).await];
        if hour() == started {
            break runs;
        }
    };
    assert_eq!(runs, [1, 0]);
}

#[tokio::test]
async fn a_process_that_is_killed_in_the_job_leaves_the_period_open() {
    let sandbox = Sandbox::new();
    let (mut doomed, mut next) = (sandbox.worker().await, sandbox.worker().await);
    let mut lines = [
        doomed.ask("start running-once job").await,
        doomed.recv().await,
    ];
    lines.sort();
    assert_eq!(lines, ["ok", "running"]);
    assert_eq!(next.ask("once job").await, "skipped");
    doomed.kill().await;
    fence(&mut next, "cycle job 1").await;
    assert_eq!(next.ask("once job").await, "ran");
}

#[tokio::test]
async fn a_mark_is_a_file_named_by_the_last_fence_and_the_time() {
    let sandbox = Sandbox::new();
    drop(sandbox.locker().await);
    let ledger = "ledger/v1-8000000000000000-8000000000000500-ce62a380";
    fs::rename(sandbox.ledger_file(), sandbox.dir.join(ledger)).unwrap();
    let locks = sandbox.locker().await;
    let (dir, lease) = (mark_dir(&sandbox), locks.acquire("nightly-backup").await);
    let (lease, mark) = (lease.unwrap(), Mark::new(1_800_000_000_000_000).unwrap());
    assert_eq!(locks.read_mark(&lease).await.unwrap(), None);
    assert_eq!(entries(&dir), [dir.join("v1-8000000000000501-0-55e880fb")]);
    locks.raise_mark(&lease, mark).await.unwrap();
    let raised = dir.join("v1-8000000000000501-1800000000000000-373002be");
    assert_eq!(entries(&dir), std::slice::from_ref(&raised));

    // As a later holder's read leaves it, when this holder has yet to learn of its loss.
    let later = dir.join("v1-8000000000000502-1800000000000000-56750c77");
    fs::rename(raised, &later).unwrap();
    let refused = locks.raise_mark(&lease, Mark::new(i64::MAX).unwrap()).await;
    assert!(
        matches!(refused, Err(LockError::StaleFence { .. })),
        "{refused:?}"
    );
    assert_eq!(entries(&dir), [later]);
    lease.release().await.unwrap();
}

#[tokio::test]
async fn a_damaged_mark_is_an_error_and_is_left_as_it_is() {
    for damage in ["name", "content", "second", "version"] {
        let sandbox = Sandbox::new();
        let mut worker = sandbox.worker().await;
        assert_eq!(worker.ask("once nightly-backup").await, "ran");
        let dir = mark_dir(&sandbox);
        let [file] = entries(&dir).try_into().unwrap();
        let (done, cause) = match damage {
            "name" => (
                fs::rename(file, dir.join("v1-1-1-00000000")),
                "mark is damaged",
            ),
            "content" => (fs::write(file, "x"), "not an empty file"),
            "second" => (fs::write(dir.join("v1-0-0-ffb81bd3"), ""), "more than one"),
            _ => (fs::rename(file, dir.join("v2-1")), "newer format 2"),
        };
        done.unwrap();
        let before = entries(&dir);
        assert_error(
            &worker.ask("once nightly-backup").await,
            FAILED,
            &dir,
            cause,
        );
        assert_eq!(entries(&dir), before);
        assert_eq!(sandbox.worker().await.ask("once other").await, "ran");
        fs::remove_dir_all(dir).unwrap();
        assert_eq!(worker.ask("once nightly-backup").await, "ran");
    }
}
