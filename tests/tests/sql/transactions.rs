//! Locks that last as long as a transaction.

use std::{panic::AssertUnwindSafe, time::Duration};

use futures_util::{FutureExt, future::join_all};
use lock_core::{Lease, LockError};
use lock_sql::{Error, Isolation};
use lock_tests::Kind;
use sqlx::Connection;
use tokio::sync::Barrier;

use crate::env::*;

on!(all:
    a_lock_ends_after_commit_rollback_and_panic_and_not_before,
    a_nested_transactions_lock_outlasts_its_rollback,
    refused_locks_leave_the_transaction_usable,
    competing_transactions_lose_no_update,
    a_failed_statement_frees_the_lock_and_saves_nothing,
    a_transaction_that_ended_early_is_not_reported_as_committed,
    sqlx_transactions_nest_inside_ours,
);
on!(servers:
    opposite_orders_end_with_one_deadlock,
    a_wait_that_runs_out_changes_no_setting,
    an_unbounded_wait_outlasts_the_connections_own_limits,
    a_lock_freed_behind_our_back_keeps_the_transaction_from_committing,
    the_isolation_level_can_be_chosen,
    an_ignored_deadlock_of_rows_saves_nothing,
);
on!(pgbouncer:
    a_lock_ends_after_commit_rollback_and_panic_and_not_before,
    refused_locks_leave_the_transaction_usable,
    competing_transactions_lose_no_update,
    a_transaction_that_ended_early_is_not_reported_as_committed,
    opposite_orders_end_with_one_deadlock,
    the_isolation_level_can_be_chosen,
);

async fn a_lock_ends_after_commit_rollback_and_panic_and_not_before<DB: Db>(env: Env<DB>) {
    let (locks, rival) = env.pair().await;
    let end = async |n, end: fn() -> Result<(), Error>| {
        let transaction = locks.with_transaction(async |tx| {
            tx.lock("name").await?;
            write::<DB>(tx, n).await?;
            assert!(is_held(&rival, "name").await);
            end()
        });
        transaction.await
    };
    end(1, || Ok(())).await.unwrap();
    assert!(!is_held(&rival, "name").await);
    assert_gave_up(end(2, give_up).await);
    assert!(!is_held(&rival, "name").await);
    let panic = AssertUnwindSafe(end(3, || std::panic::resume_unwind(Box::new(3))));
    assert!(panic.catch_unwind().await.unwrap_err().is::<i32>());
    assert_freed(&rival, "name").await;
    assert_eq!(env.log().await, [1]);
}

async fn a_nested_transactions_lock_outlasts_its_rollback<DB: Db>(env: Env<DB>) {
    let (locks, rival) = env.pair().await;
    let transaction = locks.with_transaction(async |tx| {
        write::<DB>(tx, 1).await?;
        let failed = tx.with_transaction(async |nested| {
            nested.lock("name").await?;
            nested
                .with_transaction(async |inner| write::<DB>(inner, 2).await)
                .await?;
            write::<DB>(nested, 1).await
        });
        assert!(failed.await.is_err());
        assert!(is_held(&rival, "name").await);
        assert_eq!(tx.try_lock("name").await?, None);
        tx.with_transaction(async |nested| write::<DB>(nested, 3).await)
            .await
    });
    transaction.await.unwrap();
    assert!(!is_held(&rival, "name").await);
    assert_eq!(env.log().await, [1, 3]);
}

async fn refused_locks_leave_the_transaction_usable<DB: Db>(env: Env<DB>) {
    let (locks, rival) = env.pair().await;
    let _busy = rival.acquire("busy").await.unwrap();
    let transaction = locks.with_transaction(async |tx| {
        write::<DB>(tx, 1).await?;
        assert_eq!(tx.try_lock("busy").await?, None);
        for wait in [0, 1, 30] {
            assert_code(
                tx.lock_timeout("busy", Duration::from_millis(wait)).await,
                "LOCK_TIMED_OUT",
            );
        }
        assert_code(tx.lock("").await, "LOCK_NAME_REJECTED");
        tx.lock_timeout("'; DROP TABLE log; --\0", Duration::MAX)
            .await?;
        assert_code(tx.lock("'; DROP TABLE log; --\0").await, "LOCK_DEADLOCK");
        write::<DB>(tx, 2).await
    });
    transaction.await.unwrap();
    assert_eq!(env.log().await, [1, 2]);
}

async fn competing_transactions_lose_no_update<DB: Db>(env: Env<DB>) {
    env.run("CREATE TABLE counter (n BIGINT); INSERT INTO counter VALUES (0)")
        .await;
    let locks = env.locker_on(&env.pool(20)).await;
    let add = async |_| {
        let transaction = locks.with_transaction(async |tx| {
            run::<DB>(tx, "SELECT n FROM counter").await?;
            tx.lock("counter").await?;
            let n = run::<DB>(tx, "SELECT n FROM counter").await?[0];
            run::<DB>(tx, format!("UPDATE counter SET n = {}", n + 1)).await
        });
        transaction.await.unwrap();
    };
    join_all((0..20).map(add)).await;
    assert_eq!(env.run("SELECT n FROM counter").await, [20]);
}

async fn a_failed_statement_frees_the_lock_and_saves_nothing<DB: Db>(env: Env<DB>) {
    let (locks, rival) = env.pair().await;
    let transaction = locks.with_transaction(async |tx| {
        tx.lock("name").await?;
        write::<DB>(tx, 1).await?;
        let failure = write::<DB>(tx, 1).await;
        assert!(is_held(&rival, "name").await);
        failure
    });
    assert!(matches!(transaction.await, Err(Error::Sqlx(_))));
    assert!(!is_held(&rival, "name").await);
    assert_eq!(env.log().await, []);
}

async fn a_transaction_that_ended_early_is_not_reported_as_committed<DB: Db>(env: Env<DB>) {
    let (locks, rival) = env.pair().await;
    // An error that the work ignores aborts a transaction only on PostgreSQL.
    for end in env.spell(&["ROLLBACK", "SELECT 1 / 0"][..], &["ROLLBACK"]) {
        for lock in [false, true] {
            let transaction = locks.with_transaction(async |tx| {
                if lock {
                    tx.lock("name").await?;
                }
                write::<DB>(tx, 1).await?;
                let _ = run::<DB>(tx, *end).await;
                Ok::<_, Error>(())
            });
            assert!(transaction.await.is_err(), "after {end}");
            assert!(!is_held(&rival, "name").await);
        }
    }
    assert_eq!(env.log().await, []);
}

async fn sqlx_transactions_nest_inside_ours<DB: Db>(env: Env<DB>) {
    let (locks, _) = env.pair().await;
    let transaction = locks.with_transaction(async |tx| {
        let mut theirs = tx.begin().await?;
        write::<DB>(&mut theirs, 1).await?;
        theirs.commit().await?;
        give_up()
    });
    assert_gave_up(transaction.await);
    assert_eq!(env.log().await, []);
}

async fn opposite_orders_end_with_one_deadlock<DB: Db>(env: Env<DB>) {
    let (locks, _) = env.pair().await;
    let both_hold_one = Barrier::new(2);
    let lock_both = async |n, first, second| {
        let transaction = locks.with_transaction(async |tx| {
            tx.lock(first).await?;
            write::<DB>(tx, n).await?;
            both_hold_one.wait().await;
            // The victim's transaction is still usable, and commits.
            Ok::<_, Error>(matches!(
                tx.lock(second).await,
                Err(LockError::Deadlock { .. })
            ))
        });
        transaction.await.unwrap()
    };
    let (a, b) = tokio::join!(lock_both(1, "a", "b"), lock_both(2, "b", "a"));
    assert_ne!(a, b);
    assert_eq!(env.log().await, [1, 2]);
}

async fn a_wait_that_runs_out_changes_no_setting<DB: Db>(env: Env<DB>) {
    let postgres = "SELECT hashtext(string_agg(setting, ',' ORDER BY name)) FROM pg_settings";
    let prefix = if env.is(Kind::MariaDb) {
        "tx"
    } else {
        "transaction"
    };
    let mysql = format!(
        "SELECT CRC32(CONCAT(@@autocommit, @@{prefix}_read_only, @@{prefix}_isolation, @@lock_wait_timeout, CONNECTION_ID()))"
    );
    let (settings, pool) = (env.spell(postgres, &mysql), env.pool(1));
    // TCP's keepalive is ours from the first lock to the end of the scope.
    let in_scope = &settings.replace("pg_settings", "pg_settings WHERE name NOT LIKE 'tcp%'");
    let (locks, rival) = (env.locker_on(&pool).await, env.locker().await);
    let outside = async || {
        run::<DB>(&mut pool.acquire().await.unwrap(), settings)
            .await
            .unwrap()
    };
    let before = outside().await;
    for end in [give_up(), Ok(())] {
        let busy = rival.acquire("busy").await.unwrap();
        let transaction = locks.with_transaction(async |tx| {
            let inside = run::<DB>(tx, in_scope).await?;
            assert_code(
                tx.lock_timeout("busy", Duration::from_millis(20)).await,
                "LOCK_TIMED_OUT",
            );
            assert_eq!(run::<DB>(tx, in_scope).await?, inside);
            let (granted, ()) = tokio::join!(tx.lock("busy"), async {
                env.someone_waits().await;
                drop(busy);
            });
            granted?;
            assert_eq!(run::<DB>(tx, in_scope).await?, inside);
            end
        });
        if let outcome @ Err(_) = transaction.await {
            assert_gave_up(outcome);
        }
        assert_eq!(outside().await, before);
    }
}

async fn an_unbounded_wait_outlasts_the_connections_own_limits<DB: Db>(env: Env<DB>) {
    let (locks, rival) = env.pair().await;
    let limit = match env.database().kind() {
        Kind::Postgres => "SET statement_timeout = 1500; SET lock_timeout = 1500",
        Kind::MariaDb => "SET max_statement_time = 1.5",
        Kind::MySql => "SET max_execution_time = 1500",
    };
    let busy = rival.acquire("name").await.unwrap();
    let wait = locks.with_transaction(async |tx| {
        run::<DB>(tx, limit).await?;
        Ok::<_, Error>(tx.lock("name").await?)
    });
    let (fence, ()) = tokio::join!(wait, async {
        env.someone_waits().await;
        // Past that limit, and into the second slice of the wait.
        tokio::time::sleep(Duration::from_millis(2500)).await;
        busy.release().await.unwrap();
    });
    assert!(fence.unwrap() > busy.fence());
}

async fn a_lock_freed_behind_our_back_keeps_the_transaction_from_committing<DB: Db>(env: Env<DB>) {
    let (locks, rival) = env.pair().await;
    let key = env.key("b");
    let free = env.spell(
        format!("SELECT pg_advisory_unlock({key})::int"),
        format!("DO RELEASE_LOCK({key})"),
    );
    // The lock is the transaction's own, and then the session's around it.
    for outer in [&["a"][..], &["a", "b"]] {
        let session = locks.with_session(async |session| {
            for name in outer {
                session.lock(name).await?;
            }
            let transaction = session.with_transaction(async |tx| {
                tx.try_lock("b").await?;
                tx.lock("c").await?;
                write::<DB>(tx, 1).await?;
                run::<DB>(tx, &free).await
            });
            assert!(assert_code(transaction.await, "LOCK_NOT_HELD").contains("\"b\""));
            assert!(is_held(&rival, "a").await && !is_held(&rival, "c").await);
            Ok::<_, Error>(())
        });
        assert_eq!(session.await.is_ok(), outer == ["a"]);
    }
    assert_eq!(env.log().await, []);
}

async fn the_isolation_level_can_be_chosen<DB: Db>(env: Env<DB>) {
    let (by_default, _) = env.pair().await;
    let repeatable = env
        .builder()
        .isolation(Isolation::RepeatableRead)
        .connect()
        .await
        .unwrap();
    for (n, locks, seen) in [(1, by_default, 1), (2, repeatable, 0)] {
        let transaction = locks.with_transaction(async |tx| {
            let before = run::<DB>(tx, "SELECT n FROM log").await?.len();
            env.run(&format!("INSERT INTO log VALUES ({n})")).await;
            Ok::<_, Error>(run::<DB>(tx, "SELECT n FROM log").await?.len() - before)
        });
        assert_eq!(transaction.await.unwrap(), seen);
    }
}

/// InnoDB rolls the victim back whole, and would commit each of its later statements alone.
async fn an_ignored_deadlock_of_rows_saves_nothing<DB: Db>(env: Env<DB>) {
    let (locks, _) = env.pair().await;
    let both_wrote = Barrier::new(2);
    let cross = async |mine: i64, theirs| {
        let transaction = locks.with_transaction(async |tx| {
            write::<DB>(tx, mine).await?;
            both_wrote.wait().await;
            let _ = write::<DB>(tx, theirs).await;
            let _ = write::<DB>(tx, 10 * mine).await;
            Ok::<_, Error>(())
        });
        transaction.await.is_ok()
    };
    let (first, second) = tokio::join!(cross(1, 2), cross(2, 1));
    assert_ne!(first, second);
    assert_eq!(env.log().await, [1, 2, if first { 10 } else { 20 }]);
}
