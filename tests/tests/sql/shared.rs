//! Shared locks in scopes, and shared leases beyond the contract suite.

use std::{pin::pin, time::Duration};

use futures_util::future::join_all;
use lock_core::{Lease, Leases, SharedLocker};
use lock_sql::{Error, SqlLocker};
use sqlx::{MySql, Postgres};
use tokio::{
    sync::{Barrier, SetOnce},
    time::{sleep, timeout},
};

use crate::env::*;

on!(postgres:
    readers_in_scopes_share_a_name_with_leases_and_exclude_writers,
    a_reading_scope_waits_its_turn_and_refuses_a_stale_writer,
    a_sessions_shared_lock_outlasts_its_transactions,
    two_readers_that_want_each_others_names_end_with_one_deadlock,
    a_failed_batch_leaves_earlier_readers_their_lock,
    many_readers_go_in_together_through_one_place_in_the_queue,
    readers_in_scopes_do_not_refuse_each_other_at_the_fence_record,
    a_writer_whose_connections_all_have_leases_outlasts_overlapping_readers,
);
on!(pgbouncer:
    readers_in_scopes_share_a_name_with_leases_and_exclude_writers,
    a_reading_scope_waits_its_turn_and_refuses_a_stale_writer,
);
on!(sqlite:
    readers_in_scopes_share_a_name_with_leases_and_exclude_writers,
    a_reading_scope_waits_its_turn_and_refuses_a_stale_writer,
    a_sessions_shared_lock_outlasts_its_transactions,
    two_readers_that_want_each_others_names_end_with_one_deadlock,
    a_cycle_through_a_waiting_writer_ends_with_a_deadlock,
);
on!(mysql: a_shared_lock_is_refused);

async fn readers_in_scopes_share_a_name_with_leases_and_exclude_writers<DB: Db>(env: Env<DB>)
where
    SqlLocker<DB>: SharedLocker,
{
    let (locks, rival) = env.pair().await;
    let (before, reader) = (
        grant(&rival, "name").await.unwrap(),
        rival.acquire_shared("name").await.unwrap(),
    );
    let transaction = locks.with_transaction(async |tx| {
        let fence = tx.lock_shared("name").await?;
        reader.release().await?;
        assert!(is_held(&rival, "name").await);
        assert!(locks.try_acquire_shared("name").await?.is_some());
        assert_code(tx.lock("name").await, "LOCK_DEADLOCK");
        Ok::<_, Error>(fence)
    });
    let read = transaction.await.unwrap();
    let writer = soon("the writer", rival.acquire("name")).await.unwrap();
    assert_rising(&[before, read, writer.fence()]);
    let refused =
        locks.with_transaction(async |tx| Ok::<_, Error>(tx.try_lock_shared("name").await?));
    assert_eq!(refused.await.unwrap(), None);
}

async fn a_reading_scope_waits_its_turn_and_refuses_a_stale_writer<DB: Db>(env: Env<DB>) {
    let (locks, rival) = env.pair().await;
    let writer = rival.acquire("name").await.unwrap();
    let write = async |n| {
        rival
            .with_fenced_transaction(&writer, async |tx| write::<DB>(tx, n).await)
            .await
    };
    let mut read = pin!(locks.with_transaction(async |tx| {
        tx.lock_shared("name").await?;
        run::<DB>(tx, "SELECT n FROM log").await
    }));
    assert_waits(&mut read).await;
    let (seen, ()) = tokio::join!(read, async {
        write(1).await.unwrap();
        writer.release().await.unwrap();
    });
    assert_eq!(seen.unwrap(), [1]);
    assert_code(write(2).await, "LOCK_STALE_FENCE");
}

async fn a_sessions_shared_lock_outlasts_its_transactions<DB: Db>(env: Env<DB>)
where
    SqlLocker<DB>: SharedLocker,
{
    let (locks, rival) = env.pair().await;
    let session = locks.with_session(async |session| {
        session.lock_shared("name").await?;
        session
            .with_transaction(async |tx| write::<DB>(tx, 1).await)
            .await?;
        assert!(is_held(&rival, "name").await);
        rival
            .try_acquire_shared("name")
            .await?
            .expect("readers share")
            .release()
            .await?;
        session.unlock("name").await?;
        assert!(!is_held(&rival, "name").await);
        Ok::<_, Error>(())
    });
    session.await.unwrap();
}

async fn two_readers_that_want_each_others_names_end_with_one_deadlock<DB: Db>(env: Env<DB>) {
    let (locks, both_read) = (env.locker().await, Barrier::new(2));
    let cross = async |mine, theirs| {
        let session = locks.with_session(async |session| {
            session.lock_shared("both").await?;
            session.lock_shared(mine).await?;
            both_read.wait().await;
            Ok::<_, Error>(session.lock(theirs).await?)
        });
        session.await
    };
    let outcomes = tokio::join!(cross("a", "b"), cross("b", "a"));
    let ((Ok(_), victim) | (victim, Ok(_))) = outcomes else {
        panic!("{outcomes:?}");
    };
    assert_code(victim, "LOCK_DEADLOCK");
}

/// The second session could share "a" with the first, but is queued behind a writer.
async fn a_cycle_through_a_waiting_writer_ends_with_a_deadlock<DB: Db>(env: Env<DB>) {
    let locks = env.locker().await;
    for is_lease in [true, false] {
        let go = SetOnce::new();
        let mut first = pin!(locks.with_session(async |session| {
            session.lock_shared("a").await?;
            go.wait().await;
            Ok::<_, Error>(session.lock("b").await?)
        }));
        assert_waits(&mut first).await;
        let mut writer = pin!(async {
            match is_lease {
                true => grant(&locks, "a").await.unwrap(),
                false => grant_in_session(&locks, "a").await.unwrap(),
            }
        });
        assert_waits(&mut writer).await;
        let mut second = pin!(locks.with_session(async |session| {
            session.lock("b").await?;
            Ok::<_, Error>(session.lock_shared("a").await?)
        }));
        assert_waits(&mut second).await;
        go.set(()).unwrap();
        let all = async { tokio::join!(first, writer, second) };
        let (first, written, read) = soon("the cycle", all).await;
        assert_code(first, "LOCK_DEADLOCK");
        assert_rising(&[written, read.unwrap()]);
    }
}

async fn readers_in_scopes_do_not_refuse_each_other_at_the_fence_record(env: Env<Postgres>) {
    let locks = env.locker().await;
    let writer = locks.acquire("a").await.unwrap();
    let fenced = locks.with_fenced_transaction(&writer, async |_| Ok::<_, Error>(()));
    writer.run(fenced).await.unwrap();

    // As another locker's reader does for a moment.
    let mut other = env.connection().await;
    let raise = "BEGIN; SELECT fence FROM fenced_lock_resource FOR UPDATE";
    run::<Postgres>(&mut other, raise).await.unwrap();
    let read = locks.with_transaction(async |tx| Ok::<_, Error>(tx.try_lock_shared("a").await?));
    let (read, committed) = tokio::join!(read, async {
        eventually(async || env.holder("a").await.is_some()).await;
        sleep(Duration::from_millis(20)).await;
        run::<Postgres>(&mut other, "COMMIT").await
    });
    committed.unwrap();
    assert!(read.unwrap().is_some());
}

async fn a_writer_whose_connections_all_have_leases_outlasts_overlapping_readers(
    env: Env<Postgres>,
) {
    let readers = env.locker().await;
    let locks = env.builder().max_connections(2).connect().await.unwrap();
    let held = readers.acquire("other").await.unwrap();
    let (other, ()) = tokio::join!(locks.acquire("other"), async {
        env.queued(1).await;
        held.release().await.unwrap();
    });
    // Holds that are longer than a first loan, and of which two always overlap.
    let read = async |after| {
        sleep(Duration::from_millis(after)).await;
        loop {
            let _lease = readers.acquire_shared("name").await.unwrap();
            sleep(Duration::from_millis(1200)).await;
        }
    };
    let write = async {
        sleep(Duration::from_secs(1)).await;
        timeout(Duration::from_secs(60), locks.acquire("name")).await
    };
    tokio::select! {
        _ = join_all([0, 400, 800].map(read)) => {}
        written = write => drop(written.expect("the writer starves").unwrap()),
    }
    other.unwrap().release().await.unwrap();
}

async fn a_failed_batch_leaves_earlier_readers_their_lock(env: Env<Postgres>) {
    let (locks, rival) = env.pair().await;
    let reader = locks.acquire_shared("name").await.unwrap();
    env.run("ALTER TABLE fenced_lock_state RENAME TO aside")
        .await;
    assert_code(locks.acquire_shared("name").await, "LOCK_BACKEND_FAILED");
    env.run("ALTER TABLE aside RENAME TO fenced_lock_state")
        .await;
    assert!(is_held(&rival, "name").await);
    reader.release().await.unwrap();
    assert!(!is_held(&rival, "name").await);
}

/// The second writer is queued before the readers that have no connection could poll their way in.
async fn many_readers_go_in_together_through_one_place_in_the_queue(env: Env<Postgres>) {
    let writer = env.locker().await.acquire("name").await.unwrap();
    let locks = env.builder().max_connections(2).connect().await.unwrap();
    let readers = join_all((0..20).map(|_| locks.acquire_shared("name")));
    let (readers, ()) = tokio::join!(readers, async {
        env.queued(1).await;
        writer.release().await.unwrap();
    });
    for reader in readers {
        let reader = reader.unwrap();
        assert!(reader.fence() > writer.fence());
        reader.release().await.unwrap();
    }
}

async fn a_shared_lock_is_refused(env: Env<MySql>) {
    let locks = env.locker().await;
    let transaction = locks.with_transaction(async |tx| {
        assert_code(tx.lock_shared("name").await, "LOCK_UNSUPPORTED");
        Ok::<_, Error>(tx.lock("name").await?)
    });
    transaction.await.unwrap();
}
