//! Drives worker processes through seeded faults, records what they did, and checks that history.
//!
//! `faults BACKEND [seed=N] [grants=N] [faults=N] [flaw=NAME]`, where BACKEND is `local`, `file`,
//! `sqlite`, `postgres`, `pgbouncer`, `mariadb` or `mysql`. The seed fixes every choice but the
//! scheduler's.

mod bank;
mod checker;
mod history;
mod patterns;
mod sql_bank;
mod supervisor;
mod task;
mod teller;
mod watcher;
mod worker;

use std::{process::ExitCode, time::Duration};

/// The names that everyone competes for.
const NAMES: usize = 12;
const PERMITS: usize = 2;
/// The lifetime of a local lease.
const TTL: Duration = Duration::from_millis(20);
const SESSION_TIMEOUT: Duration = Duration::from_secs(1);
/// Deliberate defects, for the checker to find.
const FLAWS: [&str; 8] = [
    "split", "repeat", "fall", "leak", "unfenced", "barge", "oversell", "forget",
];

#[derive(Clone)]
struct Plan {
    backend: String,
    seed: u64,
    /// The run goes on until it has had at least this many of each.
    grants: usize,
    faults: usize,
    /// One of [`FLAWS`], or empty.
    flaw: String,
}

impl Plan {
    fn parse(args: &[String]) -> Option<Self> {
        let (backend, settings) = args.split_first()?;
        let backends = [
            "local",
            "file",
            "sqlite",
            "postgres",
            "pgbouncer",
            "mariadb",
            "mysql",
        ];
        let mut plan = Self {
            backend: backends
                .contains(&backend.as_str())
                .then(|| backend.clone())?,
            seed: 1,
            grants: 2000,
            faults: 10,
            flaw: String::new(),
        };
        for setting in settings {
            match setting.split_once('=')? {
                ("seed", seed) => plan.seed = seed.parse().ok()?,
                ("grants", grants) => plan.grants = grants.parse().ok()?,
                ("faults", faults) => plan.faults = faults.parse().ok()?,
                ("flaw", flaw) if FLAWS.contains(&flaw) => plan.flaw = flaw.to_owned(),
                _ => return None,
            }
        }
        Some(plan)
    }
}

#[tokio::main(worker_threads = 2)]
async fn main() -> ExitCode {
    let args: Vec<_> = std::env::args().skip(1).collect();
    if let [mode, backend, target, seed, flaw] = &args[..]
        && mode == "worker"
    {
        worker::run(backend, target, seed.parse().unwrap(), flaw).await;
        return ExitCode::SUCCESS;
    }
    let Some(plan) = Plan::parse(&args) else {
        eprintln!(
            "usage: faults local|file|sqlite|postgres|pgbouncer|mariadb|mysql [seed=N] [grants=N] [faults=N] [flaw={}]",
            FLAWS.join("|")
        );
        return ExitCode::from(2);
    };
    let start = std::time::Instant::now();
    let history = supervisor::run(&plan).await;
    let report = checker::check(&history);
    println!(
        "{}, seed {}, {:.0?}: {history}; {} overlaps",
        plan.backend,
        plan.seed,
        start.elapsed(),
        report.overlaps
    );
    for (kind, (count, first)) in &report.violations {
        println!("VIOLATION, {count} times: {kind}: {first}");
    }
    ExitCode::from(u8::from(!report.violations.is_empty()))
}
