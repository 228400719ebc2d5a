//! Descriptors follow the names in use.

use std::fs;

use super::support::*;

fn descriptors_in(sandbox: &Sandbox) -> usize {
    let targets = entries("/proc/self/fd".as_ref()).into_iter();
    let targets = targets.filter_map(|fd| fs::read_link(fd).ok());
    targets
        .filter(|path| path.starts_with(&sandbox.dir))
        .count()
}

#[tokio::test]
async fn a_hundred_thousand_names_leave_few_files_and_descriptors() {
    let sandbox = Sandbox::new();
    let locks = sandbox.locker().await;
    for index in 0..100_000 {
        cycle(&locks, &index.to_string(), 1).await;
        if index % 997 == 0 {
            eventually(|| descriptors_in(&sandbox) <= 64 && entries(&sandbox.dir).len() <= 64)
                .await;
        }
    }
    drop(locks);
    eventually(|| descriptors_in(&sandbox) == 0).await;
    assert_eq!(entries(&sandbox.dir), [sandbox.dir.join("ledger")]);
}

#[tokio::test]
async fn many_leases_that_end_together_leave_64_descriptors_at_most() {
    let sandbox = Sandbox::new();
    let (locks, mut leases) = (sandbox.locker().await, Vec::new());
    for index in 0..200 {
        leases.push(locks.acquire(&index.to_string()).await.unwrap());
    }
    assert!(descriptors_in(&sandbox) >= 200);
    drop(leases);
    assert!(descriptors_in(&sandbox) <= 64);
}
