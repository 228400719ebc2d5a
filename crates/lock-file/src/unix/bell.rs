//! Cuts a waiter's sleep short when its lock file is closed or unlinked. It is only a hint: where
//! inotify cannot be had, the waiter just polls.
//!
//! One thread listens for all of a locker's waiters, and ends soon after the last. Tokio's reactor
//! would save that thread, but it panics on a runtime that was built without I/O.

use std::{
    collections::HashMap,
    mem::MaybeUninit,
    os::fd::OwnedFd,
    path::Path,
    sync::{Arc, Mutex},
    thread,
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    fs::inotify::{self, CreateFlags, Reader, WatchFlags},
};
use tokio::sync::Notify;

use crate::locked;

/// How long the thread stays without a listener.
const LINGER: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 100_000_000,
};

#[derive(Clone, Default)]
pub(super) struct Bell(Arc<Mutex<Option<Running>>>);

struct Running {
    inotify: Arc<OwnedFd>,
    listeners: HashMap<i32, Arc<Notify>>,
}

pub(super) struct Listener<'a> {
    bell: &'a Bell,
    watch: i32,
    notify: Arc<Notify>,
}

impl Bell {
    pub(super) fn listen(&self, path: &Path) -> Option<Listener<'_>> {
        let mut running = locked(&self.0);
        if running.is_none() {
            *running = self.start();
        }
        let Running { inotify, listeners } = running.as_mut()?;
        let events = WatchFlags::CLOSE | WatchFlags::ATTRIB | WatchFlags::DONT_FOLLOW;
        let watch = inotify::add_watch(&*inotify, path, events).ok()?;
        Some(Listener {
            bell: self,
            watch,
            notify: Arc::clone(listeners.entry(watch).or_default()),
        })
    }

    fn start(&self) -> Option<Running> {
        let inotify = Arc::new(inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok()?);
        let (bell, fd) = (self.clone(), Arc::clone(&inotify));
        let thread = thread::Builder::new().name("lock-file-bell".to_owned());
        thread.spawn(move || bell.ring_until_unheard(&fd)).ok()?;
        let listeners = HashMap::new();
        Some(Running { inotify, listeners })
    }

    fn ring_until_unheard(&self, inotify: &OwnedFd) {
        let mut buffer = [MaybeUninit::uninit(); 1024];
        let mut events = Reader::new(inotify, &mut buffer);
        loop {
            let ready = poll(&mut [PollFd::new(inotify, PollFlags::IN)], Some(&LINGER));
            while let Ok(event) = events.next() {
                let listener = (locked(&self.0).as_ref())
                    .and_then(|running| running.listeners.get(&event.wd()).cloned());
                listener.inspect(|listener| listener.notify_one());
            }
            let idle = !matches!(ready, Ok(1..));
            let unheard = |running: &mut Running| idle && running.listeners.is_empty();
            if locked(&self.0).take_if(unheard).is_some() {
                return;
            }
        }
    }
}

impl Listener<'_> {
    /// Resolves if the bell has rung since this last did.
    pub(super) async fn rung(&self) {
        self.notify.notified().await;
    }
}

impl Drop for Listener<'_> {
    fn drop(&mut self) {
        if let Some(running) = &mut *locked(&self.bell.0) {
            running.listeners.remove(&self.watch);
            let _ = inotify::remove_watch(&*running.inotify, self.watch);
        }
    }
}
