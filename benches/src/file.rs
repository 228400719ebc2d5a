//! The file locker against other `flock` crates. Neither of them issues a fence.

use std::{
    env,
    fs::File,
    io::{self, BufRead, BufReader, Lines, Write},
    path::{Path, PathBuf},
    process::{Child, ChildStdout, Command, Stdio},
    sync::Arc,
    thread::sleep,
    time::{Duration, Instant},
};

use async_fd_lock::LockWrite;
use distributed_lock_core::traits::{DistributedLock, LockHandle, LockProvider};
use distributed_lock_file::FileLockProvider;
use lock_core::Lease;
use lock_file::FileLocker;
use rustix::time::{ClockId, clock_gettime};
use tempfile::{TempDir, tempdir};
use tokio::runtime::{Handle, Runtime};

use crate::harness::{Cell, Job, Load, Role, median, ratio_table, runtime};

/// Set, to a contender's index, in the other process of a benchmark.
const RIVAL: &str = "FILE_BENCH_RIVAL";
const DIRECTORY: &str = "FILE_BENCH_DIRECTORY";

const SPAN: Duration = Duration::from_millis(60);
const ROUNDS: usize = 15;
const HOG: Duration = Duration::from_secs(2);
const LONG_HOLD_MS: u64 = 10_000;

const CONTENDERS: [(Role, &str); 4] = [
    (Role::Ours, "fenced-lock"),
    (Role::Peer, "distributed-lock-file"),
    (Role::Peer, "async-fd-lock"),
    (Role::Limit, "blocking flock"),
];

pub(crate) fn run() {
    let runtime = runtime();
    if let (Ok(index), Some(dir)) = (env::var(RIVAL), env::var_os(DIRECTORY)) {
        let locks = Locks::open(&runtime, index.parse().unwrap(), dir.as_ref());
        return serve_as_rival(&runtime, &locks);
    }

    ratio_table("On one machine: acquire and release");
    for (label, tasks, names) in [
        ("8 reused names, 1 task", 1, 8),
        ("Every name new, 1 task", 1, 400_000),
        ("Every name new, 64 tasks", 64, 400_000),
    ] {
        let names_of = |task| {
            (task..names)
                .step_by(tasks)
                .map(|n| format!("account:{n}").into())
        };
        let load = Load::of((0..tasks).map(|task| names_of(task).collect()), SPAN);
        let dirs = CONTENDERS.map(|_| tempdir().unwrap());
        let mut cell = Cell::new(label, ROUNDS);
        for (index, (role, name)) in CONTENDERS.into_iter().enumerate() {
            let locks = Locks::open(&runtime, index, dirs[index].path());
            cell = match role {
                Role::Limit if names == 8 => {
                    let file = tempfile::tempfile().unwrap();
                    cell.with(role, "flock on an open file", load.sampler(&runtime, file))
                }
                _ => cell.with(role, name, load.sampler(&runtime, locks)),
            };
        }
        cell.report();
    }

    ratio_table("On one machine: against another process");
    type Measure = fn(&mut Duel) -> f64;
    let duels: [(_, Measure); 3] = [
        ("Median hand-off after holds of 1 ms to 2 s", Duel::hand_off),
        (
            "Longest wait against a loop of 1 ms holds",
            Duel::longest_wait,
        ),
        (
            "A waiter's CPU time for each second of a 10 s hold",
            Duel::cpu,
        ),
    ];
    for (label, measure) in duels {
        let mut cell = Cell::new(label, 1);
        for (index, (role, name)) in CONTENDERS.into_iter().enumerate() {
            let mut duel = Duel::start(&runtime, index);
            cell = cell.with(role, name, move || measure(&mut duel));
        }
        cell.report();
    }
}

enum Locks {
    Ours(FileLocker),
    Distributed(FileLockProvider),
    AsyncFd(PathBuf),
    Blocking(PathBuf),
}

impl Locks {
    fn open(runtime: &Runtime, contender: usize, dir: &Path) -> Self {
        match contender {
            0 => Self::Ours(runtime.block_on(FileLocker::open(dir)).unwrap()),
            1 => Self::Distributed(FileLockProvider::new(dir).unwrap()),
            2 => Self::AsyncFd(dir.to_owned()),
            _ => Self::Blocking(dir.to_owned()),
        }
    }

    async fn with<T>(&self, name: &str, work: impl FnOnce() -> T) -> T {
        match self {
            Self::Ours(locks) => {
                let lease = locks.acquire(name).await.unwrap();
                let done = work();
                lease.release().await.unwrap();
                done
            }
            Self::Distributed(locks) => {
                let handle = locks.create_lock(name).acquire(None).await.unwrap();
                let done = work();
                handle.release().await.unwrap();
                done
            }
            Self::AsyncFd(dir) => {
                let mut options = tokio::fs::File::options();
                let file = options.append(true).create(true).open(dir.join(name));
                let _guard = file.await.unwrap().lock_write().await.unwrap();
                work()
            }
            Self::Blocking(dir) => {
                let file = File::options()
                    .append(true)
                    .create(true)
                    .open(dir.join(name));
                let file = file.unwrap();
                file.lock().unwrap();
                work()
            }
        }
    }
}

impl Job for Locks {
    async fn run(&self, name: &str) {
        self.with(name, || ()).await;
    }
}

impl Job for File {
    async fn run(&self, _: &str) {
        self.lock().unwrap();
        self.unlock().unwrap();
    }
}

fn nanos(clock: ClockId) -> f64 {
    let now = clock_gettime(clock);
    now.tv_sec as f64 * 1e9 + now.tv_nsec as f64
}

/// For each line `HOLD SPAN`, in milliseconds: holds the lock again and again until the span is
/// over. Prints a line when it first has the lock, and then the time of its last release.
fn serve_as_rival(runtime: &Runtime, locks: &Locks) {
    for line in io::stdin().lines().map(Result::unwrap) {
        let (hold, span) = line.split_once(' ').unwrap();
        let [hold, span] = [hold, span].map(|ms| Duration::from_millis(ms.parse().unwrap()));
        let (start, mut released) = (Instant::now(), None);
        while released.is_none() || start.elapsed() < span {
            released = Some(runtime.block_on(locks.with("job", || {
                if released.is_none() {
                    println!("held");
                }
                sleep(hold);
                nanos(ClockId::Monotonic)
            })));
        }
        println!("{}", released.unwrap());
    }
}

/// This process and another, after one name with the same crate.
struct Duel {
    runtime: Handle,
    locks: Arc<Locks>,
    rival: Child,
    replies: Lines<BufReader<ChildStdout>>,
    _dir: TempDir,
}

impl Duel {
    fn start(runtime: &Runtime, contender: usize) -> Self {
        let dir = tempdir().unwrap();
        let mut rival = Command::new(env::current_exe().unwrap())
            .args(["--bench", "file"])
            .env(RIVAL, contender.to_string())
            .env(DIRECTORY, dir.path())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        Self {
            runtime: runtime.handle().clone(),
            locks: Arc::new(Locks::open(runtime, contender, dir.path())),
            replies: BufReader::new(rival.stdout.take().unwrap()).lines(),
            rival,
            _dir: dir,
        }
    }

    /// Returns once the rival has the lock.
    fn make_rival_hold(&mut self, hold_ms: u64, span: Duration) {
        let input = self.rival.stdin.as_mut().unwrap();
        writeln!(input, "{hold_ms} {}", span.as_millis()).unwrap();
        self.replies.next().unwrap().unwrap();
    }

    fn rival_released_at(&mut self) -> f64 {
        self.replies.next().unwrap().unwrap().parse().unwrap()
    }

    fn acquired_at(&self) -> f64 {
        let locks = Arc::clone(&self.locks);
        let waiter = async move { locks.with("job", || nanos(ClockId::Monotonic)).await };
        self.runtime.block_on(self.runtime.spawn(waiter)).unwrap()
    }

    fn hand_off(&mut self) -> f64 {
        let holds = [1, 2, 4, 8, 16, 32, 64, 125, 250, 500, 1000, 2000];
        let delays = holds.map(|hold_ms| {
            self.make_rival_hold(hold_ms, Duration::ZERO);
            self.acquired_at() - self.rival_released_at()
        });
        median(delays.into())
    }

    fn longest_wait(&mut self) -> f64 {
        self.make_rival_hold(1, HOG);
        let (start, mut longest) = (Instant::now(), 0.0);
        while start.elapsed() < HOG {
            let asked = nanos(ClockId::Monotonic);
            longest = f64::max(longest, self.acquired_at() - asked);
            sleep(Duration::from_millis(5));
        }
        self.rival_released_at();
        longest
    }

    fn cpu(&mut self) -> f64 {
        self.make_rival_hold(LONG_HOLD_MS, Duration::ZERO);
        let (start, used) = (Instant::now(), nanos(ClockId::ProcessCPUTime));
        self.acquired_at();
        let share = (nanos(ClockId::ProcessCPUTime) - used) / start.elapsed().as_secs_f64();
        self.rival_released_at();
        share
    }
}

impl Drop for Duel {
    fn drop(&mut self) {
        // This closes its input, which ends it.
        self.rival.wait().unwrap();
    }
}
