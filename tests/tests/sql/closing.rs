//! `ping`, `close`, and a pool that closes.

use std::{fmt::Debug, pin::pin};

use lock_core::{Lease, LockError, Loss};
use lock_sql::{Error, SqlLocker};

use crate::env::*;

on!(all:
    close_ends_the_leases_the_waits_and_later_calls,
    a_closed_pool_closes_the_locker_after_its_last_lease,
);
on!(servers:
    closing_leaves_no_connection,
    ping_fails_for_as_long_as_the_server_is_silent,
);
on!(pgbouncer:
    close_ends_the_leases_the_waits_and_later_calls,
    a_closed_pool_closes_the_locker_after_its_last_lease,
    ping_fails_for_as_long_as_the_server_is_silent,
);

#[track_caller]
fn assert_closed<T: Debug>(outcome: Result<T, impl Into<Error>>) {
    let outcome = outcome.map_err(Into::into);
    assert!(
        matches!(&outcome, Err(Error::Lock(error)) if !error.is_transient()),
        "{outcome:?}"
    );
    let message = assert_code(outcome, "LOCK_BACKEND_FAILED");
    assert!(message.contains("closed"), "{message}");
}

async fn assert_grants_nothing<DB: Db>(locks: &SqlLocker<DB>) {
    assert_closed(locks.acquire("later").await);
    assert_closed(locks.try_acquire("later").await);
    assert_closed(locks.ping().await);
}

async fn close_ends_the_leases_the_waits_and_later_calls<DB: Db>(env: Env<DB>) {
    let (rival, pool) = (env.locker().await, env.pool(2));
    let locks = env.locker_on(&pool).await;
    locks.ping().await.unwrap();
    let (lease, busy) = (
        locks.acquire("name").await.unwrap(),
        rival.acquire("busy").await.unwrap(),
    );
    let mut told = pin!(lease.lost());
    let mut waits = pin!(async { tokio::join!(locks.acquire("busy"), locks.acquire("name")) });
    tokio::join!(assert_waits(&mut told), assert_waits(&mut waits));

    locks.clone().close().await;
    assert!(!is_held(&rival, "name").await);
    for loss in [
        told.await,
        lease.extend().await.unwrap_err(),
        lease.release().await.unwrap_err(),
    ] {
        assert!(
            matches!(
                loss,
                LockError::NotHeld {
                    reason: Loss::Closed,
                    ..
                }
            ),
            "{loss}"
        );
    }
    let waits = waits.await;
    assert_closed(waits.0);
    assert_closed(waits.1);
    assert_grants_nothing(&locks).await;
    assert_closed(grant_in_transaction(&locks, "later").await);
    locks.close().await;

    // The pool and other lockers are not its own.
    run::<DB>(&mut pool.acquire().await.unwrap(), "SELECT 1")
        .await
        .unwrap();
    busy.release().await.unwrap();
    assert_freed(&rival, "busy").await;
}

async fn a_closed_pool_closes_the_locker_after_its_last_lease<DB: Db>(env: Env<DB>) {
    let (rival, pool) = (env.locker().await, env.pool(2));
    let locks = env.locker_on(&pool).await;
    let lease = locks.acquire("name").await.unwrap();
    soon("closing the pool", pool.close()).await;
    assert_waits(lease.lost()).await;
    assert!(is_held(&rival, "name").await);
    assert!(!locks.ping().await.unwrap_err().is_transient());
    lease.release().await.unwrap();
    eventually(async || locks.try_acquire("other").await.is_err()).await;
    assert_grants_nothing(&locks).await;
}

async fn closing_leaves_no_connection<DB: Db>(env: Env<DB>) {
    let (proxy, through) = env.proxied().await;
    let _busy = env.locker().await.acquire("busy").await.unwrap();
    for close_the_pool in [true, false] {
        let pool = through.pool(1);
        let locks = through.locker_on(&pool).await;
        let lease = locks.acquire("name").await.unwrap();
        assert_waits(locks.acquire("busy")).await;
        if close_the_pool {
            pool.close().await;
            lease.release().await.unwrap();
        } else {
            locks.close().await;
        }
        eventually(async || proxy.open_connections() == 0 && env.waiters().await == 0).await;
    }
}

async fn ping_fails_for_as_long_as_the_server_is_silent<DB: Db>(env: Env<DB>) {
    let (proxy, through) = env.proxied().await;
    let locks = through.locker_timing_out(3).await;
    locks.ping().await.unwrap();
    proxy.silence();
    let failure = soon("the ping", locks.ping()).await.unwrap_err();
    assert!(
        failure.code() == "LOCK_BACKEND_FAILED" && failure.is_transient(),
        "{failure}"
    );
    proxy.resume();
    eventually(async || locks.ping().await.is_ok()).await;
}
