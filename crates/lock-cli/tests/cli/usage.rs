//! Bad input gets one line and the documented status.

use crate::support::*;

#[tokio::test]
async fn bad_usage_is_2() {
    let cases = [
        ("", "requires a subcommand"),
        ("lock", "'lock'"),
        ("run --dir d --bogus job -- true", "'--bogus'"),
        ("run --dir d job", "NAME -- COMMAND"),
        ("run --dir d job --", "NAME -- COMMAND"),
        ("run --dir d -- echo hello", "NAME -- COMMAND"),
        ("run --dir d job true", "put -- before"),
        ("run --dir ~/d job -- true", "takes a path"),
        ("run --sqlite file:app.db job -- true", "takes a path"),
        ("run --dir d --once-per 5M job -- true", "m for minutes"),
        (
            "run --postgres postgres://u:hunter2@127.0.0.1:1/d?ssl_mode=verify-full job -- true",
            "\"ssl_mode\" is unknown",
        ),
        (
            "run --mysql mysql://u:hunter2@127.0.0.1:1/d?useSSL=true job -- true",
            "\"useSSL\" is unknown",
        ),
        ("run job -- true", "exactly one of"),
        ("run --dir d --sqlite f job -- true", "exactly one of"),
        ("run --dir= job -- true", "takes a path"),
        ("run --dir d -w soon job -- true", "expected a time"),
        ("run --dir d -w=-1 job -- true", "expected a time"),
        ("run --dir d -w nan job -- true", "expected a time"),
        ("run --dir d -w 1e99 job -- true", "expected a time"),
        ("run --dir d -E 256 job -- true", "256"),
        ("run --dir d --once-per 0 job -- true", "must last"),
        (
            "run --dir d --once-per 1h -s job -- true",
            "cannot be used with",
        ),
        ("run --dir d --namespace n job -- true", "--namespace needs"),
        ("run --dir d --schema s job -- true", "--schema needs"),
        ("run --sqlite :memory: job -- true", "in memory"),
        (
            "run --mysql mysql://u:hunter2@127.0.0.1:1/d -s job -- true",
            "no shared locks",
        ),
        ("status --dir d", "<NAME>"),
        ("status --postgres hunter2 job", "bad URL"),
        (
            "status --postgres mysql://u:hunter2@127.0.0.1:1/d job",
            "postgres://",
        ),
        (
            "status --mysql postgres://u:hunter2@127.0.0.1:1/d job",
            "mysql://",
        ),
        (
            "status --postgres postgres://u:hunter2@127.0.0.1:port/d job",
            "port",
        ),
        (
            "status --postgres postgres://u:hunter2@127.0.0.1:1/d?sslmode=on job",
            "`sslmode`",
        ),
        (
            "status --postgres postgres://127.0.0.1:1/hunter2@127.0.0.1/d job",
            "%2F",
        ),
        (
            "status --dir postgres://u:hunter2@127.0.0.1:1/d job",
            "takes a path",
        ),
        (
            "status --sqlite postgres://127.0.0.1:1/d?password=hunter2 job",
            "takes a path",
        ),
        (
            "status job postgres://u:hunter2@127.0.0.1:1/d",
            "unexpected argument",
        ),
        (
            "run -w postgres://u:hunter2@127.0.0.1:1/d job -- true",
            "expected a time",
        ),
    ];
    let locks = Locks::at(&[]);
    for (line, cause) in cases {
        let mut command = clean(PROGRAM);
        command
            .args(line.split_whitespace())
            .current_dir(locks.path(""));
        ran(&mut command).await.fails(2, cause);
    }
    for name in ["", &"n".repeat(4097)] {
        ran(&mut locks.command("run", &["--dir=d", name, "--", "true"]))
            .await
            .fails(2, "4096");
        ran(&mut locks.command("status", &["--dir=d", name]))
            .await
            .fails(2, "4096");
    }
    let mut both = locks.command("status", &["job"]);
    both.env("FENCED_LOCK_DIR", "d")
        .env("FENCED_LOCK_SQLITE", "f");
    ran(&mut both).await.fails(2, "exactly one of");
    assert_eq!(locks.path("").read_dir().unwrap().count(), 0);
}

#[tokio::test]
async fn a_place_that_cannot_be_used_is_69() {
    let locks = Locks::at(&[]);
    std::fs::write(locks.path("text"), [b'x'; 200]).unwrap();
    for (flag, cause) in [("--dir=text", "text"), ("--sqlite=text", "not a database")] {
        ran(&mut locks.script(&[flag], "echo ran"))
            .await
            .fails(69, cause);
    }
    ran(&mut locks.command("status", &["--dir=text", "job"]))
        .await
        .fails(69, "text");
}

#[tokio::test]
async fn status_creates_no_directory_or_database() {
    for locks in [Locks::files(), Locks::sqlite()] {
        let json = locks.status(&["--json", "job"]).await;
        assert_eq!(json, "{\"free\":true,\"holders\":[],\"name\":\"job\"}\n");
        assert_eq!(locks.path("").read_dir().unwrap().count(), 0);
    }
    let locks = Locks::at(&[]);
    std::fs::write(locks.path("app.db"), "").unwrap();
    for flag in ["--dir=.", "--sqlite=app.db"] {
        assert_eq!(locks.status(&[flag, "job"]).await, "free\n");
    }
    assert_eq!(locks.path("").read_dir().unwrap().count(), 1);
    assert_eq!(locks.path("app.db").metadata().unwrap().len(), 0);
}

#[tokio::test]
async fn a_sqlite_url_is_the_same_as_its_path() {
    let locks = Locks::at(&[]);
    let _holder = locks.holder(&["--sqlite", "app.db"]).await;
    let mut rival = locks.script(&["-n"], "true");
    rival.env("FENCED_LOCK_SQLITE", "sqlite://app.db?mode=rwc");
    ran(&mut rival).await.fails(75, "busy");
}

#[tokio::test]
async fn help_has_examples_and_no_password() {
    for args in [&["--help"][..], &["run", "--help"], &["status", "-h"]] {
        let mut help = clean(PROGRAM);
        help.args(args)
            .env("FENCED_LOCK_POSTGRES", "postgres://u:hunter2@127.0.0.1:1/d");
        let help = ran(&mut help).await.success();
        assert!(
            help.contains("Examples:") && !help.contains("hunter2"),
            "{help}"
        );
    }
}
