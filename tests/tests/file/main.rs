//! The file locker, against real processes and real file systems. `tests/windows` runs these too.

mod clean_up;
mod contract;
mod format;
#[cfg(target_os = "linux")]
mod linux;
mod marks;
mod order;
mod processes;
mod readers;
mod sqlite;
mod support;
#[cfg(windows)]
mod windows;
