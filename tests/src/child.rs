//! A worker program run as a real process, and spoken to in lines.

use std::{
    process::{ExitStatus, Stdio},
    time::Duration,
};

#[cfg(unix)]
use rustix::{
    io::retry_on_intr,
    process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid},
};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    process::{ChildStdin, ChildStdout, Command},
    time::timeout,
};

use crate::PATIENCE;

/// A child process, killed on drop. Its standard error is the test's own.
///
/// A worker should exit at the end of its input, so that it cannot outlive a test that is killed.
#[derive(Debug)]
pub struct Child {
    process: tokio::process::Child,
    id: u32,
    input: Option<ChildStdin>,
    output: Lines<BufReader<ChildStdout>>,
}

impl Child {
    /// Starts `command`, such as `Command::new(env!("CARGO_BIN_EXE_worker")).arg(dir)`.
    pub fn spawn(command: &mut Command) -> Self {
        let command = command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let spawned = command.kill_on_drop(true).spawn();
        let mut process = spawned.unwrap_or_else(|error| panic!("{command:?}: {error}"));
        Self {
            id: process.id().expect("a new process has an id"),
            input: process.stdin.take(),
            output: BufReader::new(process.stdout.take().expect("it is piped")).lines(),
            process,
        }
    }

    /// The process id.
    pub fn id(&self) -> u32 {
        self.id
    }

    /// Writes `line` and a newline to the child's input.
    pub async fn send(&mut self, line: &str) {
        let input = self.input.as_mut().expect("the child's input is open");
        let sent = timeout(PATIENCE, input.write_all(format!("{line}\n").as_bytes())).await;
        sent.expect("the child reads its input")
            .expect("the child is alive");
    }

    /// The next line of output, which must come within [`PATIENCE`].
    pub async fn recv(&mut self) -> String {
        let line = self.recv_within(PATIENCE).await;
        line.expect("the child prints a line")
    }

    /// The next line of output, or `None` if the child, still running, prints none in `wait`.
    pub async fn recv_within(&mut self, wait: Duration) -> Option<String> {
        let line = timeout(wait, self.next_line()).await.ok()?;
        Some(line.expect("the child has not closed its output"))
    }

    /// The next line of output however long it takes, or `None` at its end. Cancel safe.
    pub async fn next_line(&mut self) -> Option<String> {
        self.output.next_line().await.expect("the output is text")
    }

    /// Sends `line` and gives the reply.
    pub async fn ask(&mut self, line: &str) -> String {
        self.send(line).await;
        self.recv().await
    }

    /// Kills the process, and waits until it is gone. What it printed can still be read.
    pub async fn kill(&mut self) {
        self.process.kill().await.expect("the child can be killed");
    }

    /// Closes the child's input, and waits for it to exit.
    pub async fn finish(&mut self) -> ExitStatus {
        self.input = None;
        let status = timeout(PATIENCE, self.process.wait()).await;
        status.expect("the child exits").expect("it is our child")
    }
}

#[cfg(unix)]
impl Child {
    /// Sends SIGSTOP, and waits until every thread has stopped.
    pub fn stop(&self) {
        self.signal(Signal::STOP);
        let options = WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        waitid(WaitId::Pid(self.pid()), options).expect("the child stops");
    }

    /// Sends SIGCONT.
    pub fn resume(&self) {
        self.signal(Signal::CONT);
    }

    /// As [`finish`](Self::finish) for a `Drop`, which can neither await nor panic.
    pub(crate) fn finish_blocking(&mut self) {
        self.input = None;
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        let _ = retry_on_intr(|| waitid(WaitId::Pid(self.pid()), options));
    }

    fn signal(&self, signal: Signal) {
        // Once the child has been reaped, its id may be another process's.
        assert!(self.process.id().is_some(), "the child has exited");
        kill_process(self.pid(), signal).expect("the child takes signals");
    }

    fn pid(&self) -> Pid {
        Pid::from_raw(self.id as i32).expect("no process has the id 0")
    }
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_stopped_child_answers_only_when_resumed() {
        let mut cat = Child::spawn(&mut Command::new("cat"));
        assert_eq!(cat.ask("one").await, "one");
        cat.stop();
        cat.send("two").await;
        assert_eq!(cat.recv_within(Duration::from_millis(50)).await, None);
        cat.resume();
        assert_eq!(cat.recv().await, "two");
        assert!(cat.finish().await.success());
    }

    #[tokio::test]
    async fn a_killed_child_closes_its_output() {
        let mut cat = Child::spawn(&mut Command::new("cat"));
        cat.kill().await;
        assert_eq!(cat.next_line().await, None);
    }
}
