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
    let (passed, report) = run(&[backend]);
    assert!(passed && report.contains("10 faults"), "{report}");
    // Both must have happened for the books to prove anything.
    assert!(
        !report.contains(" 0 acknowledged") && !report.contains(" 0 refused"),
        "{report}"
    );
}

fn is_caught(backend: &str, flaw: &str, violation: &str) {
    let (passed, report) = run(&[backend, flaw, "faults=0", "grants=2000"]);
    assert!(!passed && report.contains(violation), "{report}");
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
    is_caught("file", "flaw=split", "the old one was not told");
}

#[test]
fn a_repeating_fence_is_caught() {
    is_caught("local", "flaw=repeat", "a fence was repeated");
}

#[test]
fn a_leaked_lock_is_caught() {
    is_caught("file", "flaw=leak", "a name cannot be acquired");
}

#[test]
fn unfenced_reads_are_caught_in_memory() {
    is_caught("local", "flaw=unfenced", "an update was lost");
}

#[test]
#[ignore = "needs PostgreSQL"]
fn unfenced_reads_are_caught_on_postgres() {
    is_caught("postgres", "flaw=unfenced", "an update was lost");
}
