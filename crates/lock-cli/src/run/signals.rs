//! The signals that are meant for the command. They are blocked and read, not handled, so that the
//! command inherits what our caller set, such as `nohup`'s ignored SIGHUP.

use std::{io, os::fd::AsFd};

use nix::{
    libc::SI_KERNEL,
    sys::{
        signal::{SigSet, SigmaskHow, Signal, raise},
        signalfd::{SfdFlags, SignalFd},
    },
};
use tokio::net::unix::pipe::Receiver;

const PASSED_ON: [Signal; 7] = [
    Signal::SIGHUP,
    Signal::SIGINT,
    Signal::SIGQUIT,
    Signal::SIGTERM,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
    Signal::SIGALRM,
];

pub(super) struct Signals {
    pending: SignalFd,
    /// A copy of `pending` to wait on. Only as a pipe does tokio take a descriptor without `unsafe`.
    readiness: Receiver,
    /// What our caller had blocked.
    pub(super) callers_mask: SigSet,
}

impl Signals {
    /// Must be called while the process has one thread.
    pub(super) fn intercept() -> io::Result<Self> {
        let signals = SigSet::from_iter(PASSED_ON);
        let pending = reader(&signals)?;
        Ok(Self {
            callers_mask: signals.thread_swap_mask(SigmaskHow::SIG_BLOCK)?,
            readiness: Receiver::from_owned_fd_unchecked(pending.as_fd().try_clone_to_owned()?)?,
            pending,
        })
    }

    /// Runs `work`, which comes before the command. Meanwhile a signal acts as on any program.
    pub(super) async fn obeying<T>(&self, work: impl Future<Output = T>) -> T {
        let obeying = async {
            while let Ok((signal, _)) = self.next().await {
                obey(signal);
            }
            std::future::pending().await
        };
        tokio::select! {
            biased;
            never = obeying => never,
            value = work => value,
        }
    }

    /// The number of the next signal that the command has not had already. Cancel safe.
    pub(super) async fn next_for_command(&self) -> io::Result<i32> {
        loop {
            match self.next().await? {
                // A key on the terminal signals our whole process group, which the command is in.
                (Signal::SIGINT | Signal::SIGQUIT, SI_KERNEL) => {}
                (signal, _) => return Ok(signal as i32),
            }
        }
    }

    /// A signal, and the code for its origin.
    async fn next(&self) -> io::Result<(Signal, i32)> {
        let read = || {
            let signal = self
                .pending
                .read_signal()?
                .ok_or(io::ErrorKind::WouldBlock)?;
            Ok((Signal::try_from(signal.ssi_signo as i32)?, signal.ssi_code))
        };
        loop {
            self.readiness.readable().await?;
            match self.readiness.try_io(read) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                read => return read,
            }
        }
    }
}

/// A descriptor from which blocked `signals` are read without waiting.
pub(super) fn reader(signals: &SigSet) -> io::Result<SignalFd> {
    let flags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
    Ok(SignalFd::with_flags(signals, flags)?)
}

/// Lets `signal` act on this process, which ends it unless our caller had it ignored.
pub(super) fn obey(signal: Signal) {
    let only = SigSet::from(signal);
    let _ = (only.thread_unblock(), raise(signal), only.thread_block());
}
