//! Test vectors for what is stored. Changing any of them needs a new format version.

use std::fs;

use lock_core::{Fence, Lease};

use crate::support::*;

#[tokio::test]
async fn a_lock_file_is_named_by_the_sha256_of_its_name() {
    let sandbox = Sandbox::new();
    let locks = sandbox.locker().await;
    for (name, stem) in [
        (
            "nightly-backup",
            "38b131d22186765aa9d450a07d8ed835b4200ad89146a02e3844e777a4cac428",
        ),
        (
            "../é\0",
            "fbe65e6c8430d18f9a47f794c72f27f14d495faf9397fbbc3a8d37985a9f384d",
        ),
    ] {
        let path = sandbox.dir.join(format!("{stem}.lock"));
        assert_eq!(locks.lock_path(name).unwrap(), path);
        let _lease = locks.acquire(name).await.unwrap();
        assert!(is_locked(&path));
    }
    assert!(shown(locks.lock_path("")).starts_with("LOCK_NAME_REJECTED"));
}

#[tokio::test]
async fn a_version_1_ledger_is_continued_from_its_ceiling() {
    let sandbox = Sandbox::new();
    drop(sandbox.locker().await);
    // Far ahead of the clock, and with its counter behind, as after a power loss.
    let state = |name: &str| sandbox.dir.join("ledger").join(name);
    let old = state("v1-8000000000000000-8000000000000500-ce62a380");
    fs::rename(sandbox.ledger_file(), old).unwrap();

    let locks = sandbox.locker().await;
    let lifted = state("v1-8000000000000500-8000000000000500-b67d0b50");
    assert_eq!(sandbox.ledger_file(), lifted);
    let lease = locks.acquire("job").await.unwrap();
    assert_eq!(lease.fence().get(), 8_000_000_000_000_501);
}

#[tokio::test]
async fn a_record_is_the_last_fence_of_a_block_in_eight_big_endian_bytes() {
    let sandbox = Sandbox::new();
    let locks = sandbox.locker().await;
    let path = locks.lock_path("job").unwrap();
    let first = cycle(&locks, "job", 1).await;
    assert_eq!(fs::read(&path).unwrap(), []);
    // Fences stay behind the clock, so only then is there room for a whole second block, of four.
    eventually(|| Fence::from_clock().get() > first + 100).await;
    let second = cycle(&locks, "job", 1).await;
    assert_eq!(fs::read(&path).unwrap(), (second + 3).to_be_bytes());
}

#[tokio::test]
async fn a_ledger_at_the_last_fence_grants_no_more() {
    let sandbox = Sandbox::new();
    drop(sandbox.locker().await);
    let full = sandbox
        .dir
        .join("ledger/v1-9223372036854775807-9223372036854775807-9950a334");
    fs::rename(sandbox.ledger_file(), full).unwrap();
    let outcome = sandbox.locker().await.acquire("job").await;
    assert_error(&shown(outcome), FAILED, &sandbox.dir, "no fences left");
}

#[tokio::test]
async fn waiters_lock_the_marker_and_then_tickets_numbered_by_the_clock_or_the_last() {
    let sandbox = Sandbox::new();
    let locks = sandbox.locker().await;
    let _lease = locks.acquire("nightly-backup").await.unwrap();
    let stem = "38b131d22186765aa9d450a07d8ed835b4200ad89146a02e3844e777a4cac428";
    let [marker, queue] = ["next", "queue"].map(|end| sandbox.dir.join(format!("{stem}.{end}")));
    let mut first = sandbox.worker().await;
    tell(&mut first, "start waiting nightly-backup").await;
    until_queued(&locks, "nightly-backup", 1).await;
    assert!(marker.exists() && !queue.exists());

    let (mut second, before) = (sandbox.worker().await, Fence::from_clock().get());
    tell(&mut second, "start waiting nightly-backup").await;
    until_queued(&locks, "nightly-backup", 2).await;
    let [by_clock] = entries(&queue).try_into().unwrap();
    let name = by_clock.file_name().unwrap().to_str().unwrap();
    let number = u64::from_str_radix(&name[..16], 16).unwrap();
    assert!(
        (before..Fence::from_clock().get()).contains(&number),
        "{name}"
    );

    let foreign = queue.join("700000000000001f-anything.at-all");
    let ticket = fs::File::create(&foreign).unwrap();
    ticket.lock().unwrap();
    let mut third = sandbox.worker().await;
    tell(&mut third, "start waiting nightly-backup").await;
    until_queued(&locks, "nightly-backup", 4).await;
    let ours = entries(&queue)
        .into_iter()
        .find(|it| ![&foreign, &by_clock].contains(&it))
        .unwrap();
    let name = ours.file_name().unwrap().to_str().unwrap();
    let id = name.strip_prefix("7000000000000020-").expect(name);
    assert!(
        id.len() == 16 && u64::from_str_radix(id, 16).is_ok(),
        "{name}"
    );

    let (earlier, mut reader) = (entries(&queue), sandbox.worker().await);
    reader.send("read nightly-backup").await;
    until_queued(&locks, "nightly-backup", 5).await;
    let readers = entries(&queue).into_iter().find(|it| !earlier.contains(it));
    let name = readers.as_ref().and_then(|it| it.file_name()?.to_str());
    let id = name.and_then(|it| {
        it.strip_prefix("7000000000000021-")?
            .strip_suffix(".shared")
    });
    assert_eq!(id.map(str::len), Some(16), "{name:?}");
}
