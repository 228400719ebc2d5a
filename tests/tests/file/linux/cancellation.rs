//! Futures that are dropped while the blocking pool works for them.

use lock_core::Lease;

use super::support::*;

#[tokio::test]
async fn a_call_dropped_in_a_slow_step_frees_the_lock_at_once_and_spoils_no_later_lease() {
    let sandbox = Sandbox::new();
    let locks = sandbox.locker().await;
    let path = locks.lock_path("job").unwrap();
    let mut worker = sandbox.stalled_worker("start waiting job").await;
    assert!(is_locked(&path));
    tell(&mut worker, "abort").await;
    assert!(!is_locked(&path));

    cycle(&locks, "job", 10).await;
    let lease = locks.acquire("job").await.unwrap();
    sandbox.fault("stalled-sync", false);
    // The worker has one blocking thread, so the abandoned step ends before this begins.
    assert_eq!(worker.ask("try job").await, "busy");
    lease.release().await.unwrap();
    let theirs = fence(&mut worker, "cycle job 1").await;
    assert!(theirs > lease.fence().get());
    assert!(cycle(&locks, "job", 1).await > theirs);
}

#[tokio::test]
async fn the_next_task_does_not_share_an_abandoned_steps_descriptor() {
    let sandbox = Sandbox::new();
    let locks = sandbox.locker().await;
    let mut worker = sandbox.stalled_worker("start waiting job").await;
    tell(&mut worker, "abort").await;
    worker.send("acquire job").await;
    sandbox.fault("stalled-sync", false);
    worker.recv().await.parse::<u64>().unwrap();
    assert!(locks.try_acquire("job").await.unwrap().is_none());
}

#[tokio::test]
async fn waits_that_time_out_pin_no_thread() {
    let sandbox = Sandbox::new();
    let mut worker = sandbox.worker().await;
    let _lease = sandbox.locker().await.acquire("job").await.unwrap();
    tell(&mut worker, "time-out job 1000").await;
    // The main thread, the runtime's worker and its one blocking thread.
    let threads = format!("/proc/{}/task", worker.id());
    eventually(|| entries(threads.as_ref()).len() <= 3).await;
    assert!(worker.finish().await.success());
}
