//! The calls that differ between systems. `unix` and `windows` have the same [`Dir`], and add the
//! same methods to [`OpenFile`].

#[cfg_attr(target_os = "linux", path = "proc_locks.rs")]
#[cfg_attr(not(target_os = "linux"), path = "no_proc_locks.rs")]
mod lock_table;
mod open_file;
#[cfg_attr(unix, path = "unix/mod.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod system;
#[cfg_attr(target_os = "linux", path = "inotify.rs")]
#[cfg_attr(not(target_os = "linux"), path = "no_watcher.rs")]
mod watcher;

pub(crate) use lock_table::holders;
pub(crate) use open_file::{Mode, OpenFile};
pub(crate) use system::Dir;
pub(crate) use watcher::{Watch, Watcher};

/// What a directory entry is, without following a link.
#[derive(PartialEq)]
pub(crate) enum EntryKind {
    EmptyFile,
    Symlink,
    Other,
}

/// What a [`Watcher`] reports of a file.
#[derive(Clone, Copy)]
pub(crate) enum Changes {
    /// It is unlinked, or somebody calls [`OpenFile::wake_watchers`].
    Announced,
    /// Those, and any close, which is all that a process that dies gives.
    All,
}
