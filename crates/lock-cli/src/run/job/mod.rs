//! Running the command so that none of its processes outlives the lock.
//!
//! ```text
//! holder ── guard ── command ── its children
//! ```
//!
//! 1. The *holder* is the process that the user started. Once it has the lock, it forks the *guard*,
//!    which so shares the descriptor or socket that the lock lives on. If either is killed, the
//!    lock stays taken until the other has gone too.
//! 2. Both are subreapers, so a descendant cannot get away by forking twice or calling `setsid`.
//!    Whichever outlives the other kills every descendant, and waits for them, before it exits.
//! 3. The command is in the holder's process group, and so has its terminal and job control. The
//!    guard is in a session of its own, where no signal to that group reaches it.
//! 4. A holder that is stopped cannot renew. So the guard knows the lease's deadline, and ends the
//!    command then unless it has heard of a later one.

mod descendants;
mod fork;
mod guard;
mod message;

use std::{
    io,
    pin::pin,
    process::{Command, ExitStatus},
    time::{Duration, Instant},
};

use fenced_lock::Lease;
use rustix::{
    io::retry_on_intr,
    process::{Pid, Signal, WaitOptions, kill_process, waitpid},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::unix::pipe::{Receiver, Sender},
    time::sleep,
};

use self::{
    descendants::Descendants,
    guard::Guard,
    message::{Order, Report},
};
use super::signals::Signals;
use crate::{args::Task, failure::Failure, location::secret_variables};

/// Runs the command. When this returns or is dropped, all of its processes are gone.
pub(super) async fn run(
    task: &Task<'_>,
    lease: &dyn Lease,
    signals: &Signals,
) -> Result<ExitStatus, Failure> {
    let started = Instant::now();
    let deadline = || lease.deadliner().map(|lease| lease.deadline().into_std());
    let descendants = Descendants::adopt()?;
    let ((orders_in, orders_out), (report_in, report_out)) = (io::pipe()?, io::pipe()?);
    let guard = Guard {
        command: command(task, lease),
        callers_mask: signals.callers_mask,
        started,
        deadline: deadline(),
        orders: orders_in,
        report: report_out,
    };
    let (guard, orders_out) = fork::spawn(orders_out, || guard.run())?;
    // Dropped after `orders`, whose end tells the guard to kill.
    let _reaper = Reaper { guard, descendants };
    let mut orders = Sender::from_owned_fd(orders_out.into())?;
    let mut report_in = Receiver::from_owned_fd(report_in.into())?;

    let ordering = async {
        let mut next_renewal = pin!(renewal(started, deadline));
        loop {
            let order = tokio::select! {
                signal = signals.next_for_command() => Order::Signal(signal?),
                order = &mut next_renewal => {
                    next_renewal.set(renewal(started, deadline));
                    order
                }
            };
            // If the guard has gone, its report says why.
            let _ = orders.write_all(&order.encode()).await;
        }
    };
    let mut report = Vec::new();
    tokio::select! {
        biased;
        read = report_in.read_to_end(&mut report) => read,
        failed = ordering => failed,
    }?;
    let ended = |why| format!("the command under lock {:?} was killed: {why}", task.name);
    match Report::decode(&report) {
        Some(Report::Exited(status)) => Ok(status),
        Some(Report::Expired) => Err(Failure::lost(ended("the lease was not renewed in time"))),
        None => Err(Failure::lost(ended("the process that guarded it died"))),
    }
}

fn command(task: &Task<'_>, lease: &dyn Lease) -> Command {
    let mut command = Command::new(task.program);
    command.args(task.arguments);
    command.env("FENCED_LOCK_NAME", task.name);
    command.env("FENCED_LOCK_FENCE", lease.fence().to_string());
    for variable in secret_variables() {
        command.env_remove(variable);
    }
    command
}

/// Waits for a part of what is left of the lease, and gives its deadline then.
async fn renewal(started: Instant, deadline: impl Fn() -> Option<Instant>) -> Order {
    let Some(known) = deadline() else {
        return std::future::pending().await;
    };
    let left = known.duration_since(Instant::now());
    sleep((left / 8).max(Duration::from_millis(1))).await;
    Order::RunUntil(deadline().unwrap_or(known).duration_since(started))
}

/// On drop, waits for the guard, and does its work if it did not finish.
struct Reaper {
    guard: Pid,
    descendants: Descendants,
}

impl Drop for Reaper {
    fn drop(&mut self) {
        let _ = kill_process(self.guard, Signal::CONT);
        let waited = retry_on_intr(|| waitpid(Some(self.guard), WaitOptions::empty()));
        if !matches!(waited, Ok(Some((_, status))) if status.exit_status() == Some(0)) {
            self.descendants.kill_all();
        }
    }
}
