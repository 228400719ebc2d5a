//! Waits and grants beside index builds, vacuum and backups.

use std::time::Duration;

use lock_core::{Fence, Lease};
use lock_sql::{Error, PgLocker};
use lock_tests::PATIENCE;
use sqlx::{Connection, Postgres};
use tokio::time::{Instant, sleep};

use crate::{env::*, own_transactions::grant_in_own_transaction};

mod snapshots {
    use super::*;
    on!(postgres:
        an_index_is_built_while_a_lease_waits,
        an_index_is_built_while_a_session_waits,
        an_index_is_built_while_a_transaction_waits,
        an_index_is_built_while_the_callers_transaction_waits,
        waits_do_not_hold_up_vacuum,
        a_try_that_misses_gives_its_transaction_no_id,
    );
}
on!(servers: a_backup_delays_grants_and_fails_nothing);
on!(pgbouncer:
    a_backup_delays_grants_and_fails_nothing,
    an_index_is_built_while_a_lease_waits,
    an_index_is_built_while_a_transaction_waits,
);

/// A migration builds an index under a name that `wait` wants. It holds the name on the building
/// connection, where the server can see a deadlock, and then as a lease, where it cannot.
async fn assert_both_finish(
    env: &Env<Postgres>,
    wait: impl AsyncFn(&PgLocker) -> Result<Fence, Error>,
) {
    let (locks, migrator) = env.pair().await;
    let mut conn = env.direct().connection().await;
    let mut execute = async |sql: &str| run::<Postgres>(&mut conn, sql).await.unwrap();
    let (build, key) = ("CREATE INDEX CONCURRENTLY ON log (n)", env.key("name"));

    execute(&format!("SELECT 1 FROM pg_advisory_lock({key})")).await;
    let (granted, _) = tokio::join!(wait(&locks), async {
        soon("the wait", env.someone_waits()).await;
        soon("the build", execute(build)).await;
        execute(&format!("SELECT pg_advisory_unlock({key})::int")).await
    });
    granted.unwrap();

    let lease = migrator.acquire("name").await.unwrap();
    let (granted, ()) = tokio::join!(wait(&locks), async {
        env.someone_waits().await;
        soon("the build", execute(build)).await;
        lease.release().await.unwrap();
    });
    assert!(granted.unwrap() > lease.fence());
    let valid = "SELECT indisvalid::int FROM pg_index WHERE indrelid = 'log'::regclass";
    assert_eq!(execute(valid).await, [1, 1, 1]);
}

async fn an_index_is_built_while_a_lease_waits(env: Env<Postgres>) {
    assert_both_finish(&env, async |locks| Ok(grant(locks, "name").await?)).await;
}

async fn an_index_is_built_while_a_session_waits(env: Env<Postgres>) {
    assert_both_finish(&env, async |locks| grant_in_session(locks, "name").await).await;
}

async fn an_index_is_built_while_a_transaction_waits(env: Env<Postgres>) {
    assert_both_finish(&env, async |locks| {
        grant_in_transaction(locks, "name").await
    })
    .await;
}

/// A build waits for the end of a transaction that it finds blocked, and the library cannot begin
/// the caller's again. So the wait is what gives way.
async fn an_index_is_built_while_the_callers_transaction_waits(env: Env<Postgres>) {
    let ((locks, _), mut conn) = (env.pair().await, env.connection().await);
    let mut execute = async |sql: &str| run::<Postgres>(&mut conn, sql).await.unwrap();
    execute(&format!(
        "SELECT 1 FROM pg_advisory_lock({})",
        env.key("name")
    ))
    .await;
    let (waited, _) = tokio::join!(grant_in_own_transaction(&env, &locks, "name"), async {
        env.someone_waits().await;
        soon("the build", execute("CREATE INDEX CONCURRENTLY ON log (n)")).await
    });
    assert!(assert_code(waited, "LOCK_DEADLOCK").contains("index build"));
}

async fn waits_do_not_hold_up_vacuum(env: Env<Postgres>) {
    // On a shared server, so many transactions would make other cases' waits start afresh.
    let (_server, env) = env.private(&[]).await;
    let (locks, rival) = env.pair().await;
    let held = rival.acquire("name").await.unwrap();
    let vacuum = async {
        env.queued(4).await;
        let churn =
            "DO 'BEGIN FOR n IN 1..20000 LOOP INSERT INTO log VALUES (n); COMMIT; END LOOP; END'";
        let mut conn = env.connection().await;
        let mut execute = async |sql| run::<Postgres>(&mut conn, sql).await.unwrap();
        for sql in ["SET synchronous_commit = off", churn, "DELETE FROM log"] {
            execute(sql).await;
        }
        let start = Instant::now();
        while execute("SELECT pg_relation_size('log')").await != [0] {
            assert!(start.elapsed() < 2 * PATIENCE, "the dead rows stay");
            sleep(Duration::from_millis(200)).await;
            execute("VACUUM log").await;
        }
        held.release().await.unwrap();
    };
    let (lease, session, transaction, own, ()) = tokio::join!(
        grant(&locks, "name"),
        grant_in_session(&locks, "name"),
        grant_in_transaction(&locks, "name"),
        grant_in_own_transaction(&env, &locks, "name"),
        vacuum,
    );
    for fence in [lease.map_err(Error::from), session, transaction, own] {
        assert!(fence.unwrap() > held.fence());
    }
}

/// Every wait begins with such a try, and an id would hold up vacuum for all of it. One draw in 33
/// takes an id.
async fn a_try_that_misses_gives_its_transaction_no_id(env: Env<Postgres>) {
    let ((locks, rival), mut conn) = (env.pair().await, env.connection().await);
    let _held = rival.acquire("name").await.unwrap();
    // The second time, the connection keeps prepared statements.
    for _ in 0..2 {
        let mut tx = conn.begin().await.unwrap();
        for _ in 0..40 {
            assert_eq!(locks.try_lock_in(&mut tx, "name").await.unwrap(), None);
        }
        let id = sqlx::query_scalar("SELECT pg_current_xact_id_if_assigned()::text");
        let id: Option<String> = id.fetch_one(&mut *tx).await.unwrap();
        assert_eq!(id, None);
        tx.commit().await.unwrap();
    }
}

async fn a_backup_delays_grants_and_fails_nothing<DB: Db>(env: Env<DB>) {
    // For the second, the backup is longer than `session_timeout`.
    let lockers = [env.locker().await, env.locker_timing_out(3).await];
    let held = [
        lockers[0].acquire("a").await.unwrap(),
        lockers[1].acquire("b").await.unwrap(),
    ];
    let mut backup = env.connection().await;
    let lock = env.spell(
        "BEGIN; LOCK fenced_lock_state, fenced_lock_resource IN SHARE MODE",
        "LOCK TABLES fenced_lock_state READ, fenced_lock_resource READ",
    );
    run::<DB>(&mut backup, lock).await.unwrap();
    let use_it = async |n: usize| {
        // By then PostgreSQL's fences are behind the clock, and a grant must write.
        sleep(Duration::from_millis(1200)).await;
        let (name, other) = (format!("lease {n}"), format!("scope {n}"));
        let (lease, scope) = tokio::join!(
            grant(&lockers[n], &name),
            grant_in_transaction(&lockers[n], &other)
        );
        assert!(lease.unwrap().min(scope.unwrap()) > held[n].fence());
    };
    tokio::join!(use_it(0), use_it(1), async {
        sleep(Duration::from_secs(7)).await;
        run::<DB>(&mut backup, env.spell("COMMIT", "UNLOCK TABLES"))
            .await
            .unwrap();
    });
    for lease in held {
        lease.release().await.unwrap();
    }
}
