//! What is different behind a pooler. Other files run their own cases through it too.

use futures_util::future::join_all;
use lock_core::{Lease, LockError, LockerExt};
use lock_sql::Error;
use lock_tests::PoolMode;
use sqlx::Postgres;

use crate::{env::*, own_transactions::grant_in_own_transaction};

on!(pgbouncer:
    pooled_and_direct_clients_exclude_each_other_and_share_an_order,
    every_locker_finds_the_pooler_and_refuses_a_sessions_lock,
    session_mode_is_as_a_direct_connection,
    the_detection_can_be_overridden,
    a_reconnect_finds_a_new_pooler,
    a_lease_holds_no_snapshot_and_no_transaction_id,
    backends_are_bounded_by_max_held_and_max_connections,
    nothing_stays_on_a_backend_however_the_client_ends,
    a_nested_transactions_lock_is_refused,
);

async fn pooled_and_direct_clients_exclude_each_other_and_share_an_order(env: Env<Postgres>) {
    let (pooled, direct) = (env.locker().await, env.direct().locker().await);
    let mut fences = Vec::new();
    for (locks, rival) in [(&pooled, &direct), (&direct, &pooled), (&pooled, &direct)] {
        let lease = locks.acquire("name").await.unwrap();
        assert!(is_held(rival, "name").await);
        fences.push(lease.fence());
        let scope = rival.with_transaction(async |tx| {
            assert_eq!(tx.try_lock("name").await?, None);
            lease.release().await?;
            fences.push(tx.lock("name").await?);
            assert!(is_held(locks, "name").await);
            Ok::<_, Error>(())
        });
        scope.await.unwrap();
        fences.push(
            grant_in_own_transaction(&env, &pooled, "name")
                .await
                .unwrap(),
        );
    }
    assert_rising(&fences);
}

async fn every_locker_finds_the_pooler_and_refuses_a_sessions_lock(env: Env<Postgres>) {
    // Alone, a client is lent the same backend every time.
    let alone = env.locker().await;
    for locks in join_all((0..10).map(|_| env.locker()))
        .await
        .iter()
        .chain([&alone])
    {
        assert_code(grant_in_session(locks, "name").await, "LOCK_UNSUPPORTED");
    }
    assert_eq!(env.holder("name").await, None);
}

async fn session_mode_is_as_a_direct_connection(env: Env<Postgres>) {
    let through = env.direct().database().through_pgbouncer(PoolMode::Session);
    let locks = Env::<Postgres>::at(Some(through)).locker().await;
    grant_in_session(&locks, "name").await.unwrap();
    let _held = locks
        .acquire_all((0..100).map(|n| n.to_string()))
        .await
        .unwrap();
    assert!(is_held(&env.direct().locker().await, "99").await);
}

/// Whether `name` is held by a transaction, whose end frees it.
async fn is_held_in_a_transaction(env: &Env<Postgres>, name: &str) -> bool {
    let holder = env.holder(name).await.expect("a holder");
    let open = format!(
        "SELECT pid FROM pg_stat_activity WHERE pid = {holder} AND state = 'idle in transaction'"
    );
    // A heartbeat may be running.
    for _ in 0..20 {
        if !env.run(&open).await.is_empty() {
            return true;
        }
    }
    false
}

async fn the_detection_can_be_overridden(env: Env<Postgres>) {
    let direct = env.direct();
    let locks = direct.builder().pooled(true).connect().await.unwrap();
    let _lease = locks.acquire("told so").await.unwrap();
    assert!(is_held_in_a_transaction(&direct, "told so").await);
    assert_code(grant_in_session(&locks, "name").await, "LOCK_UNSUPPORTED");

    let locks = env.builder().pooled(false).connect().await.unwrap();
    let _lease = locks.acquire("told otherwise").await.unwrap();
    assert!(!is_held_in_a_transaction(&direct, "told otherwise").await);
}

async fn a_reconnect_finds_a_new_pooler(env: Env<Postgres>) {
    let direct = env.direct();
    let (proxy, through) = direct.proxied().await;
    let locks = through.locker().await;
    let before = locks.acquire("name").await.unwrap();
    proxy.redirect(env.database().port());
    proxy.cut();
    before.lost().await;
    let after = locks.acquire("name").await.unwrap();
    assert!(after.fence() > before.fence());
    assert!(is_held_in_a_transaction(&direct, "name").await);
    assert_code(grant_in_session(&locks, "other").await, "LOCK_UNSUPPORTED");
}

async fn a_lease_holds_no_snapshot_and_no_transaction_id(env: Env<Postgres>) {
    let (direct, database) = (env.direct(), env.namespace());
    direct
        .run(&format!(
            "ALTER DATABASE {database} SET default_transaction_isolation = serializable"
        ))
        .await;
    let (locks, rival) = (env.locker().await, direct.locker().await);
    let (free, held) = (
        locks.acquire("free").await.unwrap(),
        rival.acquire("waited for").await.unwrap(),
    );
    let (waited, ()) = tokio::join!(locks.acquire("waited for"), async {
        direct.someone_waits().await;
        drop(held);
    });
    for lease in [free, waited.unwrap()] {
        let holder = direct.holder(lease.name()).await.unwrap();
        let light = format!(
            "SELECT pid FROM pg_stat_activity WHERE pid = {holder} AND backend_xmin IS NULL AND backend_xid IS NULL"
        );
        eventually(async || direct.run(&light).await == [holder]).await;
        lease.release().await.unwrap();
    }
}

async fn backends_are_bounded_by_max_held_and_max_connections(env: Env<Postgres>) {
    let (direct, locks) = (env.direct(), env.locker().await);
    let names = Vec::from_iter((0..40).map(|n| format!("wanted {n}")));
    let blockers = direct.locker().await.acquire_all(&names).await.unwrap();
    let held = locks
        .acquire_all((0..8).map(|n| format!("held {n}")))
        .await
        .unwrap();
    let ninth = locks.try_acquire("ninth").await;
    assert!(
        matches!(ninth, Err(LockError::AtCapacity { limit: 8, .. })),
        "{ninth:?}"
    );
    held.release().await.unwrap();

    // The pooler keeps its backends, so a moment's excess would show.
    let most = direct.most_connections(async {
        let mut waits = std::pin::pin!(join_all(names.iter().map(|name| grant(&locks, name))));
        assert_waits(&mut waits).await;
        blockers.release().await.unwrap();
        assert!(waits.await.iter().all(Result::is_ok));
    });
    let most = most.await;
    assert!(most <= 1 + 8 + 4, "{most} connections");
}

/// Borrows all of the pooler's backends at once, and looks at each.
async fn assert_clean(env: &Env<Postgres>, after: &str) {
    // PgBouncer makes these settings itself.
    let leftovers = "BEGIN; SELECT count(*) FROM pg_prepared_statements;
        SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid();
        SELECT count(*) FROM pg_settings WHERE name = 'application_name' AND setting LIKE '%]@%'
            OR source = 'session' AND name NOT IN
            ('application_name', 'client_encoding', 'DateStyle', 'TimeZone', 'standard_conforming_strings')";
    let mut borrowed = Vec::new();
    for _ in 0..BACKENDS {
        let mut conn = env.connection().await;
        let found = soon(after, run::<Postgres>(&mut conn, leftovers))
            .await
            .unwrap();
        assert_eq!(
            found,
            [0, 0, 0],
            "statements, locks and settings after {after}"
        );
        borrowed.push(conn);
    }
    for mut conn in borrowed {
        run::<Postgres>(&mut conn, "COMMIT").await.unwrap();
    }
}

const BACKENDS: usize = 6;

async fn nothing_stays_on_a_backend_however_the_client_ends(env: Env<Postgres>) {
    let direct = env.direct();
    let env = direct
        .pooled(&[&format!("default_pool_size={BACKENDS}")])
        .await;
    let (proxy, through) = env.proxied().await;
    let (locks, rival) = (through.locker().await, direct.locker().await);
    assert_clean(&env, "a connect").await;

    grant(&locks, "name").await.unwrap();
    drop(locks.acquire("name").await.unwrap());
    grant_in_own_transaction(&through, &locks, "name")
        .await
        .unwrap();
    for end in [Ok(()), give_up()] {
        let commits = end.is_ok();
        let scope = locks.with_transaction(async |tx| {
            let fence = tx.lock("name").await?;
            tx.check_fence("name", fence).await?;
            end
        });
        assert_eq!(scope.await.is_ok(), commits);
    }
    assert_clean(&env, "orderly ends").await;

    let _busy = rival.acquire("busy").await.unwrap();
    let waits = async { tokio::join!(grant(&locks, "busy"), grant_in_transaction(&locks, "busy")) };
    tokio::select! { outcomes = waits => panic!("{outcomes:?}"), () = direct.queued(2) => {} }
    assert_clean(&env, "cancelled waits").await;

    let lease = locks.acquire("lease").await.unwrap();
    let scope = locks.with_transaction(async |tx| {
        tx.lock("scope").await?;
        proxy.cut();
        Ok::<_, Error>(lease.lost().await)
    });
    assert!(scope.await.is_err());
    assert_clean(&env, "a cut").await;

    let mut worker = env.worker(HOUR);
    worker.ask("acquire name").await;
    worker.kill().await;
    assert_clean(&env, "a kill").await;
    for name in ["name", "lease", "scope"] {
        assert_freed(&rival, name).await;
    }
}

async fn a_nested_transactions_lock_is_refused(env: Env<Postgres>) {
    let (locks, rival) = env.pair().await;
    let transaction = locks.with_transaction(async |tx| {
        let nested = tx.with_transaction(async |nested| Ok::<_, Error>(nested.lock("name").await?));
        assert_code(nested.await, "LOCK_UNSUPPORTED");
        assert!(!is_held(&rival, "name").await);
        tx.lock("name").await?;
        write::<Postgres>(tx, 1).await
    });
    transaction.await.unwrap();
    assert_eq!(env.log().await, [1]);
}

mod rerouted {
    use super::*;
    on!(pgbouncer: a_waiter_takes_no_session_lock_through_a_new_pooler, nor_does_a_session);
}

async fn a_waiter_takes_no_session_lock_through_a_new_pooler(env: Env<Postgres>) {
    let (proxy, proxied) = env.direct().proxied().await;
    let (locks, rival) = (proxied.locker().await, env.direct().locker().await);
    // Open connections stay, as after a change of DNS.
    proxy.redirect(env.database().port());
    let first = rival.acquire("name").await.unwrap();
    let (lease, ()) = tokio::join!(locks.acquire("name"), async {
        env.direct().someone_waits().await;
        first.release().await.unwrap();
    });
    assert!(is_held(&env.locker().await, "name").await);
    lease.unwrap().release().await.unwrap();
}

async fn nor_does_a_session(env: Env<Postgres>) {
    let (proxy, proxied) = env.direct().proxied().await;
    let locks = proxied.locker().await;
    proxy.redirect(env.database().port());
    proxy.cut();
    assert_code(grant_in_session(&locks, "name").await, "LOCK_UNSUPPORTED");
}
