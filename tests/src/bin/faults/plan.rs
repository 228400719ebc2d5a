//! What a run is asked to do.

use std::time::Duration;

use crate::SHELVES;

const BACKENDS: [&str; 7] = [
    "local",
    "file",
    "sqlite",
    "postgres",
    "pgbouncer",
    "mariadb",
    "mysql",
];
/// Deliberate defects, for the checker to find.
const FLAWS: [&str; 8] = [
    "split", "repeat", "fall", "leak", "unfenced", "barge", "oversell", "forget",
];

pub(crate) struct Plan {
    /// As given, for the workers.
    pub(crate) args: Vec<String>,
    pub(crate) backend: String,
    pub(crate) seed: u64,
    /// The run goes on until it has had at least this many of each.
    pub(crate) grants: usize,
    pub(crate) faults: usize,
    /// How many of the faults kill the server and start it again, where there is one.
    pub(crate) crashes: usize,
    /// How many kill it and promote its standby.
    pub(crate) failovers: usize,
    /// How many items a task asks for after each turn at the bank.
    pub(crate) items: usize,
    /// How many items there are.
    pub(crate) stock: usize,
    /// How long the tasks of the patterns rest between turns, and about how long a turn takes.
    pub(crate) rest: Duration,
    /// One of [`FLAWS`], or empty.
    pub(crate) flaw: String,
}

impl Plan {
    pub(crate) fn parse(args: &[String]) -> Option<Self> {
        let (backend, settings) = args.split_first()?;
        let mut plan = Self {
            args: args.to_vec(),
            backend: BACKENDS
                .contains(&backend.as_str())
                .then(|| backend.clone())?,
            seed: 1,
            grants: 2000,
            faults: 10,
            crashes: 0,
            failovers: 0,
            items: 1,
            stock: 32,
            rest: Duration::from_millis(20),
            flaw: String::new(),
        };
        for setting in settings {
            match setting.split_once('=')? {
                ("seed", seed) => plan.seed = seed.parse().ok()?,
                ("grants", grants) => plan.grants = grants.parse().ok()?,
                ("faults", faults) => plan.faults = faults.parse().ok()?,
                ("failovers", count) if backend == "postgres" => {
                    plan.failovers = count.parse().ok()?;
                }
                ("items", items) => plan.items = items.parse().ok()?,
                ("stock", stock) => {
                    plan.stock = stock.parse().ok().filter(|stock| *stock >= SHELVES)?
                }
                ("rest", millis) if millis != "0" => {
                    plan.rest = Duration::from_millis(millis.parse().ok()?);
                }
                ("flaw", flaw) if FLAWS.contains(&flaw) => plan.flaw = flaw.to_owned(),
                _ => return None,
            }
        }
        let others = plan.faults.checked_sub(plan.failovers)?;
        if !matches!(&**backend, "local" | "file" | "sqlite") {
            plan.crashes = others.div_ceil(40);
        }
        Some(plan)
    }

    pub(crate) fn usage() -> String {
        format!(
            "usage: faults {} [seed=N] [grants=N] [faults=N] [items=N] [stock=N] [rest=MILLISECONDS] [flaw={}]\n\
             postgres also takes [failovers=N], which are among the faults",
            BACKENDS.join("|"),
            FLAWS.join("|")
        )
    }

    pub(crate) fn is_pooled(&self) -> bool {
        self.backend == "pgbouncer"
    }
}
