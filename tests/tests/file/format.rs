//! Test vectors for what is stored. Changing any of them needs a new format version.

use std::fs;

use lock_core::{Fence, Lease};

use crate::support::*;

#[tokio::test]
async fn a_lock_file_is_named_by_the_sha256_of_its_name() {
    let site = Site::new();
    let locks = site.locker().await;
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
        let path = site.dir.join(format!("{stem}.lock"));
        assert_eq!(locks.lock_path(name).unwrap(), path);
        let _lease = locks.acquire(name).await.unwrap();
        assert!(is_locked(&path));
    }
    assert!(shown(locks.lock_path("")).starts_with("LOCK_NAME_REJECTED"));
}

#[tokio::test]
async fn a_version_1_ledger_is_continued_from_its_ceiling() {
    let site = Site::new();
    drop(site.locker().await);
    // Far ahead of the clock, and with its counter behind, as after a power loss.
    let state = |name: &str| site.dir.join("ledger").join(name);
    let old = state("v1-8000000000000000-8000000000000500-ce62a380");
    fs::rename(site.ledger_file(), old).unwrap();

    let locks = site.locker().await;
    let lifted = state("v1-8000000000000500-8000000000000500-b67d0b50");
    assert_eq!(site.ledger_file(), lifted);
    let lease = locks.acquire("job").await.unwrap();
    assert_eq!(lease.fence().get(), 8_000_000_000_000_501);
}

#[tokio::test]
async fn a_record_is_the_last_fence_of_a_block_in_eight_big_endian_bytes() {
    let site = Site::new();
    let locks = site.locker().await;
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
    let site = Site::new();
    drop(site.locker().await);
    let full = site
        .dir
        .join("ledger/v1-9223372036854775807-9223372036854775807-9950a334");
    fs::rename(site.ledger_file(), full).unwrap();
    let outcome = site.locker().await.acquire("job").await;
    assert_error(&shown(outcome), FAILED, &site.dir, "no fences left");
}
