//! A short fault run on each backend, and on lockers that are broken on purpose.

use std::process::Command;

/// Whether the run passed, and its report.
fn run(args: &[&str]) -> (bool, String) {
    let output = Command::new(env!("CARGO_BIN_EXE_faults"))
        .args(args)
        .output()
        .unwrap();
    let report = [output.stdout, output.stderr].concat();
    (output.status.success(), String::from_utf8(report).unwrap())
}

fn passes(backend: &str) {
    let (passed, report) = run(&[backend, "grants=800"]);
    assert!(passed && report.contains("10 faults"), "{report}");
    // These must have happened for the checks to prove anything.
    for count in [" 0 acknowledged", " 0 refused", " 0 runs"] {
        assert!(!report.contains(count), "{report}");
    }
    let has_readers = !matches!(backend, "mariadb" | "mysql");
    assert_eq!(!report.contains(" 0 audits"), has_readers, "{report}");
}

fn is_caught(backend: &str, flaw: &str, violations: &[&str]) {
    let grants = if backend == "postgres" {
        "grants=800"
    } else {
        "grants=2000"
    };
    let (passed, report) = run(&[backend, flaw, "faults=0", grants]);
    for violation in violations {
        assert!(
            !passed && report.contains(violation),
            "{violation}: {report}"
        );
    }
}

#[test]
fn local_survives_faults() {
    passes("local");
}

#[test]
fn file_survives_faults() {
    passes("file");
}

#[test]
fn sqlite_survives_faults() {
    passes("sqlite");
}

#[test]
#[ignore = "needs PostgreSQL"]
fn postgres_survives_faults() {
    passes("postgres");
}

#[test]
#[ignore = "needs PostgreSQL"]
fn postgres_survives_failovers() {
    // Two, so that the second is to a standby of a promoted one.
    let (passed, report) = run(&["postgres", "grants=400", "faults=2", "failovers=2"]);
    assert!(passed && report.contains("{Failover: 2}"), "{report}");
    assert!(!report.contains(" 0 acknowledged"), "{report}");
}

#[test]
#[ignore = "needs PgBouncer"]
fn postgres_behind_pgbouncer_survives_faults() {
    passes("pgbouncer");
}

#[test]
#[ignore = "needs MariaDB"]
fn mariadb_survives_faults() {
    passes("mariadb");
}

#[test]
#[ignore = "needs MySQL"]
fn mysql_survives_faults() {
    passes("mysql");
}

#[test]
fn lockers_that_do_not_exclude_each_other_are_caught() {
    is_caught(
        "file",
        "flaw=split",
        &[
            "Writer: holders overlapped, and",
            "Permit: holders overlapped, and",
            "Leader: holders overlapped, and",
            "a job succeeded twice",
        ],
    );
}

#[test]
fn a_repeating_fence_is_caught() {
    is_caught(
        "local",
        "flaw=repeat",
        &[
            "Writer: a fence was repeated",
            "Reader: a fence was repeated",
        ],
    );
}

#[test]
fn a_falling_fence_is_caught_in_every_role() {
    let falls = [
        "Writer: a fence fell",
        "Reader: a fence fell",
        "Permit: a fence fell",
        "Job: a fence fell",
        "Leader: a fence fell",
        "ItemWriter: a fence fell",
        "ItemReader: a fence fell",
    ];
    is_caught("local", "flaw=fall", &falls);
}

#[test]
fn readers_beside_writers_are_caught() {
    is_caught(
        "local",
        "flaw=barge",
        &[
            "Reader: holders overlapped, and",
            "a reader saw a wrong total",
        ],
    );
}

#[test]
fn a_permit_too_many_is_caught() {
    is_caught("local", "flaw=oversell", &["a permit too many"]);
}

#[test]
fn a_job_that_keeps_no_mark_is_caught() {
    is_caught("local", "flaw=forget", &["a job succeeded twice"]);
}

#[test]
fn a_leaked_lock_is_caught() {
    is_caught(
        "file",
        "flaw=leak",
        &["00 cannot be acquired", "exports cannot be acquired"],
    );
}

#[test]
fn unfenced_reads_are_caught_in_memory() {
    is_caught("local", "flaw=unfenced", &["an update was lost"]);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn unfenced_reads_are_caught_on_postgres() {
    is_caught("postgres", "flaw=unfenced", &["an update was lost"]);
}
