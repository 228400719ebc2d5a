use std::{error::Error, io, time::Duration};

use lock_core::{Cause, LockError, Loss, backend::check_name};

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
        LockError::at_capacity(name, 8, "8 are held"),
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
        r#"LOCK_AT_CAPACITY there is no room for lock "a\n\"": 8 are held"#,
        r#"LOCK_STALE_FENCE fence 1 is stale: the resource "a\n\"" has seen 2"#,
        r#"LOCK_STALE_FENCE fence 1 is stale: the resource has seen 2"#,
        r#"LOCK_DEADLOCK waiting for lock "a\n\"" would never end: a cycle"#,
        r#"LOCK_UNSUPPORTED a row lock is not supported: SQLite has none"#,
    ];
    let transient = errors.iter().filter(|error| error.is_transient());
    let expected_transient = "BACKEND_FAILED BACKEND_FAILED TIMED_OUT AT_CAPACITY DEADLOCK";
    assert!(
        transient
            .map(|e| &e.code()[5..])
            .eq(expected_transient.split(' '))
    );
    assert!(errors.iter().all(|error| error.backend_error().is_none()));
    assert_eq!(errors.map(|e| format!("{} {e}", e.code())), expected);
}

#[test]
fn the_backends_own_error_can_be_downcast_from_every_clone() {
    let cause = Cause::from(io::Error::from(io::ErrorKind::NotFound)).context("at the ledger");
    let error = LockError::backend_failed("open", None, cause);
    for error in [error.clone(), error] {
        let cause: &io::Error = error.backend_error().unwrap().downcast_ref().unwrap();
        assert_eq!(cause.kind(), io::ErrorKind::NotFound);
        let message = "open failed: at the ledger: entity not found";
        assert_eq!(error.to_string(), message);
    }
}

#[test]
fn a_chain_names_each_cause_once() {
    #[derive(Debug, thiserror::Error)]
    enum Layer {
        #[error("it says: {0}")]
        Repeats(#[source] Box<dyn Error + Send + Sync>),
        #[error("no answer")]
        Hides(#[source] Box<dyn Error + Send + Sync>),
    }

    let cause = Layer::Repeats(Layer::Hides("the cable is cut".into()).into());
    let error = LockError::backend_failed("connect", None, cause);
    let message = "connect failed: it says: no answer: the cable is cut";
    assert_eq!(error.to_string(), message);
    assert!(error.source().is_none());
}

#[test]
fn a_permanent_cause_is_not_transient() {
    let closed = Cause::from("it is closed").permanent();
    assert!(!LockError::backend_failed("acquire", "a", closed).is_transient());
}

#[test]
fn a_huge_name_gives_a_short_message() {
    let message = check_name(&"🔒".repeat(1 << 20)).unwrap_err().to_string();
    assert!(message.len() < 256 && message.contains("4194304 bytes"));
}
