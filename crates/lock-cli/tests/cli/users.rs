//! Root in the directory of a service.

use std::{
    fs::{self, Permissions},
    os::unix::fs::{PermissionsExt, chown},
};

use crate::support::*;

const SERVICE: u32 = 60001;

#[tokio::test]
#[ignore = "needs root"]
async fn a_service_carries_on_after_runs_as_root() {
    let locks = Locks::files();
    fs::set_permissions(locks.path(""), Permissions::from_mode(0o755)).unwrap();
    fs::create_dir(locks.path("locks")).unwrap();
    chown(locks.path("locks"), Some(SERVICE), Some(SERVICE)).unwrap();
    // The build may be where the service cannot reach it. Another process copies it, since a file
    // that any of ours has open for writing cannot be run.
    ran(clean("cp").arg(PROGRAM).arg(locks.path("fenced-lock")))
        .await
        .success();

    ran(&mut locks.script(&["--once-per", "1ms"], "true"))
        .await
        .success();
    locks.status(&["job"]).await;
    locks.holder(&[]).await.kill().await;

    let mut service = clean(locks.path("fenced-lock"));
    service
        .uid(SERVICE)
        .gid(SERVICE)
        .current_dir(locks.path(""));
    service.args("run --dir locks --once-per 1ms -w 1m job -- id -u".split(' '));
    assert_eq!(ran(&mut service).await.success(), format!("{SERVICE}\n"));
}
