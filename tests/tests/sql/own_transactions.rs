//! Locks and fence checks in a transaction that the caller began, and checks by other services.

use lock_core::{Fence, Lease, LockError};
use lock_sql::{Error, PgLocker, SqlLocker};
use sqlx::{Connection, Postgres};

use crate::{cancellation::cancel_at, env::*};

on!(all:
    a_check_is_recorded_if_the_transaction_commits,
    a_stale_transaction_can_save_nothing,
    the_documented_check_and_ours_refuse_each_other,
);
on!(postgres:
    the_lock_lasts_as_long_as_the_transaction,
    a_waiter_sees_the_last_holders_writes,
    refusals_leave_the_transaction_usable,
    a_lock_dropped_at_any_poll_leaves_nothing,
    the_lock_shuts_a_stale_holder_out,
    repeatable_read_is_refused,
    a_transaction_on_a_standby_is_refused,
);
on!(pgbouncer:
    a_check_is_recorded_if_the_transaction_commits,
    a_stale_transaction_can_save_nothing,
    the_lock_lasts_as_long_as_the_transaction,
    a_waiter_sees_the_last_holders_writes,
    refusals_leave_the_transaction_usable,
    a_lock_dropped_at_any_poll_leaves_nothing,
);

pub(crate) async fn grant_in_own_transaction(
    env: &Env<Postgres>,
    locks: &PgLocker,
    name: &str,
) -> Result<Fence, Error> {
    let mut conn = env.connection().await;
    let mut tx = conn.begin().await?;
    let fence = locks.lock_in(&mut tx, name).await?;
    tx.commit().await?;
    Ok(fence)
}

async fn the_lock_lasts_as_long_as_the_transaction(env: Env<Postgres>) {
    let (rival, pool) = (env.direct().locker().await, env.pool(1));
    let locks = env.locker_on(&pool).await;
    let mut fences = Vec::new();
    for end in ["commit", "rollback", "drop"] {
        fences.push(soon("the last lock", grant(&rival, "name")).await.unwrap());
        let mut tx = pool.begin().await.unwrap();
        fences.push(locks.lock_in(&mut tx, "name").await.unwrap());
        fences.push(locks.try_lock_in(&mut tx, "tried").await.unwrap().unwrap());
        for name in ["name", "tried"] {
            assert!(is_held(&rival, name).await && is_held(&locks, name).await);
        }
        match end {
            "commit" => tx.commit().await.unwrap(),
            "rollback" => tx.rollback().await.unwrap(),
            _ => drop(tx),
        }
    }
    fences.push(soon("the last lock", grant(&rival, "tried")).await.unwrap());
    assert_rising(&fences);
}

async fn a_waiter_sees_the_last_holders_writes(env: Env<Postgres>) {
    let ((locks, rival), pool) = (env.pair().await, env.pool(1));
    let (held, mut tx) = (
        rival.acquire("name").await.unwrap(),
        pool.begin().await.unwrap(),
    );
    let settings = "SELECT hashtext(string_agg(setting, ',' ORDER BY name)) FROM pg_settings WHERE name NOT LIKE 'plpgsql.%'";
    let before = run::<Postgres>(&mut tx, settings).await.unwrap();
    let (fence, ()) = tokio::join!(locks.lock_in(&mut tx, "name"), async {
        env.someone_waits().await;
        env.run("INSERT INTO log VALUES (1)").await;
        held.release().await.unwrap();
    });
    assert!(fence.unwrap() > held.fence());
    assert_eq!(
        run::<Postgres>(&mut tx, "SELECT n FROM log").await.unwrap(),
        [1]
    );
    assert_eq!(run::<Postgres>(&mut tx, settings).await.unwrap(), before);
}

async fn refusals_leave_the_transaction_usable(env: Env<Postgres>) {
    let ((locks, rival), pool) = (env.pair().await, env.pool(1));
    let (_busy, mut tx) = (
        rival.acquire("busy").await.unwrap(),
        pool.begin().await.unwrap(),
    );
    write::<Postgres>(&mut tx, 1).await.unwrap();
    assert_eq!(locks.try_lock_in(&mut tx, "busy").await.unwrap(), None);
    assert_code(locks.lock_in(&mut tx, "").await, "LOCK_NAME_REJECTED");
    assert_code(locks.try_lock_in(&mut tx, "").await, "LOCK_NAME_REJECTED");
    locks
        .lock_in(&mut tx, "'; DROP TABLE log; --\0")
        .await
        .unwrap();
    write::<Postgres>(&mut tx, 2).await.unwrap();
    tx.commit().await.unwrap();
    assert_eq!(env.log().await, [1, 2]);
}

async fn a_lock_dropped_at_any_poll_leaves_nothing(env: Env<Postgres>) {
    let ((locks, rival), pool) = (env.pair().await, env.pool(1));
    for polls in 1.. {
        let mut tx = pool.begin().await.unwrap();
        write::<Postgres>(&mut tx, -polls).await.unwrap();
        let outcome = cancel_at(polls, locks.lock_in(&mut tx, "name")).await;
        drop(tx);
        write::<Postgres>(&mut pool.acquire().await.unwrap(), polls)
            .await
            .unwrap();
        assert_freed(&rival, "name").await;
        assert_eq!(env.log().await, Vec::from_iter(1..=polls));
        if outcome.transpose().unwrap().is_some() {
            break;
        }
    }

    // A dropped wait must not keep its connection from the pool until the holder is done.
    let (_busy, mut tx) = (
        rival.acquire("busy").await.unwrap(),
        pool.begin().await.unwrap(),
    );
    tokio::select! { outcome = locks.lock_in(&mut tx, "busy") => panic!("{outcome:?}"), () = env.someone_waits() => {} }
    drop(tx);
    soon("the pool", pool.acquire()).await.unwrap();
    eventually(async || env.waiters().await == 0).await;
}

async fn the_lock_shuts_a_stale_holder_out(env: Env<Postgres>) {
    let locks = env.locker().await;
    let stale = grant(&locks, "a").await.unwrap();
    check(&env, &locks, stale).await.unwrap();
    grant_in_own_transaction(&env, &locks, "a").await.unwrap();
    assert_code(check(&env, &locks, stale).await, "LOCK_STALE_FENCE");
}

async fn repeatable_read_is_refused(env: Env<Postgres>) {
    let (locks, pool) = (env.locker().await, env.pool(1));
    let begin = "BEGIN ISOLATION LEVEL REPEATABLE READ";
    let mut tx = pool.begin_with(begin).await.unwrap();
    assert_code(locks.lock_in(&mut tx, "name").await, "LOCK_UNSUPPORTED");
    assert_code(locks.try_lock_in(&mut tx, "name").await, "LOCK_UNSUPPORTED");
    assert!(!is_held(&locks, "name").await);
}

async fn a_transaction_on_a_standby_is_refused(env: Env<Postgres>) {
    let (primary, env) = env.private(&[]).await;
    let (locks, standby) = (env.locker().await, primary.standby(&[]).await);
    let env = Env::at(Some(env.database().at_port(standby.port())));
    assert_refused(
        grant_in_own_transaction(&env, &locks, "name").await,
        "standby",
    );
}

fn fence(n: u64) -> Fence {
    Fence::new(n).unwrap()
}

/// Checks the resource `a` in a transaction that commits.
async fn check<DB: Db>(env: &Env<DB>, locks: &SqlLocker<DB>, fence: Fence) -> Result<(), Error> {
    let mut tx = env.pool(1).begin().await?;
    locks.check_fence_in(&mut tx, "a", fence).await?;
    Ok(tx.commit().await?)
}

async fn a_check_is_recorded_if_the_transaction_commits<DB: Db>(env: Env<DB>) {
    let ((locks, _), pool) = (env.pair().await, env.pool(1));
    for (n, commits) in [(5, true), (9, false), (6, true)] {
        let mut tx = pool.begin().await.unwrap();
        write::<DB>(&mut tx, n).await.unwrap();
        assert_code(
            locks.check_fence_in(&mut tx, "", fence(1)).await,
            "LOCK_NAME_REJECTED",
        );
        for _ in 0..2 {
            locks
                .check_fence_in(&mut tx, "a", fence(n as u64))
                .await
                .unwrap();
        }
        if commits {
            tx.commit().await
        } else {
            tx.rollback().await
        }
        .unwrap();
    }
    assert_eq!(env.log().await, [5, 6]);
    let scope =
        locks.with_transaction(async |tx| Ok::<_, Error>(tx.check_fence("a", fence(5)).await?));
    assert_code(scope.await, "LOCK_STALE_FENCE");
}

async fn a_stale_transaction_can_save_nothing<DB: Db>(env: Env<DB>) {
    let ((locks, _), pool) = (env.pair().await, env.pool(1));
    check(&env, &locks, fence(7)).await.unwrap();
    let mut tx = pool.begin().await.unwrap();
    write::<DB>(&mut tx, 1).await.unwrap();
    let refusal = locks.check_fence_in(&mut tx, "a", fence(6)).await;
    assert!(
        matches!(refusal, Err(LockError::StaleFence { highest, .. }) if highest == fence(7)),
        "{refusal:?}"
    );
    // Careless work: it goes on, ignores what fails, and commits.
    let _ = write::<DB>(&mut tx, 2).await;
    let _ = tx.commit().await;
    assert_eq!(env.log().await, []);

    write::<DB>(&mut pool.acquire().await.unwrap(), 3)
        .await
        .unwrap();
    assert_eq!(env.log().await, [3]);
}

async fn the_documented_check_and_ours_refuse_each_other<DB: Db>(env: Env<DB>) {
    let name = match env.database {
        Some(_) => env.spell("PostgreSQL", "MySQL, MariaDB"),
        None => "SQLite",
    };
    let page = include_str!("../../../docs/formats.md");
    let sql = documented(page, &format!("-- {name}: check a fence")).replace(":id", &env.id_of_a());
    let (locks, pool) = (env.locker().await, env.pool(1));
    let highest_after = async |mine: i64| {
        let mut tx = pool.begin().await.unwrap();
        let rows = run::<DB>(&mut tx, sql.replace(":fence", &mine.to_string())).await;
        // Even this, which the docs forbid after a refusal, must not lower the record.
        tx.commit().await.unwrap();
        rows.unwrap().pop().unwrap()
    };
    for (mine, highest) in [(5, 5), (5, 5), (4, 5), (7, 7)] {
        assert_eq!(highest_after(mine).await, highest);
    }
    assert_code(check(&env, &locks, fence(6)).await, "LOCK_STALE_FENCE");
    check(&env, &locks, fence(9)).await.unwrap();
    assert_eq!(highest_after(8).await, 9);
    assert_eq!(highest_after(i64::MAX).await, i64::MAX);
}
