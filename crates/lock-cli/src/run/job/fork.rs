//! All of the crate's `unsafe`. `std::process` starts only other programs, and those do not inherit
//! the lock's descriptor.

#![allow(unsafe_code)]

use std::{
    io::{self, PipeWriter},
    panic::{AssertUnwindSafe, catch_unwind},
};

use nix::{
    libc,
    sys::signal::{SigHandler, Signal, signal},
};
use rustix::process::Pid;

/// Runs `child` in a copy of this process, which exits with the status that it gives. The copy closes
/// `lifeline` first, so that this process is its only writer.
///
/// `child` must leave the runtime and the locker alone, whose threads it lacks.
pub(super) fn spawn(
    lifeline: PipeWriter,
    child: impl FnOnce() -> u8,
) -> io::Result<(Pid, PipeWriter)> {
    // If our caller had SIGCHLD ignored, the kernel would discard the child's exit status.
    // SAFETY: this installs no handler, and the program has none to replace.
    unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) }?;
    // SAFETY: the child must not need a lock that another thread had at this moment. It allocates,
    // which glibc and musl keep safe across a fork. It reads the environment, which no thread
    // writes, and writes to standard error, which only this thread does.
    let id = unsafe { libc::fork() };
    if id < 0 {
        return Err(io::Error::last_os_error());
    }
    if let Some(child) = Pid::from_raw(id) {
        return Ok((child, lifeline));
    }
    drop(lifeline);
    // Unwinding or returning would drop this copy of the lease, and so release the lock.
    let status = catch_unwind(AssertUnwindSafe(child)).unwrap_or(u8::MAX);
    // SAFETY: it takes no pointer, and runs none of the parent's exit handlers.
    unsafe { libc::_exit(status.into()) }
}
