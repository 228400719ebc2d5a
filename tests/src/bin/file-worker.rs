//! A process with a file locker: `file-worker DIR [UID GID SHARED_GID]`.
//!
//! It answers each line of input with a line, and exits at the end of its input. The first line
//! that it prints is the outcome of opening. An error is shown as its code and its message.

use std::{
    collections::HashMap,
    env,
    fs::{self, File},
    io::{self, Write},
    path::Path,
    process::{Command, Stdio},
    time::Duration,
};

use lock_core::{Inspect, Lease, LockError, Mark, MarkStore, OncePer, Result};
use lock_file::{FileLease, FileLocker};
use tokio::{runtime::Builder, task::JoinHandle, time::timeout};

fn main() {
    let mut args = env::args().skip(1);
    let dir = args.next().expect("a directory");
    #[cfg(target_os = "linux")]
    become_user(args.map(|id| id.parse().unwrap()).collect());

    // Without the I/O driver, which the locker must not need.
    let mut runtime = Builder::new_multi_thread();
    runtime.worker_threads(1).max_blocking_threads(1);
    let runtime = runtime.enable_time().build().unwrap();
    let locks = match runtime.block_on(FileLocker::open(&dir)) {
        Ok(locks) => locks,
        Err(error) => return println!("{}", show(error)),
    };
    println!("ok");
    let mut worker = Worker {
        locks,
        leases: HashMap::new(),
        task: None,
        hoard: Vec::new(),
    };
    for line in io::stdin().lines().map(io::Result::unwrap) {
        let words: Vec<_> = line.split(' ').collect();
        let reply = runtime.block_on(worker.obey(&words));
        println!("{}", reply.unwrap_or_else(show));
    }
    runtime.shutdown_background();
}

#[cfg(target_os = "linux")]
fn become_user(ids: Vec<u32>) {
    use rustix::{
        process::{Gid, Uid, umask},
        thread::{set_thread_gid, set_thread_groups, set_thread_uid},
    };

    if let [uid, gid, shared] = ids[..] {
        // Threads that start later inherit these.
        set_thread_groups(&[Gid::from_raw(shared)]).unwrap();
        set_thread_gid(Gid::from_raw(gid)).unwrap();
        set_thread_uid(Uid::from_raw(uid)).unwrap();
    }
    umask(0o022.into());
}

fn show(error: LockError) -> String {
    format!("{} {error}", error.code())
}

struct Worker {
    locks: FileLocker,
    leases: HashMap<String, FileLease>,
    task: Option<JoinHandle<()>>,
    hoard: Vec<File>,
}

impl Worker {
    async fn obey(&mut self, words: &[&str]) -> Result<String> {
        let locks = self.locks.clone();
        match *words {
            ["acquire", name] => return Ok(self.keep(locks.acquire(name).await?)),
            ["try", name] => {
                let lease = locks.try_acquire(name).await?;
                return Ok(lease.map_or("busy".to_owned(), |lease| self.keep(lease)));
            }
            ["read", name] => return Ok(self.keep(locks.acquire_shared(name).await?)),
            ["try-read", name] => {
                let lease = locks.try_acquire_shared(name).await?;
                return Ok(lease.map_or("busy".to_owned(), |lease| self.keep(lease)));
            }
            ["holders", name] => {
                let holders = locks.holders(name).await?;
                let shown: Vec<_> = holders.iter().map(ToString::to_string).collect();
                return Ok(format!("[{}]", shown.join("; ")));
            }
            ["once", name, ref seconds @ ..] => {
                let period = seconds
                    .first()
                    .map(|s| Duration::from_secs(s.parse().unwrap()));
                let job = async |_| Ok::<_, LockError>("ran");
                let ran = locks.once_per(name, period.unwrap_or(Duration::MAX), job);
                return Ok(ran.await?.unwrap_or("skipped").to_owned());
            }
            ["mark", name, micros] => {
                let mark = Mark::new(micros.parse().unwrap()).unwrap();
                locks.raise_mark(&self.leases[name], mark).await?;
            }
            ["release", name] => self.leases.remove(name).unwrap().release().await?,
            ["cycle", name, times] => {
                let mut last = 0;
                for _ in 0..times.parse().unwrap() {
                    let fence = locks.acquire(name).await?.fence().get();
                    assert!(fence > last, "{fence} came after {last}");
                    last = fence;
                }
                return Ok(last.to_string());
            }
            ["time-out", name, times] => {
                for _ in 0..times.parse().unwrap() {
                    let wait = timeout(Duration::from_micros(1), locks.acquire(name));
                    wait.await.unwrap_err();
                }
                tokio::fs::metadata(".").await.unwrap();
            }
            // Starts a task, which runs until `abort` or the end of the input.
            ["start", ref task @ ..] => {
                let task: Vec<_> = task.iter().map(|word| word.to_string()).collect();
                self.task = Some(tokio::spawn(async move {
                    let words: Vec<_> = task.iter().map(String::as_str).collect();
                    if let Err(error) = run_task(&locks, &words).await {
                        println!("{}", show(error));
                    }
                }));
            }
            ["abort"] => {
                let task = self.task.take().unwrap();
                task.abort();
                assert!(task.await.unwrap_err().is_cancelled());
            }
            #[expect(clippy::zombie_processes, reason = "it is to outlive this process")]
            ["spawn"] => {
                let mut sleep = Command::new("sleep");
                sleep.arg("120").stdin(Stdio::null()).stdout(Stdio::null());
                let child = sleep.stderr(Stdio::null()).spawn().unwrap();
                return Ok(child.id().to_string());
            }
            ["cd", dir] => env::set_current_dir(dir).unwrap(),
            #[cfg(unix)]
            ["use-up-descriptors"] => {
                use rustix::process::{Resource, Rlimit, setrlimit};

                let (current, maximum) = (Some(64), Some(64));
                setrlimit(Resource::Nofile, Rlimit { current, maximum }).unwrap();
                (self.hoard).extend(std::iter::from_fn(|| File::open("/dev/null").ok()));
            }
            ["free-descriptors"] => self.hoard.clear(),
            _ => panic!("unknown command {words:?}"),
        }
        Ok("ok".to_owned())
    }

    fn keep(&mut self, lease: FileLease) -> String {
        let fence = lease.fence().to_string();
        self.leases.insert(lease.name().to_owned(), lease);
        fence
    }
}

async fn run_task(locks: &FileLocker, words: &[&str]) -> Result<()> {
    for round in 0_u64.. {
        match *words {
            ["waiting", name] => {
                let _lease = locks.acquire(name).await?;
                std::future::pending::<()>().await;
            }
            ["running-once", name] => {
                let job = async |_| {
                    println!("running");
                    std::future::pending::<Result<()>>().await
                };
                locks.once_per(name, Duration::MAX, job).await?;
            }
            ["hogging", name] => {
                let _lease = locks.acquire(name).await?;
                std::thread::sleep(Duration::from_millis(1));
            }
            ["hogging-by-try", name] => {
                if let Some(_lease) = locks.try_acquire(name).await? {
                    std::thread::sleep(Duration::from_millis(1));
                }
            }
            ["churning"] => drop(locks.acquire(&format!("churn:{round}")).await?),
            ["counting", dir] => add_one(locks.acquire("counter").await?, dir).await?,
            ["auditing", dir] => audit(locks.acquire_shared("counter").await?, dir).await?,
            // Each locker removes the lock file as it is dropped.
            ["counting-by-try", dir] => {
                let path = locks.lock_path("counter")?;
                let locks = FileLocker::open(path.parent().unwrap()).await?;
                for _ in 0..20 {
                    if let Some(lease) = locks.try_acquire("counter").await? {
                        add_one(lease, dir).await?;
                    }
                }
            }
            _ => panic!("unknown task {words:?}"),
        }
    }
    Ok(())
}

/// Checks that the log of [`add_one`] stands still under the lease, and ends with a lower fence.
async fn audit(lease: FileLease, dir: &str) -> Result<()> {
    let log = || fs::read_to_string(Path::new(dir).join("log")).unwrap();
    let before = log();
    tokio::task::yield_now().await;
    assert!(log() == before, "a writer was let in beside a reader");
    let written = before.split_whitespace().next_back();
    assert!(written.is_none_or(|fence| fence.parse::<u64>().unwrap() < lease.fence().get()));
    lease.release().await
}

/// Adds one to `counter` in `dir`, in steps that only the lease protects, and logs the new count
/// with the fence.
async fn add_one(lease: FileLease, dir: &str) -> Result<()> {
    let path = Path::new(dir).join("counter");
    let count = fs::read_to_string(&path).unwrap().parse::<u64>().unwrap() + 1;
    std::thread::yield_now();
    let mut counter = File::options().write(true).open(path).unwrap();
    let digits = count.to_string();
    counter.write_all(digits.as_bytes()).unwrap();
    // 32 bytes never straddle a page, so that a kill cannot tear a line.
    let line = format!("{count:>11} {:>19}\n", lease.fence().get());
    let log = File::options()
        .append(true)
        .open(Path::new(dir).join("log"));
    log.unwrap().write_all(line.as_bytes()).unwrap();
    lease.release().await
}
