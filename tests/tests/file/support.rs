use std::{
    fmt::Debug,
    fs::{self, File},
    path::{Path, PathBuf},
    time::Duration,
};

use lock_core::{Lease, Result};
use lock_file::FileLocker;
pub(crate) use lock_tests::sees_every_lock;
use lock_tests::{PATIENCE, child::Child};
use tempfile::TempDir;
use tokio::{
    process::Command,
    time::{sleep, timeout},
};

pub(crate) const WORKER: &str = env!("CARGO_BIN_EXE_file-worker");

/// How long something that must not happen is watched for. It is longer than a waiter's grace.
pub(crate) const MOMENT: Duration = Duration::from_millis(200);

/// A scratch directory, and the path in it of a lock directory that does not exist yet.
pub(crate) struct Sandbox {
    pub(crate) root: PathBuf,
    pub(crate) dir: PathBuf,
    _scratch: TempDir,
}

impl Sandbox {
    pub(crate) fn new() -> Self {
        let scratch = tempfile::tempdir().unwrap();
        let root = scratch.path().canonicalize().unwrap();
        #[cfg(unix)]
        fs::set_permissions(&root, std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
        Self {
            dir: root.join("locks"),
            root,
            _scratch: scratch,
        }
    }

    pub(crate) async fn locker(&self) -> FileLocker {
        FileLocker::open(&self.dir).await.unwrap()
    }

    pub(crate) fn command(&self) -> Command {
        worker_on(&self.dir)
    }

    pub(crate) async fn worker(&self) -> Child {
        opened(&mut self.command()).await
    }

    /// Fills the directory with unused lock files, so that the `opening` of a locker sweeps it.
    pub(crate) async fn sweep_by(&self, opening: impl Future) {
        let filler = |n: u32| self.dir.join(format!("{n:064x}.lock"));
        (0..200).for_each(|n| fs::write(filler(n), "").unwrap());
        opening.await;
        assert!(!filler(0).exists(), "the directory was not swept");
    }

    /// The ledger's one file.
    pub(crate) fn ledger_file(&self) -> PathBuf {
        let [file] = entries(&self.dir.join("ledger")).try_into().unwrap();
        file
    }
}

pub(crate) fn worker_on(dir: &Path) -> Command {
    let mut command = Command::new(WORKER);
    command.arg(dir);
    command
}

pub(crate) async fn opened(command: &mut Command) -> Child {
    let mut worker = Child::spawn(command);
    assert_eq!(worker.recv().await, "ok");
    worker
}

pub(crate) async fn tell(worker: &mut Child, command: &str) {
    assert_eq!(worker.ask(command).await, "ok");
}

/// The fence that the worker answers `command` with.
pub(crate) async fn fence(worker: &mut Child, command: &str) -> u64 {
    let reply = worker.ask(command).await;
    reply.parse().expect(&reply)
}

/// Acquires and releases `name` so many times, and gives the last fence.
pub(crate) async fn cycle(locks: &FileLocker, name: &str, times: usize) -> u64 {
    let mut last = 0;
    for _ in 0..times {
        let lease = soon(locks.acquire(name)).await.unwrap();
        assert!(lease.fence().get() > last, "{lease:?} came after {last}");
        last = lease.fence().get();
        lease.release().await.unwrap();
    }
    last
}

pub(crate) async fn soon<T>(future: impl Future<Output = T>) -> T {
    timeout(PATIENCE, future).await.expect("it finishes")
}

pub(crate) async fn eventually(mut done: impl FnMut() -> bool) {
    soon(async {
        while !done() {
            sleep(Duration::from_millis(1)).await;
        }
    })
    .await;
}

pub(crate) fn is_locked(path: &Path) -> bool {
    let file = File::options().write(true).open(path).unwrap();
    let locked = file.try_lock().is_err();
    // Another test may be forking just now.
    let _ = file.unlock();
    locked
}

/// Waits until exactly `waiters` lockers wait for `name`: one at its marker, the rest with tickets.
pub(crate) async fn until_queued(locks: &FileLocker, name: &str, waiters: usize) {
    let path = locks.lock_path(name).unwrap();
    eventually(|| {
        let tickets = fs::read_dir(path.with_extension("queue"))
            .into_iter()
            .flatten();
        let tickets: Vec<_> = tickets.flatten().map(|ticket| ticket.path()).collect();
        tickets.len() + 1 == waiters
            && has_waiter(&path.with_extension("next"))
            && tickets.iter().all(|ticket| has_waiter(ticket))
    })
    .await;
}

/// Asks the kernel, since trying the lock would disturb the queue.
#[cfg(target_os = "linux")]
fn has_waiter(path: &Path) -> bool {
    use std::os::unix::fs::MetadataExt;

    let inode = fs::metadata(path).map(|file| format!(":{} ", file.ino()));
    inode.is_ok_and(|inode| fs::read_to_string("/proc/locks").unwrap().contains(&inode))
}

#[cfg(not(target_os = "linux"))]
fn has_waiter(path: &Path) -> bool {
    path.exists()
}

pub(crate) fn entries(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).unwrap();
    entries.map(|entry| entry.unwrap().path()).collect()
}

/// An error as a worker shows it.
#[track_caller]
pub(crate) fn shown<T: Debug>(outcome: Result<T>) -> String {
    let error = outcome.unwrap_err();
    format!("{} {error}", error.code())
}

#[track_caller]
pub(crate) fn assert_error(shown: &str, code: &str, path: &Path, cause: &str) {
    let path = path.to_str().unwrap().replace('\\', "\\\\");
    let complete = shown.starts_with(code) && shown.contains(&path) && shown.contains(cause);
    assert!(complete, "expected {code}, {path} and {cause:?}: {shown}");
}

pub(crate) const MISCONFIGURED: &str = "LOCK_MISCONFIGURED";
pub(crate) const FAILED: &str = "LOCK_BACKEND_FAILED";

pub(crate) async fn take_by_trying(locks: &FileLocker, name: &str) -> lock_file::FileLease {
    loop {
        match locks.try_acquire(name).await.unwrap() {
            Some(lease) => return lease,
            None => tokio::task::yield_now().await,
        }
    }
}

/// What the lock directory holds besides its ledger.
pub(crate) fn leftovers(sandbox: &Sandbox) -> Vec<PathBuf> {
    let mut left = entries(&sandbox.dir);
    left.retain(|path| {
        !(path.ends_with("ledger") || cfg!(windows) && path.ends_with("ledger.lock"))
    });
    left
}
