//! Under an interactive shell, on a real pseudo-terminal.

use std::{
    fs::File,
    io::{Read, Write},
    thread,
};

use lock_tests::PATIENCE;
use rustix::{
    process::Signal,
    pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt},
};
use tokio::{process::Child, sync::mpsc, time::timeout};

use crate::support::*;

const PROMPT: &str = "prompt> ";

struct Terminal {
    keyboard: File,
    screen: mpsc::UnboundedReceiver<u8>,
    _shell: Child,
}

impl Terminal {
    /// In its shell, `$RUN` starts a command under the lock `job`.
    async fn open(locks: &Locks) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let keyboard = File::from(openpt(flags).unwrap());
        unlockpt(&keyboard).unwrap();
        let device = ioctl_tiocgptpeer(&keyboard, flags).unwrap();
        let stream = || device.try_clone().unwrap();
        std::os::unix::fs::symlink(PROGRAM, locks.path("fenced-lock")).unwrap();
        let shell = clean("setsid")
            .args([
                "--ctty",
                "env",
                "--default-signal",
                "bash",
                "--norc",
                "--noediting",
                "-i",
            ])
            .envs([("PS1", PROMPT), ("HISTFILE", "")])
            .env("RUN", "./fenced-lock run --dir locks job --")
            .current_dir(locks.path(""))
            .stdin(stream())
            .stdout(stream())
            .stderr(stream())
            .spawn();
        let (shown, screen) = mpsc::unbounded_channel();
        let output = std::io::BufReader::new(keyboard.try_clone().unwrap());
        thread::spawn(move || {
            output
                .bytes()
                .map_while(Result::ok)
                .try_for_each(|b| shown.send(b))
        });
        let mut terminal = Self {
            keyboard,
            screen,
            _shell: shell.unwrap(),
        };
        terminal.type_until("", PROMPT).await;
        terminal.type_until("stty -echo\n", PROMPT).await;
        terminal
    }

    /// Types `keys`, and gives all that is shown up to `expected`.
    async fn type_until(&mut self, keys: &str, expected: &str) -> String {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
        let mut shown = String::new();
        while !shown.ends_with(expected) {
            match timeout(PATIENCE, self.screen.recv()).await {
                Ok(Some(byte)) => shown.push(byte.into()),
                _ => panic!("no {expected:?} in {shown:?}"),
            }
        }
        shown
    }

    async fn last_status(&mut self) -> String {
        let shown = self.type_until("echo $?\n", PROMPT).await;
        shown.lines().next().unwrap().to_owned()
    }
}

#[tokio::test]
async fn a_command_reads_the_terminal_and_so_does_the_rest_of_its_pipeline() {
    let locks = Locks::files();
    let mut terminal = Terminal::open(&locks).await;
    let ask = "$RUN sh -c 'test -t 0 -a -t 1 && echo name?; read n </dev/tty; echo hello $n'\n";
    terminal.type_until(ask, "name?").await;
    assert!(
        terminal
            .type_until("you\n", PROMPT)
            .await
            .contains("hello you")
    );

    let pager = "$RUN yes | { read a; echo more?; read b </dev/tty; echo $a$b; }\n";
    terminal.type_until(pager, "more?").await;
    assert!(terminal.type_until("es\n", PROMPT).await.contains("yes"));
}

#[tokio::test]
async fn an_interactive_shell_has_job_control_of_its_own() {
    let locks = Locks::files();
    let mut terminal = Terminal::open(&locks).await;
    terminal
        .type_until("PS1='inner> ' $RUN bash --norc --noediting -i\n", "inner> ")
        .await;
    terminal
        .type_until("sh -c 'echo ready; exec cat'\n", "ready")
        .await;
    terminal.type_until("\x03", "inner> ").await;
    assert_eq!(locks.try_job(&[]).await, 75);
    terminal.type_until("exit 6\n", PROMPT).await;
    assert_eq!(terminal.last_status().await, "6");
}

#[tokio::test]
async fn ctrl_c_ends_the_command_and_the_script_around_it() {
    let locks = Locks::files();
    let mut terminal = Terminal::open(&locks).await;
    let script = "bash -c '$RUN sh -c \"echo ready; exec cat\"; echo went on'\n";
    terminal.type_until(script, "ready").await;
    assert!(
        !terminal
            .type_until("\x03", PROMPT)
            .await
            .contains("went on")
    );
    assert_eq!(terminal.last_status().await, "130");

    let _holder = locks.holder(&["-n"]).await;
    terminal.type_until("$RUN true\n", "waiting for").await;
    terminal.type_until("\x03", PROMPT).await;
    assert_eq!(terminal.last_status().await, "130");
}

#[tokio::test]
async fn ctrl_c_is_not_sent_a_second_time() {
    let locks = Locks::files();
    let mut terminal = Terminal::open(&locks).await;
    // Out of the terminal's reach, this command can get a SIGINT only from us.
    let script = "stty echo; $RUN setsid sh -c 'trap \"echo again\" INT; trap exit TERM; \
                  echo $PPID >guard; echo ready; sleep 120 & wait; wait'\n";
    terminal.type_until(script, "ready").await;
    let guard = line_in(&locks.path("guard")).await.trim().parse().unwrap();
    terminal.type_until("\x03", "^C").await;
    signal(state(guard).unwrap().1, Signal::TERM);
    assert!(!terminal.type_until("", PROMPT).await.contains("again"));
}

#[tokio::test]
async fn ctrl_z_stops_the_command_with_its_lock_and_fg_resumes_it() {
    let locks = Locks::files();
    let mut terminal = Terminal::open(&locks).await;
    let script = "$RUN sh -c 'echo $$ >id; echo ready; read n; echo hello $n'\n";
    terminal.type_until(script, "ready").await;
    let command = line_in(&locks.path("id")).await.trim().parse().unwrap();
    assert!(
        terminal
            .type_until("\x1a", PROMPT)
            .await
            .contains("Stopped")
    );
    until(async || state(command).unwrap().0 == 'T').await;
    assert_eq!(locks.try_job(&[]).await, 75);
    assert!(
        terminal
            .type_until("fg\nyou\n", PROMPT)
            .await
            .contains("hello you")
    );
    assert_eq!(terminal.last_status().await, "0");
}
