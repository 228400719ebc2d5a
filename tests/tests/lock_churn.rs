//! A program of its own, since `holders` can fail in any test that runs beside this one.

#![cfg(target_os = "linux")]

use std::{
    fs::File,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    thread,
};

use lock_core::Inspect;
use lock_file::FileLocker;

/// The kernel's list is then many pages long, and shifts between the reads of it.
#[tokio::test]
async fn a_holder_is_never_missed_among_locks_that_come_and_go() {
    let sandbox = tempfile::tempdir().unwrap();
    let locks = FileLocker::open(sandbox.path().join("locks"))
        .await
        .unwrap();
    let mut leases = Vec::new();
    for n in 0..150 {
        leases.push(locks.acquire(&n.to_string()).await.unwrap());
    }
    let create = |n| File::create(sandbox.path().join(format!("other-{n}"))).unwrap();
    let others: Vec<_> = (0..40).map(create).collect();
    let done = std::sync::Arc::new(AtomicBool::new(false));
    let churn = thread::spawn({
        let (done, began) = (done.clone(), std::time::Instant::now());
        move || {
            while !done.load(SeqCst) && began.elapsed() < lock_tests::PATIENCE {
                others.iter().for_each(|file| file.lock().unwrap());
                others.iter().for_each(|file| file.unlock().unwrap());
            }
        }
    });
    let mut found = Vec::new();
    for n in 0..150 {
        // It may fail where the locks change too fast.
        found.extend(locks.holders(&n.to_string()).await.map(|all| all.len()));
    }
    done.store(true, SeqCst);
    churn.join().unwrap();
    assert!(
        found.len() > 50 && found.iter().all(|count| *count == 1),
        "{found:?}"
    );
}
