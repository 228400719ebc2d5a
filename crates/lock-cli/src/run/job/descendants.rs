//! Finding and ending every process below this one.

use std::{
    fs::File,
    io::{self, Read, Seek},
    thread::sleep,
    time::Duration,
};

use rustix::process::{
    Pid, Signal, WaitOptions, WaitStatus, getpid, kill_process, set_child_subreaper, wait,
};

/// Only children are signalled, since their ids stay theirs until we reap them. When one dies, its
/// own become ours.
pub(super) struct Descendants {
    children: File,
}

impl Descendants {
    /// Makes this process the parent of all its orphaned descendants.
    pub(super) fn adopt() -> io::Result<Self> {
        let me = getpid();
        set_child_subreaper(Some(me))?;
        // By our id, so that it fails if /proc numbers the processes of another namespace.
        let path = format!("/proc/self/task/{}/children", me.as_raw_nonzero());
        let children = File::open(&path).map_err(|error| {
            io::Error::other(format!(
                "cannot follow a command's children without {path}: {error}"
            ))
        })?;
        Ok(Self { children })
    }

    /// A child that comes or goes meanwhile can make this miss another, so callers ask again.
    pub(super) fn children(&mut self) -> Vec<Pid> {
        let mut ids = String::new();
        let _ = (self.children.rewind()).and_then(|()| self.children.read_to_string(&mut ids));
        let ids = ids.split_whitespace();
        ids.filter_map(|id| Pid::from_raw(id.parse().ok()?))
            .collect()
    }

    /// Hands each child that has ended to `ended`, and says whether any is left.
    pub(super) fn reap(&self, mut ended: impl FnMut(Pid, WaitStatus)) -> bool {
        loop {
            match wait(WaitOptions::NOHANG) {
                Ok(Some((child, status))) => ended(child, status),
                Ok(None) => return true,
                Err(_no_children) => return false,
            }
        }
    }

    /// Returns when none is left. So it waits for one that we have no right to kill.
    pub(super) fn kill_all(&mut self) {
        let mut pause = Duration::from_micros(100);
        while self.reap(|_, _| pause = Duration::from_micros(100)) {
            for child in self.children() {
                let _ = kill_process(child, Signal::KILL);
            }
            sleep(pause);
            pause = (pause * 2).min(Duration::from_millis(100));
        }
    }
}
