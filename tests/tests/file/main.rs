//! The file locker, against real processes and real file systems.

#![cfg(target_os = "linux")]

mod bad_input;
mod cancellation;
mod clean_up;
mod contract;
mod fences;
mod format;
mod mounts;
mod processes;
mod sharing;
mod support;
