use std::{
    ffi::{OsStr, OsString},
    fs,
    path::{Path, PathBuf},
    process::{Output, Stdio},
    time::Duration,
};

use lock_tests::{Database, Kind, PATIENCE, child::Child};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tokio::{
    process::Command,
    time::{sleep, timeout},
};

pub(crate) const PROGRAM: &str = env!("CARGO_BIN_EXE_fenced-lock");

/// Starts processes that try to get away, and prints their ids and its own on one line. They all
/// ignore SIGTERM, and end by themselves if a test fails.
pub(crate) const FAMILY: &str = r#"
    trap '' TERM
    sleep 120 >/dev/null & child=$!
    orphan=$(sleep 120 >/dev/null & echo $!)
    daemon=$(setsid sh -c 'sleep 120 >/dev/null & echo $!')
    deep=$(setsid sh -c 'sleep 120 >/dev/null & echo $$ $!; exec >/dev/null; wait' &)
    echo $$ $child $orphan $daemon $deep
    read -r _
"#;

/// `program`, which sees none of the developer's own settings.
pub(crate) fn clean(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command
        .env_clear()
        .envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
    command.stdin(Stdio::null()).kill_on_drop(true);
    command
}

/// Somewhere for locks that no other test uses, and a working directory.
pub(crate) struct Locks {
    scratch: TempDir,
    flags: Vec<OsString>,
}

impl Locks {
    pub(crate) fn at(flags: &[&str]) -> Self {
        Self {
            scratch: TempDir::new().unwrap(),
            flags: flags.iter().map(Into::into).collect(),
        }
    }

    pub(crate) fn files() -> Self {
        Self::at(&["--dir", "locks"])
    }

    pub(crate) fn sqlite() -> Self {
        Self::at(&["--sqlite", "app.db"])
    }

    pub(crate) fn database(database: &Database) -> Self {
        let flag = match database.kind() {
            Kind::Postgres => "--postgres",
            Kind::MariaDb | Kind::MySql => "--mysql",
        };
        Self::at(&[flag, &database.url(), "--namespace", database.name()])
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    pub(crate) fn command(&self, action: &str, args: &[&str]) -> Command {
        let mut command = clean(PROGRAM);
        command
            .current_dir(&self.scratch)
            .arg(action)
            .args(&self.flags)
            .args(args);
        command
    }

    /// Runs `script` under the lock `job`.
    pub(crate) fn script(&self, flags: &[&str], script: &str) -> Command {
        self.command("run", &[flags, &["job", "--", "sh", "-c", script]].concat())
    }

    /// Has the lock `job` until it is told to finish.
    pub(crate) async fn holder(&self, flags: &[&str]) -> Child {
        let mut holder = Child::spawn(&mut self.script(flags, "exec cat"));
        assert_eq!(holder.ask("inside").await, "inside");
        holder
    }

    pub(crate) async fn try_job(&self, flags: &[&str]) -> i32 {
        ran(&mut self.script(&[flags, &["-n"]].concat(), "true"))
            .await
            .code
    }

    pub(crate) async fn status(&self, args: &[&str]) -> String {
        ran(&mut self.command("status", args)).await.success()
    }
}

#[derive(Debug)]
pub(crate) struct Ran {
    pub(crate) code: i32,
    pub(crate) out: String,
    pub(crate) err: String,
}

impl Ran {
    /// Its output, if it succeeded.
    #[track_caller]
    pub(crate) fn success(self) -> String {
        assert_eq!(self.code, 0, "{self:?}");
        self.out
    }

    /// Checks for this status, and for one line on standard error that has `cause`.
    #[track_caller]
    pub(crate) fn fails(&self, code: i32, cause: &str) {
        assert_eq!((self.code, &*self.out), (code, ""), "{self:?}");
        assert_eq!(self.err.lines().count(), 1, "{self:?}");
        assert!(self.err.starts_with("fenced-lock: "), "{self:?}");
        assert!(self.err.contains(cause), "no {cause:?} in {self:?}");
        assert!(!self.err.contains("hunter2"), "a password in {self:?}");
    }
}

pub(crate) async fn output(command: &mut Command) -> Output {
    timeout(PATIENCE, command.output()).await.unwrap().unwrap()
}

pub(crate) async fn ran(command: &mut Command) -> Ran {
    let output = output(command).await;
    Ran {
        code: output.status.code().expect("no signal ended it"),
        out: String::from_utf8(output.stdout).unwrap(),
        err: String::from_utf8(output.stderr).unwrap(),
    }
}

/// Starts `command`, which runs [`FAMILY`], and gives the ids of that.
pub(crate) async fn family(command: &mut Command) -> (Child, Vec<u32>) {
    let mut holder = Child::spawn(command);
    let line = holder.recv().await;
    let ids: Vec<u32> = line.split(' ').map(|id| id.parse().unwrap()).collect();
    assert_eq!(living(&ids).len(), 6, "{line}");
    (holder, ids)
}

/// The state letter of a process, and its parent.
pub(crate) fn state(id: u32) -> Option<(char, u32)> {
    let stat = fs::read_to_string(format!("/proc/{id}/stat")).ok()?;
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    Some((fields.next()?.chars().next()?, fields.next()?.parse().ok()?))
}

pub(crate) fn living(ids: &[u32]) -> Vec<u32> {
    let lives = |id: &u32| state(*id).is_some_and(|(state, _)| state != 'Z');
    ids.iter().copied().filter(lives).collect()
}

pub(crate) fn pid(id: u32) -> Pid {
    Pid::from_raw(id as i32).unwrap()
}

pub(crate) fn signal(id: u32, signal: Signal) {
    kill_process(pid(id), signal).unwrap();
}

pub(crate) async fn until(mut condition: impl AsyncFnMut() -> bool) {
    let met = async {
        while !condition().await {
            sleep(Duration::from_millis(10)).await;
        }
    };
    timeout(PATIENCE, met).await.expect("the condition is met");
}

/// Waits until the file at `path` has a whole line, and gives it.
pub(crate) async fn line_in(path: &Path) -> String {
    let read = || fs::read_to_string(path).unwrap_or_default();
    until(async || read().ends_with('\n')).await;
    read()
}
