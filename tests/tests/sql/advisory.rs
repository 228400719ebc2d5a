//! What only PostgreSQL has.

use futures_util::future::join_all;
use lock_core::Lease;
use lock_sql::{Error, PgLocker, RowLock};
use sqlx::{
    Either, Postgres,
    postgres::{PgAdvisoryLock, PgPoolOptions},
};

use crate::env::*;

on!(postgres:
    a_restore_of_data_alone_lowers_no_fence,
    a_failed_script_or_unlock_leaves_nothing_in_the_pool,
    sqlx_advisory_locks_and_leases_exclude_each_other,
    a_standby_is_refused_at_connect_and_in_a_scope,
    a_full_lock_table_fails_the_batch_and_nothing_else,
    lockers_with_other_search_paths_share_their_fences,
    a_deferred_constraint_fails_the_commit_and_frees_the_lock,
    rows_of_a_grouped_query_cannot_be_locked,
);

async fn sqlx_advisory_locks_and_leases_exclude_each_other(env: Env<Postgres>) {
    let (locks, pool, theirs) = (env.locker().await, env.pool(1), PgAdvisoryLock::new("name"));
    let guard = theirs.acquire(pool.acquire().await.unwrap()).await.unwrap();
    assert!(is_held(&locks, "name").await);
    let conn = guard.release_now().await.unwrap();
    let _lease = locks.try_acquire("name").await.unwrap().unwrap();
    assert!(matches!(
        theirs.try_acquire(conn).await.unwrap(),
        Either::Right(_)
    ));
}

async fn a_standby_is_refused_at_connect_and_in_a_scope(env: Env<Postgres>) {
    let (primary, env) = env.private(&[]).await;
    let pool = env.pool(2);
    let locks = env.locker_on(&pool).await;
    let standby = primary.standby(&[]).await;
    let env = Env::<Postgres>::at(Some(env.database().at_port(standby.port())));
    assert_refused(env.builder().connect().await, "standby");
    assert_code(env.builder().holders("name").await, "LOCK_BACKEND_FAILED");

    // The locker's own connection stays with the primary, as behind a load balancer.
    pool.set_connect_options(env.url.parse().unwrap());
    assert_refused(grant_in_transaction(&locks, "name").await, "standby");
    assert_refused(grant_in_session(&locks, "name").await, "standby");
}

async fn a_full_lock_table_fails_the_batch_and_nothing_else(env: Env<Postgres>) {
    let (_server, env) = env
        .private(&["max_locks_per_transaction=10", "max_connections=10"])
        .await;
    let locks = env.builder().max_held(usize::MAX).connect().await.unwrap();
    let (mut held, mut refusals) = (Vec::new(), Vec::new());
    while refusals.is_empty() {
        let names: Vec<_> = (0..200)
            .map(|n| format!("name {}", held.len() + n))
            .collect();
        for outcome in join_all(names.iter().map(|name| locks.acquire(name))).await {
            match outcome {
                Ok(lease) => held.push(lease),
                refusal => refusals.push(assert_code(refusal, "LOCK_BACKEND_FAILED")),
            }
        }
    }
    assert!(
        refusals
            .iter()
            .all(|refusal| refusal.contains("out of shared memory"))
    );
    // Room for the connection that looks.
    for lease in held.split_off(held.len() - 100) {
        lease.release().await.unwrap();
    }
    assert_eq!(
        env.run(&format!("SELECT pid FROM {ADVISORY_LOCKS}"))
            .await
            .len(),
        held.len()
    );
    for lease in held {
        lease.release().await.unwrap();
    }
}

async fn lockers_with_other_search_paths_share_their_fences(env: Env<Postgres>) {
    env.run("CREATE SCHEMA tenant").await;
    let options = PgPoolOptions::new().after_connect(|conn, _| {
        Box::pin(async {
            Postgres::run(conn, "SET search_path = tenant".into())
                .await
                .map(drop)
        })
    });
    let tenant = PgLocker::connect(options.connect_lazy(&env.url).unwrap())
        .await
        .unwrap();
    let plain = env.locker().await.acquire("name").await.unwrap();
    plain.release().await.unwrap();
    assert!(tenant.acquire("name").await.unwrap().fence() > plain.fence());
}

async fn a_deferred_constraint_fails_the_commit_and_frees_the_lock(env: Env<Postgres>) {
    let (locks, rival) = env.pair().await;
    env.run("CREATE TABLE late (n int UNIQUE DEFERRABLE INITIALLY DEFERRED)")
        .await;
    let outcome = locks.with_transaction(async |tx| {
        tx.lock("name").await?;
        run::<Postgres>(tx, "INSERT INTO late VALUES (1), (1)").await
    });
    let Err(Error::Sqlx(sqlx::Error::Database(error))) = outcome.await else {
        panic!("the commit must fail");
    };
    assert!(error.is_unique_violation());
    assert!(!is_held(&rival, "name").await);
}

async fn rows_of_a_grouped_query_cannot_be_locked(env: Env<Postgres>) {
    let (locks, _) = env.pair().await;
    for select in [
        "SELECT DISTINCT n FROM log",
        "SELECT n FROM log GROUP BY n",
        "SELECT 1 FROM log HAVING true",
    ] {
        let outcome = locks.with_transaction(async |tx| {
            let select = tx.locking(select, RowLock::for_share())?;
            run::<Postgres>(tx, select.as_str()).await
        });
        assert_code(outcome.await, "LOCK_UNSUPPORTED");
    }
}

async fn a_failed_script_or_unlock_leaves_nothing_in_the_pool(env: Env<Postgres>) {
    let pool = env.pool(1);
    let locks = env.locker_on(&pool).await;
    let script = locks.with_session(async |session| {
        run::<Postgres>(session, "BEGIN; SELECT 1 / 0; COMMIT").await
    });
    assert!(script.await.is_err());

    // This stands in for a statement timeout that strikes the unlock.
    let shadow = "CREATE FUNCTION pg_advisory_unlock(int8) RETURNS bool LANGUAGE plpgsql
        AS 'BEGIN RAISE query_canceled; END'; SET search_path = public, pg_catalog";
    run::<Postgres>(&mut pool.acquire().await.unwrap(), shadow)
        .await
        .unwrap();
    let transaction = locks.with_transaction(async |tx| {
        tx.lock("name").await?;
        give_up()
    });
    assert_gave_up(transaction.await);
    assert_freed(&locks, "name").await;
}

async fn a_restore_of_data_alone_lowers_no_fence(env: Env<Postgres>) {
    let (idle, busy) = env.pair().await;
    let dumped = busy.acquire("name").await.unwrap().fence();
    // The youngest dump whose restore is sure to be noticed.
    tokio::time::sleep(std::time::Duration::from_millis(1100)).await;
    let last = busy.acquire("name").await.unwrap().fence();
    env.run(&format!("SELECT setval('fenced_lock_fence', {dumped})"))
        .await;
    assert!(idle.acquire("name").await.unwrap().fence() > last);
}
