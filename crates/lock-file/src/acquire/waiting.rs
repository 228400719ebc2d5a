//! How a waiter sleeps between attempts.

use std::time::Duration;

use tokio::time::{Instant, sleep_until, timeout_at};

use super::{pending_lock::PendingLock, request::Request};
use crate::{failure::Result, os::Watch, store::Store};

/// The sleeps after a change that brought no news. A dying process's files are reported closed
/// just before they are unlocked, and the second waiter must see whether the first has come.
const RECHECKS: [Duration; 3] = [
    Duration::from_millis(1),
    Duration::from_millis(8),
    Duration::from_millis(64),
];

/// The longest sleep with a watch, which misses only what is rare: `flock -u`, a directory that is
/// moved, or two stopped waiters in a row.
const WATCHED_POLL: Duration = Duration::from_millis(500);

const UNWATCHED_POLL: Duration = Duration::from_millis(4);

/// The first waiter must look often enough not to be taken for a stopped one.
const SLOWEST_UNWATCHED_POLL: Duration = Duration::from_millis(20);

/// Sleeps until another attempt could end differently, and gives the watch that it used.
pub(super) async fn until_news(
    store: &Store,
    request: &mut Request,
    pending: &PendingLock,
) -> Result<Option<Watch>> {
    // Watch, then check.
    let watch = store.watcher.watch(&request.watched());
    let longest = match (&watch, store.poll_interval) {
        (Some(_), set) => set.unwrap_or(WATCHED_POLL),
        (None, set) => set.unwrap_or(UNWATCHED_POLL).min(SLOWEST_UNWATCHED_POLL),
    };
    let pause = |looks| {
        RECHECKS
            .get(looks)
            .map_or(longest, |it: &Duration| longest.min(*it))
    };
    // A waiter that is not first may have met another's look at a lock that is free.
    let mut looks = if request.is_first() {
        RECHECKS.len()
    } else {
        1
    };
    let (mut due, mut overdue) = (Instant::now() + pause(looks), false);
    while !request.has_news(pending, overdue)? {
        let changed = match &watch {
            Some(watch) => timeout_at(due, watch.changed()).await.is_ok(),
            None => {
                sleep_until(due).await;
                false
            }
        };
        looks = if changed { 0 } else { looks.saturating_add(1) };
        let now = Instant::now();
        overdue = now >= due;
        // A stream of changes must not put a look off for ever.
        due = if overdue {
            now + pause(looks)
        } else {
            due.min(now + pause(looks))
        };
    }
    Ok(watch)
}
