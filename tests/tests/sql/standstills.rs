//! Where waits, fence records and backups meet, nobody hangs or fails for nothing.

use std::time::Duration;

use futures_util::future::join_all;
use lock_core::{Fence, Lease, LockerExt};
use lock_sql::{Error, SqlLocker};
use sqlx::{Connection, Postgres};
use tokio::{sync::Barrier, time::sleep};

use crate::env::*;

on!(servers:
    a_wait_on_a_connection_with_leases_causes_no_deadlock,
    a_cycle_through_a_record_ends,
    a_scope_does_not_keep_a_stale_writer_waiting_at_its_record,
    a_stale_set_does_not_keep_one_record_while_it_waits_for_another,
    a_backup_of_the_records_fails_no_scope_and_ends_no_lease,
    a_close_fails_a_waiting_scope,
);
mod own {
    use super::*;
    on!(postgres: a_try_at_a_locked_record_is_busy);
}
on!(pgbouncer: a_scope_does_not_keep_a_stale_writer_waiting_at_its_record, a_try_at_a_locked_record_is_busy, a_stale_set_does_not_keep_one_record_while_it_waits_for_another);
on!(sqlite: a_transaction_that_stepped_aside_gets_back_in, a_session_lets_a_waiting_transaction_by);

/// Gives `name` a fence record.
async fn record<DB: Db>(locks: &SqlLocker<DB>, name: &str) {
    let lowest = Fence::new(1).unwrap();
    let check =
        locks.with_transaction(async |tx| Ok::<_, Error>(tx.check_fence(name, lowest).await?));
    check.await.unwrap();
}

/// The server sees a cycle whenever the connection that has `x` waits for `y`, for another task.
async fn a_wait_on_a_connection_with_leases_causes_no_deadlock<DB: Db>(env: Env<DB>) {
    let (locks, rival) = (
        env.builder().max_connections(1).connect().await.unwrap(),
        env.locker().await,
    );
    let _x = locks.acquire("x").await.unwrap();
    let session = rival.with_session(async |session| {
        session.lock("y").await?;
        tokio::select! {
            won = locks.acquire("y") => panic!("{won:?}"),
            waited = session.lock_timeout("x", Duration::from_secs(8)) => Ok::<_, Error>(waited),
        }
    });
    assert_code(session.await.unwrap(), "LOCK_TIMED_OUT");
}

async fn a_cycle_through_a_record_ends<DB: Db>(env: Env<DB>) {
    let (locks, each_has_one) = (env.locker().await, Barrier::new(2));
    record(&locks, "x").await;
    let checker = locks.with_transaction(async |tx| {
        tx.check_fence("x", Fence::new(2).unwrap()).await?;
        each_has_one.wait().await;
        Ok::<_, Error>(tx.lock("y").await?)
    });
    let holder = locks.with_transaction(async |tx| {
        run::<DB>(
            tx,
            env.spell("SELECT 1", "SET SESSION innodb_lock_wait_timeout = 1"),
        )
        .await?;
        tx.lock("y").await?;
        each_has_one.wait().await;
        Ok::<_, Error>(tx.lock("x").await?)
    });
    let outcomes = soon("the cycle", async { tokio::join!(checker, holder) }).await;
    let ((Ok(_), victim) | (victim, Ok(_))) = outcomes else {
        panic!("{outcomes:?}");
    };
    assert_code(victim, "LOCK_DEADLOCK");
}

/// The writer could have another record, and the scope could go on to wait for that name's lease.
async fn a_scope_does_not_keep_a_stale_writer_waiting_at_its_record<DB: Db>(env: Env<DB>) {
    let locks = env.locker().await;
    record(&locks, "x").await;
    let stale = grant(&locks, "x").await.unwrap();
    let scope = locks.with_transaction(async |tx| {
        tx.lock("x").await?;
        let late =
            locks.with_transaction(async |tx| Ok::<_, Error>(tx.check_fence("x", stale).await?));
        assert_code(soon("the stale writer", late).await, "LOCK_STALE_FENCE");
        Ok::<_, Error>(())
    });
    scope.await.unwrap();
}

/// No server can see this cycle if whoever has the record waits for the other name's lease.
async fn a_stale_set_does_not_keep_one_record_while_it_waits_for_another<DB: Db>(env: Env<DB>) {
    let locks = env.locker().await;
    // One of the two comes second in the order of the records.
    for (busy, other) in [("x", "y"), ("y", "x")] {
        let stale = locks.acquire_all(["x", "y"]).await.unwrap();
        stale.release().await.unwrap();
        let later = locks.acquire(busy).await.unwrap();
        let meanwhile = locks.with_fenced_transaction(&later, async |_| {
            let late = locks.with_fenced_transaction(&stale, async |_| Ok::<_, Error>(()));
            assert_code(soon("the stale set", late).await, "LOCK_NOT_HELD");
            let holder = locks.acquire(other).await?;
            let fenced = locks.with_fenced_transaction(&holder, async |_| Ok::<_, Error>(()));
            soon("the other name's holder", fenced).await?;
            Ok::<_, Error>(holder.release().await?)
        });
        meanwhile.await.unwrap();
        later.release().await.unwrap();
    }
}

async fn a_backup_of_the_records_fails_no_scope_and_ends_no_lease<DB: Db>(env: Env<DB>) {
    let locks = env.locker_timing_out(4).await;
    let names: Vec<_> = (0..8).map(|n| format!("name {n}")).collect();
    join_all(names.iter().map(|name| record(&locks, name))).await;
    let (bystander, mut backup) = (
        locks.acquire("bystander").await.unwrap(),
        env.connection().await,
    );
    let lock = env.spell(
        "BEGIN; LOCK TABLE fenced_lock_resource IN SHARE MODE",
        "LOCK TABLES fenced_lock_resource READ",
    );
    run::<DB>(&mut backup, lock).await.unwrap();
    let scopes = join_all(names.iter().map(|name| grant_in_transaction(&locks, name)));
    let (outcomes, ()) = tokio::join!(scopes, async {
        sleep(Duration::from_secs(6)).await;
        backup.close().await.unwrap();
    });
    assert!(outcomes.iter().all(Result::is_ok), "{outcomes:?}");
    bystander.release().await.unwrap();
}

async fn a_close_fails_a_waiting_scope<DB: Db>(env: Env<DB>) {
    let (locks, rival) = env.pair().await;
    let _held = rival.acquire("name").await.unwrap();
    let (waited, ()) = tokio::join!(
        soon("the scope", grant_in_transaction(&locks, "name")),
        async {
            env.someone_waits().await;
            locks.close().await;
        }
    );
    assert!(assert_code(waited, "LOCK_BACKEND_FAILED").contains("closed"));
}

async fn a_try_at_a_locked_record_is_busy(env: Env<Postgres>) {
    let (locks, pool) = (env.locker().await, env.pool(2));
    record(&locks, "x").await;
    let (mut open, mut mine) = (pool.begin().await.unwrap(), pool.begin().await.unwrap());
    locks
        .check_fence_in(&mut open, "x", Fence::new(2).unwrap())
        .await
        .unwrap();
    let scope = locks.with_transaction(async |tx| Ok::<_, Error>(tx.try_lock("x").await?));
    assert_eq!(scope.await.unwrap(), None);
    assert_eq!(locks.try_lock_in(&mut mine, "x").await.unwrap(), None);
    open.commit().await.unwrap();
    assert!(locks.try_lock_in(&mut mine, "x").await.unwrap().is_some());
}

/// `first` waits for a lease's name, and so does a transaction that has the database's lock.
async fn assert_both_get_it<DB: Db>(
    locks: &SqlLocker<DB>,
    first: impl Future<Output = Result<Fence, Error>>,
) {
    let (lease, mut first) = (locks.acquire("x").await.unwrap(), std::pin::pin!(first));
    assert_waits(&mut first).await;
    let second = locks.with_transaction(async |tx| {
        run::<DB>(tx, "SELECT 1").await?;
        let mut lock = std::pin::pin!(tx.lock("x"));
        assert_waits(&mut lock).await;
        lease.release().await?;
        Ok::<_, Error>(lock.await?)
    });
    let outcomes = soon("both", async { tokio::join!(first, second) }).await;
    assert!(matches!(outcomes, (Ok(_), Ok(_))), "{outcomes:?}");
}

async fn a_transaction_that_stepped_aside_gets_back_in<DB: Db>(env: Env<DB>) {
    let locks = env.locker().await;
    assert_both_get_it(&locks, grant_in_transaction(&locks, "x")).await;
}

async fn a_session_lets_a_waiting_transaction_by<DB: Db>(env: Env<DB>) {
    let locks = env.locker().await;
    record(&locks, "x").await;
    assert_both_get_it(&locks, grant_in_session(&locks, "x")).await;
}
