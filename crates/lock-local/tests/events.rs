//! The tracing events, as a subscriber prints them.

use std::{cell::RefCell, io, sync::Once, time::Duration};

use lock_core::Lease;
use lock_local::LocalLocker;
use tokio::time::sleep;
use tracing::Level;

const TTL: Duration = Duration::from_secs(10);

thread_local! {
    // Each test has one thread, and so one log.
    static LOG: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

struct Log;

impl io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        LOG.with_borrow_mut(|log| log.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn traced_locker() -> LocalLocker {
    static SUBSCRIBE: Once = Once::new();
    SUBSCRIBE.call_once(|| {
        let subscriber = tracing_subscriber::fmt().with_max_level(Level::DEBUG);
        let subscriber = subscriber.with_ansi(false).without_time();
        subscriber.with_writer(|| Log).init();
    });
    LocalLocker::new(TTL).unwrap()
}

/// Compares the log with each event's level, message and fields after the name.
#[track_caller]
fn assert_logged(name: &str, events: &[(&str, &str, String)]) {
    let log = String::from_utf8(LOG.take()).unwrap();
    let expected = events.iter().map(|(level, message, fields)| {
        let line = format!("{level} fenced_lock: {message} backend=\"local\" name={name} {fields}");
        line.trim().to_owned()
    });
    let found: Vec<_> = log.lines().map(str::trim).collect();
    assert_eq!(found, expected.collect::<Vec<_>>());
}

#[tokio::test(start_paused = true)]
async fn waits_grants_and_releases_are_debug_events() {
    let locker = traced_locker();
    let first = locker.acquire("a").await.unwrap();
    let (second, ()) = tokio::join!(locker.acquire("a"), async {
        sleep(Duration::from_secs(3)).await;
        first.release().await.unwrap();
    });
    let (a, b) = (first.fence(), second.unwrap().fence());
    drop(first);
    let events = [
        ("DEBUG", "granted", format!("fence={a} waited=0ns")),
        ("DEBUG", "waiting", String::new()),
        ("DEBUG", "released", format!("fence={a} held=3s")),
        ("DEBUG", "granted", format!("fence={b} waited=3s")),
        ("DEBUG", "released", format!("fence={b} held=0ns")),
    ];
    assert_logged("\"a\"", &events);
}

#[tokio::test(start_paused = true)]
async fn a_take_over_and_its_loss_are_warned_of_once() {
    let locker = traced_locker();
    let old = locker.acquire("a").await.unwrap();
    LOG.take();
    let new = locker.acquire("a").await.unwrap();
    old.extend().await.unwrap_err();
    old.release().await.unwrap_err();
    let (a, b) = (old.fence(), new.fence());
    drop(old);
    let events = [
        ("DEBUG", "waiting", String::new()),
        ("WARN", "taken over", format!("fence={a}")),
        ("DEBUG", "granted", format!("fence={b} waited=10s")),
        ("WARN", "lost", format!("fence={a} held=10s reason=expired")),
    ];
    assert_logged("\"a\"", &events);
}

#[tokio::test(start_paused = true)]
async fn dropping_an_expired_lease_warns_with_the_name_escaped() {
    let locker = traced_locker();
    let lease = locker.acquire("a\n\u{1b}[2J\"").await.unwrap();
    let a = lease.fence();
    sleep(TTL * 2).await;
    drop(lease);
    let events = [
        ("DEBUG", "granted", format!("fence={a} waited=0ns")),
        ("WARN", "expired", format!("fence={a}")),
        ("WARN", "lost", format!("fence={a} held=20s reason=expired")),
    ];
    assert_logged(r#""a\n\u{1b}[2J\"""#, &events);
}
