//! The `fenced-lock` command: runs a program under a lock, and says who holds one.

// Only Linux has `run`, but its flags are parsed everywhere.
#![cfg_attr(not(target_os = "linux"), allow(dead_code))]

mod args;
mod backend;
mod failure;
mod location;
#[cfg(target_os = "linux")]
mod run;
mod say;
mod status;

use std::process::ExitCode;

use crate::{args::Action, failure::Failure};

fn main() -> ExitCode {
    ExitCode::from(act().unwrap_or_else(Failure::report))
}

/// Gives the exit status.
fn act() -> Result<u8, Failure> {
    let action = Action::from_command_line()?;
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_all().build()?;
    let outcome = match action {
        #[cfg(target_os = "linux")]
        Action::Run(args) => runtime.block_on(run::run(args)),
        #[cfg(not(target_os = "linux"))]
        Action::Run(_) => Err(Failure::usage(
            "run needs Linux, where it can end every process of a command that loses its lock",
        )),
        Action::Status(args) => runtime.block_on(status::status(args)).map(|()| 0),
    };
    // A drop would wait for the runtime's threads, even for a name lookup that hangs.
    std::mem::forget(runtime);
    outcome
}
