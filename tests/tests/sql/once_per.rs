//! The marks of periodic jobs, among processes and across restarts.

use std::time::Duration;

use futures_util::future::join_all;
use lock_core::{Lease, LockError, Mark, MarkStore, OncePer};
use lock_sql::SqlLocker;
use lock_tests::PATIENCE;
use sqlx::MySql;

use crate::env::*;

on!(all: twenty_processes_run_a_job_once, the_rows_of_a_mark_are_pinned);
on!(servers: a_mark_survives_a_crash, a_role_needs_no_new_right);
mod namespaces {
    use super::*;
    on!(mysql: applications_in_one_database_have_marks_of_their_own);
}

/// No test runs across the end of this period.
const CENTURY: Duration = Duration::from_secs(100 * 365 * 86_400);

async fn runs<DB: Db>(locks: &SqlLocker<DB>) -> bool {
    let ran = locks.once_per("job", CENTURY, async |_| Ok::<_, LockError>(()));
    ran.await.unwrap().is_some()
}

async fn twenty_processes_run_a_job_once<DB: Db>(env: Env<DB>) {
    drop(env.locker().await);
    let command = format!("once-per {} job", CENTURY.as_secs());
    for expected in [1, 0] {
        let mut workers: Vec<_> = (0..20).map(|_| env.worker(PATIENCE)).collect();
        join_all(workers.iter_mut().map(|worker| worker.ask("clock"))).await;
        let answers = join_all(workers.iter_mut().map(|worker| worker.ask(&command))).await;
        let count = |word: &str| answers.iter().filter(|answer| *answer == word).count();
        assert_eq!((count("ran"), count("skipped")), (expected, 20 - expected));
    }
}

async fn a_mark_survives_a_crash<DB: Db>(env: Env<DB>) {
    // Only a commit that asks for it is flushed in time.
    let lazy = ["synchronous_commit=off", "wal_writer_delay=10s"];
    let (mut server, env) = env.private(env.spell(&lazy, &[])).await;
    assert!(runs(&env.locker().await).await);
    server.kill().await;
    server.restart().await;
    assert!(!runs(&env.locker().await).await);
}

async fn a_role_needs_no_new_right<DB: Db>(env: Env<DB>) {
    drop(env.locker().await);
    let (limited, role) = (env.role().await, env.namespace());
    let postgres = format!(
        "GRANT USAGE, UPDATE ON SEQUENCE fenced_lock_fence TO {role};
         GRANT SELECT, INSERT, UPDATE ON fenced_lock_state, fenced_lock_resource TO {role}"
    );
    let grant = |table| format!("GRANT SELECT, INSERT, UPDATE ON {table} TO {role}@'127.0.0.1';");
    let mysql = grant("fenced_lock_state") + &grant("fenced_lock_resource");
    env.run(&env.spell(postgres, mysql)).await;
    let locks = limited.locker().await;
    assert!(runs(&locks).await && !runs(&locks).await);
}

/// Every release must find what an earlier one stored.
async fn the_rows_of_a_mark_are_pinned<DB: Db>(env: Env<DB>) {
    let locks = DB::builder(env.pool(1), "").connect().await.unwrap();
    let lease = locks.acquire("marked").await.unwrap();
    locks
        .raise_mark(&lease, Mark::new(77).unwrap())
        .await
        .unwrap();
    for (id, number) in [
        (
            "cf188556f969170dbb7ceb8df09e22e400f798ef420f0382848028fb839d0735",
            lease.fence().into(),
        ),
        (
            "b8526c9a5f269752ae9a20af28a10111f86b86d600ce8a55ca0366de1c5900a7",
            77,
        ),
    ] {
        let id = env.spell(format!("'\\x{id}'"), format!("x'{id}'"));
        let select = format!("SELECT fence FROM fenced_lock_resource WHERE id = {id}");
        assert_eq!(env.run(&select).await, [number]);
    }
}

async fn applications_in_one_database_have_marks_of_their_own(env: Env<MySql>) {
    let other = MySql::builder(env.pool(1), &format!("{} too", env.namespace()));
    assert!(runs(&env.locker().await).await && runs(&other.connect().await.unwrap()).await);
}
