//! The guard: the command's parent, which ends its descendants.

use std::{
    collections::HashSet,
    convert::Infallible,
    io::{self, ErrorKind, PipeReader, PipeWriter, Read, Write},
    os::unix::process::{CommandExt, ExitStatusExt},
    process::{Command, ExitStatus},
    time::{Duration, Instant},
};

use nix::sys::{
    prctl::set_name,
    signal::{SigSet, Signal::SIGCHLD},
};
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::retry_on_intr,
    process::{Pid, Signal, kill_process, set_parent_process_death_signal, setsid},
};

use super::{
    descendants::Descendants,
    fork,
    message::{Order, Report},
};
use crate::{failure::Failure, run::signals, say::say};

/// What the command leaves behind gets this long to finish, as a `tee` of its output must.
const TERMINATE_AFTER: Duration = Duration::from_millis(200);
const KILL_AFTER: Duration = Duration::from_secs(2);
/// No signal announces that an orphan has become ours.
const LOOK_INTERVAL: Duration = Duration::from_millis(20);

const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

pub(super) struct Guard {
    pub(super) command: Command,
    pub(super) callers_mask: SigSet,
    pub(super) started: Instant,
    pub(super) deadline: Option<Instant>,
    pub(super) orders: PipeReader,
    pub(super) report: PipeWriter,
}

impl Guard {
    /// The whole life of the guard's process. It gives 0, which promises that no descendant is left.
    pub(super) fn run(mut self) -> u8 {
        let watched = Descendants::adopt().and_then(|mut descendants| {
            let watched = self
                .start()
                .and_then(|command| self.watch(command, &mut descendants));
            descendants.kill_all();
            watched
        });
        let report = watched.unwrap_or_else(|error| {
            let status = i32::from(Failure::from(error).report());
            Some(Report::Exited(ExitStatus::from_raw(status << 8)))
        });
        if let Some(report) = report {
            let _ = self.report.write_all(&report.encode());
        }
        0
    }

    /// The command is born in the holder's process group, and starts once the guard has left that.
    fn start(&mut self) -> io::Result<Pid> {
        SigSet::all().thread_block()?;
        // So that `killall -9 fenced-lock` leaves somebody to tidy up.
        set_name(c"lock-guard")?;
        let (start_in, start_out) = io::pipe()?;
        let (command, mut start_out) = fork::spawn(start_out, || self.become_command(start_in))?;
        setsid()?;
        // If the command has been killed already, its status says so.
        let _ = start_out.write_all(b"!");
        Ok(command)
    }

    fn become_command(&mut self, mut start: PipeReader) -> u8 {
        let mut exec = || -> io::Result<Infallible> {
            // The last resort, if the holder and the guard are killed together.
            set_parent_process_death_signal(Some(Signal::KILL))?;
            start.read_exact(&mut [0])?;
            self.callers_mask.thread_set_mask()?;
            Err(self.command.exec())
        };
        let Err(error) = exec();
        // `exec` has stopped ignoring SIGPIPE, which must not take the place of the status.
        let _ = SigSet::all().thread_block();
        say(format_args!(
            "cannot run {:?}: {error}",
            self.command.get_program()
        ));
        match error.kind() {
            ErrorKind::NotFound => NOT_FOUND,
            _ => CANNOT_RUN,
        }
    }

    /// Returns when whatever is left must be killed. There is no report if the holder wants none.
    fn watch(&mut self, command: Pid, descendants: &mut Descendants) -> io::Result<Option<Report>> {
        let deaths = signals::reader(&SIGCHLD.into())?;
        let mut exited: Option<(ExitStatus, Instant)> = None;
        let mut terminated = HashSet::new();
        loop {
            let left = (self.deadline).map(|deadline| deadline.duration_since(Instant::now()));
            let timeout = left.into_iter().chain(exited.map(|_| LOOK_INTERVAL)).min();
            let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
            let mut sources = [
                PollFd::new(&self.orders, PollFlags::IN),
                PollFd::new(&deaths, PollFlags::IN),
            ];
            retry_on_intr(|| poll(&mut sources, timeout.as_ref()))?;

            // Orders first, since one of them may move the deadline.
            if !sources[0].revents().is_empty() {
                let mut order = [0; 8];
                if self.orders.read_exact(&mut order).is_err() {
                    return Ok(None);
                }
                match Order::decode(order) {
                    Order::RunUntil(time) => self.deadline = Some(self.started + time),
                    Order::Signal(number) => {
                        // Once the command has been reaped, its id may be another process's.
                        if let (Some(signal), None) = (Signal::from_named_raw(number), exited) {
                            let _ = kill_process(command, signal);
                        }
                    }
                }
                continue;
            }
            if left.is_some_and(|left| left.is_zero()) {
                return Ok(Some(Report::Expired));
            }

            deaths.read_signal()?;
            let any_left = descendants.reap(|child, status| {
                if child == command && exited.is_none() {
                    exited = Some((ExitStatus::from_raw(status.as_raw()), Instant::now()));
                }
            });
            let Some((status, at)) = exited else { continue };
            if !any_left || at.elapsed() >= KILL_AFTER {
                return Ok(Some(Report::Exited(status)));
            }
            if at.elapsed() >= TERMINATE_AFTER {
                for child in descendants.children() {
                    if terminated.insert(child) {
                        let _ = kill_process(child, Signal::TERM);
                    }
                }
            }
        }
    }
}
