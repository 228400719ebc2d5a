//! Scopes on PostgreSQL connections that keep prepared statements, as most applications' do.

use lock_core::Lease;
use lock_sql::{Error, PgLocker};
use sqlx::{Connection, PgPool, Postgres, postgres::PgPoolOptions};

use crate::env::*;

on!(postgres:
    the_prepared_draw_keeps_fences_in_order_and_sees_the_record,
    the_draw_is_prepared_again_when_either_side_forgets_it,
    nothing_is_prepared_on_a_connection_that_caches_nothing,
);

/// A pool of one connection, which has run a query through a cache of this size.
async fn used_pool(env: &Env<Postgres>, cache: usize) -> (PgPool, PgLocker) {
    let options = env.pool(1).connect_options().as_ref().clone();
    let pool = PgPoolOptions::new().max_connections(1);
    let pool = pool.connect_lazy_with(options.statement_cache_capacity(cache));
    let locks = env.locker_on(&pool).await;
    use_cache(&pool).await;
    (pool, locks)
}

async fn use_cache(pool: &PgPool) {
    sqlx::query("SELECT 1").execute(pool).await.unwrap();
}

/// How often each statement that was prepared in SQL has run.
async fn runs(pool: &PgPool) -> Vec<i64> {
    let runs = "SELECT generic_plans + custom_plans FROM pg_prepared_statements WHERE from_sql";
    let mut conn = pool.acquire().await.unwrap();
    run::<Postgres>(&mut conn, runs).await.unwrap()
}

async fn the_prepared_draw_keeps_fences_in_order_and_sees_the_record(env: Env<Postgres>) {
    let ((pool, locks), rival) = (used_pool(&env, 100).await, env.locker().await);
    let check = async |fence| {
        let check = rival.with_transaction(async |tx| Ok(tx.check_fence("name", fence).await?));
        check.await as Result<(), Error>
    };
    let mut fences = Vec::new();
    for way in 0..12 {
        let lease = rival.acquire("name").await.unwrap();
        check(lease.fence()).await.unwrap();
        lease.release().await.unwrap();
        let later = match way % 3 {
            0 => grant_in_transaction(&locks, "name").await.unwrap(),
            1 => grant_in_session(&locks, "name").await.unwrap(),
            _ => {
                let mut tx = pool.begin().await.unwrap();
                let fence = locks.lock_in(&mut tx, "name").await.unwrap();
                tx.commit().await.map(|()| fence).unwrap()
            }
        };
        assert_code(check(lease.fence()).await, "LOCK_STALE_FENCE");
        fences.extend([lease.fence(), later]);
    }
    assert_rising(&fences);
    assert_eq!(runs(&pool).await, [12]);
}

async fn the_draw_is_prepared_again_when_either_side_forgets_it(env: Env<Postgres>) {
    let (pool, locks) = used_pool(&env, 100).await;
    let mut fences = Vec::new();
    for forgets in ["nobody", "sqlx", "the server"] {
        let mut conn = pool.acquire().await.unwrap();
        if forgets == "sqlx" {
            conn.clear_cached_statements().await.unwrap();
        } else if forgets == "the server" {
            let forget = "DO $$ BEGIN EXECUTE (SELECT 'DEALLOCATE ' || name
                FROM pg_prepared_statements WHERE from_sql); END $$";
            run::<Postgres>(&mut conn, forget).await.unwrap();
        }
        drop(conn);
        let before: i64 = runs(&pool).await.iter().sum();
        for _ in 0..3 {
            use_cache(&pool).await;
            fences.push(grant_in_transaction(&locks, "name").await.unwrap());
        }
        assert!(runs(&pool).await[0] >= before + 2, "{forgets}");
    }
    assert_rising(&fences);
}

async fn nothing_is_prepared_on_a_connection_that_caches_nothing(env: Env<Postgres>) {
    let (pool, locks) = used_pool(&env, 0).await;
    grant_in_transaction(&locks, "name").await.unwrap();
    assert_eq!(runs(&pool).await, []);
}
