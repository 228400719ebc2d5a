//! Cuts a waiter's sleep short when one of its files changes. It is only a hint: where inotify
//! cannot be had, the waiter just polls.
//!
//! One thread serves all of a locker's waiters, and ends soon after the last. Tokio's reactor
//! would save that thread, but it panics on a runtime that was built without I/O.

use std::{
    collections::HashMap,
    mem::MaybeUninit,
    os::fd::OwnedFd,
    path::Path,
    sync::{Arc, Mutex},
    thread,
    time::Duration,
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    fs::inotify::{self, CreateFlags, Reader, WatchFlags},
};
use tokio::sync::Notify;

use super::Changes;
use crate::locked;

/// How long the thread stays without a watch.
const LINGER: Duration = Duration::from_millis(100);

/// How long it sleeps with one. Ending a watch wakes it, unless the kernel ended that first.
const LONGEST_SLEEP: Duration = Duration::from_secs(10);

#[derive(Clone, Default)]
pub(crate) struct Watcher(Arc<Mutex<Option<Running>>>);

struct Running {
    inotify: Arc<OwnedFd>,
    /// A locker has one waiter for a name, and so one for a file.
    waiters: HashMap<i32, Arc<Notify>>,
}

/// One waiter's files, watched until this is dropped.
pub(crate) struct Watch {
    watcher: Watcher,
    ids: Vec<i32>,
    changed: Arc<Notify>,
}

impl Watcher {
    /// Watches all of `files`, or none.
    pub(crate) fn watch(&self, files: &[(&Path, Changes)]) -> Option<Watch> {
        let mut watch = Watch {
            watcher: self.clone(),
            ids: Vec::new(),
            changed: Arc::default(),
        };
        let mut running = locked(&self.0);
        if running.is_none() {
            *running = self.start();
        }
        let Running { inotify, waiters } = running.as_mut()?;
        for (path, changes) in files {
            let events = match changes {
                Changes::Announced => WatchFlags::ATTRIB,
                Changes::All => WatchFlags::ATTRIB | WatchFlags::CLOSE,
            };
            let id = inotify::add_watch(&*inotify, *path, events | WatchFlags::DONT_FOLLOW).ok()?;
            waiters.insert(id, Arc::clone(&watch.changed));
            watch.ids.push(id);
        }
        Some(watch)
    }

    fn start(&self) -> Option<Running> {
        let inotify = Arc::new(inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok()?);
        let (watcher, fd) = (self.clone(), Arc::clone(&inotify));
        let thread = thread::Builder::new().name("lock-file-watch".to_owned());
        thread.spawn(move || watcher.wake_waiters(&fd)).ok()?;
        let waiters = HashMap::new();
        Some(Running { inotify, waiters })
    }

    fn wake_waiters(&self, inotify: &OwnedFd) {
        let mut buffer = [MaybeUninit::uninit(); 1024];
        let mut events = Reader::new(inotify, &mut buffer);
        let mut sleep = LINGER;
        loop {
            let timeout = Timespec::try_from(sleep).ok();
            let ready = poll(&mut [PollFd::new(inotify, PollFlags::IN)], timeout.as_ref());
            while let Ok(event) = events.next() {
                let waiter = (locked(&self.0).as_ref())
                    .and_then(|running| running.waiters.get(&event.wd()).cloned());
                waiter.inspect(|waiter| waiter.notify_one());
            }
            let mut running = locked(&self.0);
            let unused = running.as_ref().is_none_or(|it| it.waiters.is_empty());
            if unused && !matches!(ready, Ok(1..)) {
                *running = None;
                return;
            }
            sleep = if unused { LINGER } else { LONGEST_SLEEP };
        }
    }
}

impl Watch {
    /// Resolves if a file has changed since this last did.
    pub(crate) async fn changed(&self) {
        self.changed.notified().await;
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        if let Some(running) = &mut *locked(&self.watcher.0) {
            for id in &self.ids {
                running.waiters.remove(id);
                let _ = inotify::remove_watch(&*running.inotify, *id);
            }
        }
    }
}
