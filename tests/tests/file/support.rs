use std::{
    fmt::Debug,
    fs::{self, File, Permissions},
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    time::Duration,
};

use lock_core::{Lease, Result};
use lock_file::FileLocker;
use lock_tests::{PATIENCE, child::Child};
use tempfile::TempDir;
use tokio::{
    process::Command,
    time::{sleep, timeout},
};

/// How long something that must not happen is watched for. It is longer than a waiter's courtesy.
pub(crate) const MOMENT: Duration = Duration::from_millis(200);

/// A scratch directory, and the path in it of a lock directory that does not exist yet.
pub(crate) struct Site {
    pub(crate) root: PathBuf,
    pub(crate) dir: PathBuf,
    _scratch: TempDir,
}

impl Site {
    pub(crate) fn new() -> Self {
        let scratch = tempfile::tempdir().unwrap();
        let root = scratch.path().canonicalize().unwrap();
        chmod(&root, 0o755);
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

    /// A worker that suffers the faults that [`fault`](Self::fault) turns on.
    pub(crate) async fn faulty_worker(&self) -> Child {
        let library = self.root.join("faults.so");
        if !library.exists() {
            let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/file/faults.c");
            run("cc", &[&"-shared", &"-fPIC", &source, &"-o", &library]);
        }
        let mut command = self.command();
        opened(command.env("LD_PRELOAD", library).env("FAULTS", &self.root)).await
    }

    /// Switches one of the faults of `faults.c`.
    pub(crate) fn fault(&self, name: &str, on: bool) {
        let path = self.root.join(name);
        if on {
            fs::write(path, "")
        } else {
            fs::remove_file(path)
        }
        .unwrap();
    }

    /// A worker that has locked `name` for `command`, and is stuck before it has a fence.
    pub(crate) async fn stalled_worker(&self, command: &str) -> Child {
        let mut worker = self.faulty_worker().await;
        self.fault("stalled-sync", true);
        worker.send(command).await;
        if command.starts_with("start") {
            let mut lines = [worker.recv().await, worker.recv().await];
            lines.sort();
            assert_eq!(lines, ["ok", "stalled"]);
        } else {
            assert_eq!(worker.recv().await, "stalled");
        }
        worker
    }

    /// The ledger's one file.
    pub(crate) fn ledger_file(&self) -> PathBuf {
        let [file] = entries(&self.dir.join("ledger")).try_into().unwrap();
        file
    }
}

pub(crate) fn worker_on(dir: &Path) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_file-worker"));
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
    let file = File::open(path).unwrap();
    let locked = file.try_lock().is_err();
    // Another test may be forking just now.
    file.unlock().unwrap();
    locked
}

/// Waits until the kernel shows a waiter as first in line for `name`.
pub(crate) async fn until_in_line(locks: &FileLocker, name: &str) {
    let marker = locks.lock_path(name).unwrap().with_extension("next");
    eventually(|| {
        let inode = fs::metadata(&marker).map(|marker| format!(":{} ", marker.ino()));
        inode.is_ok_and(|inode| fs::read_to_string("/proc/locks").unwrap().contains(&inode))
    })
    .await;
}

pub(crate) fn entries(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).unwrap();
    entries.map(|entry| entry.unwrap().path()).collect()
}

pub(crate) fn chmod(path: &Path, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

pub(crate) fn run(program: &str, args: &[&dyn AsRef<std::ffi::OsStr>]) {
    let output = std::process::Command::new(program).args(args).output();
    let output = output.expect(program);
    assert!(output.status.success(), "{program}: {output:?}");
}

/// An error as a worker shows it.
#[track_caller]
pub(crate) fn shown<T: Debug>(outcome: Result<T>) -> String {
    let error = outcome.unwrap_err();
    format!("{} {error}", error.code())
}

#[track_caller]
pub(crate) fn assert_error(shown: &str, code: &str, path: &Path, cause: &str) {
    let path = path.to_str().unwrap();
    let complete = shown.starts_with(code) && shown.contains(path) && shown.contains(cause);
    assert!(complete, "expected {code}, {path} and {cause:?}: {shown}");
}

pub(crate) const MISCONFIGURED: &str = "LOCK_MISCONFIGURED";
pub(crate) const FAILED: &str = "LOCK_BACKEND_FAILED";
