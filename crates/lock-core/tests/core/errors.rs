use std::{error::Error, io, time::Duration};

use lock_core::{LockError, Loss, backend::check_name};

use crate::fence;

#[test]
fn every_error_has_its_code_and_an_escaped_message() {
    let name = "a\n\"";
    let stale = |resource: Option<&str>| LockError::StaleFence {
        resource: resource.map(String::from),
        fence: fence(1),
        highest: fence(2),
    };
    let deadlock = LockError::Deadlock {
        name: name.into(),
        source: "a cycle".into(),
    };
    let unsupported = LockError::Unsupported {
        operation: "a row lock",
        source: "SQLite has none".into(),
    };
    let errors = [
        LockError::misconfigured("dir", name, "it is missing"),
        check_name("").unwrap_err(),
        LockError::not_held("extend", name, fence(7), Loss::FileRemoved),
        LockError::backend_failed("acquire", name, "it is down"),
        LockError::backend_failed("connect", None, "it is down"),
        LockError::timed_out(name, Duration::from_millis(5)),
        stale(Some(name)),
        stale(None),
        deadlock,
        unsupported,
    ];
    let expected = [
        r#"LOCK_MISCONFIGURED cannot use dir "a\n\"": it is missing"#,
        r#"LOCK_NAME_REJECTED the name "" has 0 bytes, but a name must have 1 to 4096"#,
        r#"LOCK_NOT_HELD extend: lock "a\n\"" with fence 7 is not held: lock file removed"#,
        r#"LOCK_BACKEND_FAILED acquire of lock "a\n\"" failed: it is down"#,
        r#"LOCK_BACKEND_FAILED connect failed: it is down"#,
        r#"LOCK_TIMED_OUT lock "a\n\"" was not acquired within 5ms"#,
        r#"LOCK_STALE_FENCE fence 1 is stale: the resource "a\n\"" has seen 2"#,
        r#"LOCK_STALE_FENCE fence 1 is stale: the resource has seen 2"#,
        r#"LOCK_DEADLOCK waiting for lock "a\n\"" would never end: a cycle"#,
        r#"LOCK_UNSUPPORTED a row lock is not supported: SQLite has none"#,
    ];
    assert_eq!(errors.map(|e| format!("{} {e}", e.code())), expected);
}

#[test]
fn the_cause_is_the_source() {
    let error = LockError::backend_failed("open", None, io::Error::from(io::ErrorKind::NotFound));
    let source: &io::Error = error.source().unwrap().downcast_ref().unwrap();
    assert_eq!(source.kind(), io::ErrorKind::NotFound);
}

#[test]
fn a_huge_name_gives_a_short_message() {
    let message = check_name(&"🔒".repeat(1 << 20)).unwrap_err().to_string();
    assert!(message.len() < 256 && message.contains("4194304 bytes"));
}
