//! Interleaved measurement, and the tables that show it.

use std::{
    io::sink,
    sync::Arc,
    time::{Duration, Instant},
};

use lock_core::backend::Events;
use tokio::{runtime::Runtime, task::JoinSet};
use tracing::Level;

/// One row of a table: our time for a job beside others' times for the same job.
pub(crate) struct Cell<'a> {
    label: String,
    rounds: usize,
    contenders: Vec<Contender<'a>>,
}

struct Contender<'a> {
    name: &'static str,
    role: Role,
    /// Takes one sample, in nanoseconds. Lower is better.
    sample: Box<dyn FnMut() -> f64 + 'a>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    Ours,
    /// The ratio is against the fastest of these.
    Peer,
    /// Shown for scale only.
    Limit,
}

impl<'a> Cell<'a> {
    pub(crate) fn new(label: impl Into<String>, rounds: usize) -> Self {
        Self {
            label: label.into(),
            rounds,
            contenders: Vec::new(),
        }
    }

    pub(crate) fn with(
        mut self,
        role: Role,
        name: &'static str,
        sample: impl FnMut() -> f64 + 'a,
    ) -> Self {
        let sample = Box::new(sample);
        self.contenders.push(Contender { name, role, sample });
        self
    }

    /// Samples the contenders in turn, round after round, and prints their medians. Returns how
    /// many times faster we are than the fastest peer.
    pub(crate) fn report(mut self) -> f64 {
        let count = self.contenders.len();
        let mut samples = vec![Vec::new(); count];
        for round in 0..self.rounds {
            // Each round starts with another, so that none always runs in the same one's wake.
            for index in (0..count).map(|index| (index + round) % count) {
                samples[index].push((self.contenders[index].sample)());
            }
        }
        let mut results: Vec<_> = self
            .contenders
            .iter()
            .zip(samples.into_iter().map(median))
            .collect();
        results.sort_by(|a, b| a.1.total_cmp(&b.1));
        let mut take = |role| {
            let index = results
                .iter()
                .position(|(contender, _)| contender.role == role);
            index.map(|index| results.remove(index))
        };
        let (_, ours) = take(Role::Ours).expect("every cell measures us");
        let peer = take(Role::Peer);
        let named =
            |(contender, nanos): (&Contender, f64)| format!("{} {}", contender.name, time(nanos));
        let ratio = peer.map(|(_, nanos)| nanos / ours);
        let others: Vec<_> = results.into_iter().map(named).collect();
        row(&[
            &self.label,
            &time(ours),
            &peer.map(named).unwrap_or_default(),
            &ratio
                .map(|ratio| format!("{ratio:.2}x"))
                .unwrap_or_default(),
            &others.join(", "),
        ]);
        ratio.unwrap_or(f64::NAN)
    }
}

/// Starts a table of [`Cell`]s.
pub(crate) fn ratio_table(title: &str) {
    table(
        title,
        &["Cell", "fenced-lock", "Fastest peer", "Ratio", "Others"],
    );
}

pub(crate) fn table(title: &str, columns: &[&str]) {
    println!("\n{title}\n");
    row(columns);
    println!("{}|", "|---".repeat(columns.len()));
}

pub(crate) fn row(cells: &[&str]) {
    println!("| {} |", cells.join(" | "));
}

/// Nanoseconds, to three figures in a fitting unit.
pub(crate) fn time(nanos: f64) -> String {
    let units = [(1e9, "s"), (1e6, "ms"), (1e3, "µs")];
    let (scale, unit) = units
        .into_iter()
        .find(|(scale, _)| nanos >= *scale)
        .unwrap_or((1.0, "ns"));
    let value = nanos / scale;
    let decimals = usize::from(value < 100.0) + usize::from(value < 10.0);
    format!("{value:.decimals$} {unit}")
}

pub(crate) fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

/// Installs a subscriber at INFO, as every service has one, and refuses to measure with `metrics`.
pub(crate) fn subscribe() {
    let subscriber = tracing_subscriber::fmt().with_max_level(Level::INFO);
    subscriber.with_writer(sink).init();
    assert!(
        !Events::debug_wanted(),
        "build without the feature `metrics`"
    );
}

/// A runtime with two worker threads.
pub(crate) fn runtime() -> Runtime {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    builder.worker_threads(2).enable_all().build().unwrap()
}

/// Something to be timed on a name.
pub(crate) trait Job: Send + Sync + 'static {
    fn run(&self, name: &str) -> impl Future<Output = ()> + Send;
}

/// Makes a [`Job`] from some state and an async body: `job!(locks: Locks, |name| { .. })`.
macro_rules! job {
    ($state:ident: $type:ty, |$name:ident| $body:expr) => {{
        struct This($type);
        impl $crate::harness::Job for This {
            async fn run(&self, $name: &str) {
                let $state = &self.0;
                $body;
            }
        }
        This($state)
    }};
}
pub(crate) use job;

/// Tasks that each run a job on one name after another.
#[derive(Clone)]
pub(crate) struct Load {
    /// Each task's names, which it goes through in a circle.
    tasks: Vec<Arc<[Arc<str>]>>,
    span: Duration,
}

impl Load {
    /// `tasks` tasks that all pick from the same `names` names, in seeded random orders.
    pub(crate) fn shared(tasks: usize, names: usize, span: Duration) -> Self {
        let mut names: Vec<Arc<str>> = (0..names).map(|n| format!("account:{n}").into()).collect();
        let mut random = fastrand::Rng::with_seed(1);
        let orders = (0..tasks).map(|_| {
            random.shuffle(&mut names);
            names.clone()
        });
        Self::of(orders, span)
    }

    /// One task for each list of names.
    pub(crate) fn of(tasks: impl IntoIterator<Item = Vec<Arc<str>>>, span: Duration) -> Self {
        let tasks = tasks.into_iter().map(Arc::from).collect();
        Self { tasks, span }
    }

    /// Gives a sampler: it runs `job` for the span, and gives the wall time per job done.
    pub(crate) fn sampler<'a, J: Job>(
        &self,
        runtime: &'a Runtime,
        job: J,
    ) -> impl FnMut() -> f64 + use<'a, J> {
        let (load, job) = (self.clone(), Arc::new(job));
        // Each sample goes on where the last stopped, so that a slow contender sees every name too.
        let mut positions = vec![0; load.tasks.len()];
        move || {
            let start = Instant::now();
            let mut tasks = JoinSet::new();
            for (task, names) in load.tasks.iter().enumerate() {
                let (names, job) = (Arc::clone(names), Arc::clone(&job));
                let (from, end) = (positions[task], start + load.span);
                let work = async move { (task, repeat(&*job, &names, from, end).await) };
                tasks.spawn_on(work, runtime.handle());
            }
            let mut total = 0;
            for (task, done) in runtime.block_on(tasks.join_all()) {
                positions[task] += done;
                total += done;
            }
            start.elapsed().as_nanos() as f64 / total as f64
        }
    }
}

async fn repeat(job: &impl Job, names: &[Arc<str>], from: usize, end: Instant) -> usize {
    let (head, tail) = names.split_at(from % names.len());
    let mut names = tail.iter().chain(head).cycle();
    let mut done = 0;
    loop {
        // The clock is read ever more rarely, so that reading it costs nothing that shows.
        let burst = (done / 16).clamp(1, 1024);
        for name in names.by_ref().take(burst) {
            job.run(name).await;
        }
        done += burst;
        if Instant::now() >= end {
            return done;
        }
    }
}
