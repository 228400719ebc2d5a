//! A drop under a subscriber at INFO. The level is the process's, so this is apart from `events.rs`.

use std::{
    io::sink,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use futures_util::FutureExt;
use lock_local::LocalLocker;
use tokio::time::advance;
use tracing::Level;

const TTL: Duration = Duration::from_secs(10);

#[tokio::test(start_paused = true)]
async fn a_drop_warns_from_the_deadline_on_though_the_reaper_has_not_run() {
    static WARNINGS: AtomicUsize = AtomicUsize::new(0);
    let count = || {
        WARNINGS.fetch_add(1, Relaxed);
        sink()
    };
    let subscriber = tracing_subscriber::fmt().with_max_level(Level::INFO);
    subscriber.with_writer(count).init();
    let locker = LocalLocker::new(TTL).unwrap();
    let [early, late] = ["a", "b"].map(|name| locker.acquire(name).now_or_never().unwrap());

    // The test never yields, like work that blocks its runtime.
    let tick = Duration::from_nanos(1);
    advance(TTL - tick).now_or_never();
    drop(early.unwrap());
    assert_eq!(WARNINGS.load(Relaxed), 0);
    advance(tick).now_or_never();
    drop(late.unwrap());
    assert_eq!(WARNINGS.load(Relaxed), 2, "`expired` and `lost`");
}
