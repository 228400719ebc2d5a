//! Drives worker processes through seeded faults, records what they did, and checks that history.
//!
//! With no arguments it prints its usage. The seed fixes every choice but the scheduler's.

mod bank;
mod checker;
mod evidence;
mod history;
mod items;
mod patterns;
mod plan;
mod sql_bank;
mod stage;
mod supervisor;
mod task;
mod teller;
mod watcher;
mod worker;

use std::{
    process::ExitCode,
    time::{Duration, Instant},
};

use tokio::runtime::{Builder, Runtime};

use crate::plan::Plan;

/// The accounts that everyone competes for.
const NAMES: usize = 12;
/// Of items: one for each task at the bank.
const SHELVES: usize = 16;
const PERMITS: usize = 2;
/// The lifetime of a local lease.
const TTL: Duration = Duration::from_millis(20);
const SESSION_TIMEOUT: Duration = Duration::from_secs(1);
/// Bounds the waits that are meant to succeed.
const LONG_WAIT: Duration = Duration::from_secs(15);

fn main() -> ExitCode {
    let args: Vec<_> = std::env::args().skip(1).collect();
    if let [mode, number, target, seed, plan @ ..] = &args[..]
        && mode == "worker"
    {
        let plan = Plan::parse(plan).unwrap();
        runtime(2).block_on(worker::run(
            plan,
            number.parse().unwrap(),
            target,
            seed.parse().unwrap(),
        ));
        return ExitCode::SUCCESS;
    }
    let Some(plan) = Plan::parse(&args) else {
        eprintln!("{}", Plan::usage());
        return ExitCode::from(2);
    };
    let start = Instant::now();
    let history = runtime(1).block_on(supervisor::run(&plan));
    let report = checker::check(&history);
    println!(
        "{}, seed {}, {:.0?}: {history}; {} overlaps",
        plan.backend,
        plan.seed,
        start.elapsed(),
        report.overlaps
    );
    for (kind, found) in &report.violations {
        println!("VIOLATION, {} times: {kind}: {}", found.count, found.first);
    }
    if report.violations.is_empty() {
        return ExitCode::SUCCESS;
    }
    if plan.flaw.is_empty() {
        let path = evidence::save(&history, &report).unwrap();
        println!("The evidence is in {}", path.display());
    }
    ExitCode::FAILURE
}

fn runtime(threads: usize) -> Runtime {
    let mut builder = Builder::new_multi_thread();
    builder.worker_threads(threads).enable_all();
    builder.build().unwrap()
}
