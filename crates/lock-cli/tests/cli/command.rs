//! What the command gets, and what comes back from it.

use std::{
    ffi::OsStr,
    fs::{self, File},
    io,
    os::unix::{ffi::OsStrExt, process::ExitStatusExt},
    time::Duration,
};

use fenced_lock::prelude::*;
use lock_tests::child::Child;
use rustix::process::Signal;

use crate::support::*;

#[tokio::test]
async fn its_status_and_streams_are_passed_on() {
    let locks = Locks::files();
    let ran = ran(&mut locks.script(&[], "echo out; echo err >&2; exit 42")).await;
    assert_eq!((ran.code, &*ran.out, &*ran.err), (42, "out\n", "err\n"));
    let killed = output(&mut locks.script(&[], "kill -9 $$")).await;
    assert_eq!(killed.status.code(), Some(137));
}

#[tokio::test]
async fn one_that_cannot_start_has_the_status_of_a_shell() {
    let locks = Locks::files();
    fs::write(locks.path("text"), "").unwrap();
    for (program, code) in [("no-such-program", 127), ("./text", 126)] {
        ran(&mut locks.command("run", &["job", "--", program]))
            .await
            .fails(code, program);
    }
}

#[tokio::test]
async fn arguments_and_paths_need_not_be_utf8() {
    let (locks, odd) = (Locks::at(&[]), OsStr::from_bytes(b"\xff \xfe"));
    let mut run = locks.command("run", &["--dir"]);
    run.arg(odd)
        .args(["job", "--", "printf", "%s|", "--", "-n", ""])
        .arg(odd);
    assert_eq!(output(&mut run).await.stdout, b"--|-n||\xff \xfe|");
    assert!(locks.path("").join(odd).is_dir());
    let mut run = locks.command("run", &["--dir", "locks"]);
    ran(run.arg(odd).args(["--", "true"]))
        .await
        .fails(2, "not UTF-8");
}

#[tokio::test]
async fn it_inherits_what_it_would_without_us() {
    let locks = Locks::files();
    let show = "sh -c 'ls /proc/self/fd'; grep -E '^Sig(Blk|Ign)' /proc/self/status";
    let seen = async |prefix: &str| {
        let script = show.replace("sh -c", &format!("{prefix} sh -c"));
        let script = script.replace("grep", &format!("{prefix} grep"));
        let mut shell = clean("sh");
        shell.args([
            "-c",
            &format!("trap '' HUP; exec 7</dev/null; {script}"),
            PROGRAM,
        ]);
        ran(shell.current_dir(locks.path(""))).await.success()
    };
    assert_eq!(seen("\"$0\" run --dir locks job --").await, seen("").await);
}

#[tokio::test]
async fn a_caller_that_ignores_sigchld_still_gets_the_status() {
    let locks = Locks::files();
    let mut run = clean("env");
    run.args(["--ignore-signal=CHLD", PROGRAM, "run", "--dir"])
        .arg(locks.path("locks"));
    assert_eq!(
        ran(run.args(["job", "--", "sh", "-c", "exit 5"]))
            .await
            .code,
        5
    );
}

#[tokio::test]
async fn a_signal_reaches_it_and_it_tidies_up_under_the_lock() {
    let locks = Locks::files();
    let script =
        "trap 'echo told; read -r _; exit 7' HUP INT TERM USR1; sleep 120 & echo ready; wait";
    for sent in [Signal::TERM, Signal::INT, Signal::HUP, Signal::USR1] {
        // Whoever runs the tests may have some of these ignored.
        let mut run = locks.command("run", &["job", "--", "env", "--default-signal"]);
        let mut holder = Child::spawn(run.args(["sh", "-c", script]));
        assert_eq!(holder.recv().await, "ready");
        signal(holder.id(), sent);
        assert_eq!(holder.recv().await, "told");
        assert_eq!(locks.try_job(&[]).await, 75);
        assert_eq!(holder.finish().await.code(), Some(7));
    }
}

#[tokio::test]
async fn sigterm_ends_a_wait_and_a_plain_command() {
    let locks = Locks::files();
    let mut holder = locks.holder(&[]).await;
    let log = File::create(locks.path("log")).unwrap();
    let mut waiter = Child::spawn(locks.script(&[], "echo ran").stderr(log));
    line_in(&locks.path("log")).await;
    signal(waiter.id(), Signal::TERM);
    assert_eq!(waiter.finish().await.signal(), Some(Signal::TERM.as_raw()));
    signal(holder.id(), Signal::TERM);
    assert_eq!(holder.next_line().await, None);
    assert_eq!(holder.finish().await.code(), Some(143));
}

#[tokio::test]
async fn a_slow_grant_of_a_free_lock_is_not_called_a_wait() {
    let locks = Locks::files();
    let faults = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../../tests/tests/file/linux/faults.c"
    );
    let mut cc = clean("cc");
    cc.args(["-shared", "-fPIC", faults, "-o"]);
    ran(cc.arg(locks.path("faults.so"))).await.success();
    // From now on, the first sync is the grant's.
    assert_eq!(locks.try_job(&[]).await, 0);
    fs::write(locks.path("stalled-sync"), "").unwrap();

    let mut run = locks.script(&[], "echo ran");
    run.env("LD_PRELOAD", locks.path("faults.so"))
        .env("FAULTS", locks.path(""))
        .stderr(File::create(locks.path("log")).unwrap());
    let mut slow = Child::spawn(&mut run);
    assert_eq!(slow.recv().await, "stalled");
    assert_eq!(slow.recv_within(Duration::from_secs(3)).await, None);
    fs::remove_file(locks.path("stalled-sync")).unwrap();
    assert_eq!(slow.recv().await, "ran");
    assert_eq!(fs::read_to_string(locks.path("log")).unwrap(), "");
}

#[tokio::test]
async fn closed_streams_cause_no_panic() {
    let locks = Locks::files();
    let cases = [
        (locks.command("run", &["job", "--", "yes"]), 141),
        (locks.command("run", &["job", "--", "no-such-program"]), 127),
        (locks.command("run", &["--bad"]), 2),
        (locks.command("run", &["--help"]), 0),
        (locks.command("status", &["job"]), 0),
    ];
    for (mut command, code) in cases {
        let (_, closed) = io::pipe().unwrap();
        command.stdout(closed.try_clone().unwrap()).stderr(closed);
        assert_eq!(
            command.status().await.unwrap().code(),
            Some(code),
            "{command:?}"
        );
    }
    let mut shell = clean("sh");
    shell.args([
        "-c",
        r#""$0" run --dir locks job -- echo lost <&- >&- 2>&-"#,
        PROGRAM,
    ]);
    ran(shell.current_dir(locks.path(""))).await.success();
    assert_eq!(locks.try_job(&[]).await, 0);
}

#[tokio::test]
async fn it_and_the_library_share_locks_and_fences() {
    let locks = Locks::files();
    let library = FileLocker::open(locks.path("locks")).await.unwrap();
    let lease = library.acquire("job").await.unwrap();
    assert_eq!(locks.try_job(&[]).await, 75);
    lease.release().await.unwrap();
    let fence = ran(&mut locks.script(&[], "printf $FENCED_LOCK_FENCE"))
        .await
        .success();
    let next = library.acquire("job").await.unwrap().fence();
    assert!((lease.fence().get() + 1..next.get()).contains(&fence.parse().unwrap()));
}

#[tokio::test]
async fn it_gets_our_variables_unless_they_have_a_password() {
    let locks = Locks::files();
    for (url, passed) in [
        ("postgres://app@127.0.0.1/app", true),
        ("postgres://app:hunter2@127.0.0.1/app", false),
        ("postgres://app@127.0.0.1/app?password=hunter2", false),
        ("postgres://app:hunter2/@127.0.0.1/app", false),
    ] {
        let mut run = locks.command("run", &["job", "--", "env"]);
        run.env("FENCED_LOCK_POSTGRES", url)
            .env("FENCED_LOCK_MYSQL", url);
        let seen = ran(&mut run).await.success();
        assert_eq!(
            seen.matches(url).count(),
            if passed { 2 } else { 0 },
            "{seen}"
        );
    }

    let locks = Locks::at(&[]);
    let inner = [
        PROGRAM,
        "run",
        "inner",
        "--",
        "printenv",
        "FENCED_LOCK_NAME",
    ];
    let mut nested = locks.command("run", &["outer", "--"]);
    nested
        .args(inner)
        .env("FENCED_LOCK_DIR", "locks")
        .env("FENCED_LOCK_SQLITE", "");
    assert_eq!(ran(&mut nested).await.success(), "inner\n");
}
