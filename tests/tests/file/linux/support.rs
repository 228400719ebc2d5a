use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::Path,
    time::Duration,
};

use lock_file::FileLocker;
use lock_tests::child::Child;

pub(crate) use crate::support::*;

impl Sandbox {
    pub(crate) async fn locker_that_never_polls(&self) -> FileLocker {
        let builder = FileLocker::builder(&self.dir).poll_interval(Duration::MAX);
        builder.open().await.unwrap()
    }

    /// With a lock directory of this owner, group and mode.
    pub(crate) fn with_dir(owner: u32, group: u32, mode: u32) -> Self {
        let sandbox = Self::new();
        fs::create_dir(&sandbox.dir).unwrap();
        std::os::unix::fs::chown(&sandbox.dir, Some(owner), Some(group)).unwrap();
        chmod(&sandbox.dir, mode);
        sandbox
    }

    /// A worker of another user, which has a group of its own and is in `group` too.
    pub(crate) async fn user(&self, user: u32, group: u32) -> Child {
        let ids = [user, user, group].map(|id| id.to_string());
        opened(self.command().args(ids)).await
    }

    /// A worker that suffers the faults that [`fault`](Self::fault) turns on.
    pub(crate) async fn faulty_worker(&self) -> Child {
        opened(&mut self.faulty_command()).await
    }

    pub(crate) fn faulty_command(&self) -> tokio::process::Command {
        let library = self.root.join("faults.so");
        if !library.exists() {
            let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/file/linux/faults.c");
            run("cc", &[&"-shared", &"-fPIC", &source, &"-o", &library]);
        }
        let mut command = self.command();
        command.env("LD_PRELOAD", library).env("FAULTS", &self.root);
        command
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
}

pub(crate) fn chmod(path: &Path, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

pub(crate) fn run(program: &str, args: &[&dyn AsRef<std::ffi::OsStr>]) {
    let output = std::process::Command::new(program).args(args).output();
    let output = output.expect(program);
    assert!(output.status.success(), "{program}: {output:?}");
}
