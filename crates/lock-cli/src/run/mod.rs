//! `fenced-lock run`.

mod acquire;
mod job;
mod once;
mod signals;

use std::{os::unix::process::ExitStatusExt, process::ExitStatus};

use fenced_lock::Leases;
use nix::sys::signal::Signal;

use self::{acquire::Request, signals::Signals};
use crate::{
    args::{RunArgs, Task},
    backend::Backend,
    failure::Failure,
    location::Location,
};

/// Gives the exit status.
pub(crate) async fn run(args: RunArgs) -> Result<u8, Failure> {
    let (task, location) = (args.task()?, args.location.resolve()?);
    if args.shared && matches!(location, Location::MySql { .. }) {
        return Err(Failure::usage(
            "-s cannot be used: MySQL and MariaDB have no shared locks",
        ));
    }
    // Before the locker starts a thread, which would otherwise take the signals.
    let signals = Signals::intercept()?;
    let opening = Backend::open(location, args.session_timeout);
    let backend = signals.obeying(opening).await?;
    let request = Request {
        backend: &backend,
        signals: &signals,
        shared: args.shared,
        patience: args.patience(),
    };

    let outcome = match args.once_per {
        Some(period) => once::run(&request, &task, period).await,
        None => run_plainly(&request, &task).await,
    };
    backend.close().await;
    match (outcome?, args.conflict_exit_code) {
        (Some(status), _) => Ok(pass_on(status)),
        // Those who expect to find the lock busy would get mail from cron every time.
        (None, code) if code == 0 || args.once_per.is_some() => Ok(code),
        (None, code) => Err(Failure::new(
            code,
            format_args!("lock {:?} is busy", task.name),
        )),
    }
}

/// Gives `None` if the lock stayed busy.
async fn run_plainly(
    request: &Request<'_>,
    task: &Task<'_>,
) -> Result<Option<ExitStatus>, Failure> {
    let Some(lease) = request.acquire(task.name).await? else {
        return Ok(None);
    };
    lease
        .run(job::run(task, &lease, request.signals))
        .await
        .map(Some)
}

fn pass_on(status: ExitStatus) -> u8 {
    // After Ctrl-C, a shell goes on with its script unless its child died of the signal.
    if status.signal() == Some(Signal::SIGINT as i32) {
        signals::obey(Signal::SIGINT);
    }
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    code.map_or(u8::MAX, |code| code as u8)
}
