//! A drop under a subscriber at INFO. The level is the process's, so this is apart from `events.rs`.

use std::{
    io::sink,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use futures_util::FutureExt;
use lock_local::LocalLocker;
use tracing::Level;

const TTL: Duration = Duration::from_millis(100);
const HOUR: Duration = Duration::from_secs(3600);

#[tokio::test]
async fn a_drop_past_the_deadline_warns_whether_or_not_the_reaper_has_run() {
    static WARNINGS: AtomicUsize = AtomicUsize::new(0);
    let count = || {
        WARNINGS.fetch_add(1, Relaxed);
        sink()
    };
    let subscriber = tracing_subscriber::fmt().with_max_level(Level::INFO);
    subscriber.with_writer(count).init();
    let take = |ttl| {
        let locker = LocalLocker::new(ttl).unwrap();
        let lease = locker.acquire("a").now_or_never().unwrap().unwrap();
        (locker, lease)
    };

    // The test does not yield, like work that blocks its runtime, so no reaper runs.
    let (early, late) = (take(HOUR), take(TTL));
    std::thread::sleep(TTL);
    drop(early.1);
    assert_eq!(WARNINGS.load(Relaxed), 0);
    drop(late.1);
    assert_eq!(WARNINGS.load(Relaxed), 2, "`expired` and `lost`");

    tokio::time::pause();
    let (_locker, lease) = take(HOUR);
    tokio::time::sleep(HOUR * 2).await;
    drop(lease);
    assert_eq!(WARNINGS.load(Relaxed), 4, "under a paused clock too");
}
