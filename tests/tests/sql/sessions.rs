//! Locks that last as long as a callback on one connection.

use lock_core::LockError;
use lock_sql::{Error, SqlLocker};
use tokio::sync::Barrier;

use crate::env::*;

on!(all:
    a_wait_keeps_a_transaction_that_was_begun_in_plain_sql,
    each_step_commits_alone_and_every_exit_frees_the_locks,
    a_sessions_lock_outlasts_its_transactions,
    a_nested_session_frees_only_its_own_locks,
    sessions_in_opposite_orders_end_with_one_deadlock,
    a_transaction_left_open_fails_the_session,
);
on!(servers: a_session_keeps_one_connection_and_fails_when_it_is_killed);

async fn each_step_commits_alone_and_every_exit_frees_the_locks<DB: Db>(env: Env<DB>) {
    let (locks, rival) = env.pair().await;
    for (n, fails) in [(1, false), (2, true)] {
        let session = locks.with_session(async |session| {
            session.lock("name").await?;
            write::<DB>(session, n).await?;
            assert!(env.log().await.contains(&n) && is_held(&rival, "name").await);
            if fails {
                write::<DB>(session, n).await
            } else {
                Ok(())
            }
        });
        assert_eq!(session.await.is_err(), fails);
        assert!(!is_held(&rival, "name").await);
    }
    assert_eq!(env.log().await, [1, 2]);
}

async fn a_sessions_lock_outlasts_its_transactions<DB: Db>(env: Env<DB>) {
    let (locks, rival) = env.pair().await;
    let session = locks.with_session(async |session| {
        session.lock("outer").await?;
        for (n, end) in [(1, Ok(())), (2, give_up()), (3, Ok(()))] {
            let transaction = session.with_transaction(async |tx| {
                assert_code(tx.lock("outer").await, "LOCK_DEADLOCK");
                tx.lock("inner").await?;
                write::<DB>(tx, n).await.and(end)
            });
            assert_eq!(transaction.await.is_ok(), n != 2);
            assert!(is_held(&rival, "outer").await && !is_held(&rival, "inner").await);
            write::<DB>(session, 10 + n).await?;
            assert!(env.log().await.contains(&(10 + n)));
        }
        Ok::<_, Error>(())
    });
    session.await.unwrap();
    assert_eq!(env.log().await, [1, 3, 11, 12, 13]);
}

async fn a_nested_session_frees_only_its_own_locks<DB: Db>(env: Env<DB>) {
    let (locks, rival) = env.pair().await;
    let held = async || {
        let mut held = String::new();
        for name in ["a", "b", "c", "d"] {
            if is_held(&rival, name).await {
                held += name;
            }
        }
        held
    };
    let session = locks.with_session(async |session| {
        session.lock("a").await?;
        session.lock("b").await?;
        let nested = session.with_session(async |nested| {
            assert_eq!(nested.try_lock("a").await?, None);
            nested.lock("c").await?;
            nested.lock("d").await?;
            for name in ["a", "c", "c"] {
                nested.unlock(name).await?;
            }
            assert_eq!(held().await, "abd");
            give_up()
        });
        assert_gave_up(nested.await);
        assert_eq!(held().await, "ab");
        session.unlock("a").await?;
        assert_eq!(held().await, "b");
        Ok::<_, Error>(session.lock("a").await?)
    });
    session.await.unwrap();
    assert_eq!(held().await, "");
}

async fn sessions_in_opposite_orders_end_with_one_deadlock<DB: Db>(env: Env<DB>) {
    let (locks, rival) = env.pair().await;
    let both_hold_one = Barrier::new(2);
    let lock_both = async |locks: &SqlLocker<DB>, first, second| {
        let session = locks.with_session(async |session| {
            session.lock(first).await?;
            both_hold_one.wait().await;
            Ok::<_, Error>(session.lock(second).await?)
        });
        session.await
    };
    let outcomes = tokio::join!(lock_both(&locks, "a", "b"), lock_both(&rival, "b", "a"));
    let ((Ok(_), victim) | (victim, Ok(_))) = outcomes else {
        panic!("{outcomes:?}");
    };
    assert_code(victim, "LOCK_DEADLOCK");
}

async fn a_transaction_left_open_fails_the_session<DB: Db>(env: Env<DB>) {
    let (_, rival) = env.pair().await;
    let pool = env.pool(1);
    let locks = env.locker_on(&pool).await;
    let session = locks.with_session(async |session| {
        session.lock("name").await?;
        run::<DB>(session, "BEGIN").await?;
        write::<DB>(session, 1).await
    });
    assert!(assert_code(session.await, "LOCK_BACKEND_FAILED").contains("open"));
    write::<DB>(&mut pool.acquire().await.unwrap(), 2)
        .await
        .unwrap();
    assert_eq!(env.log().await, [2]);
    assert_freed(&rival, "name").await;
}

async fn a_session_keeps_one_connection_and_fails_when_it_is_killed<DB: Db>(env: Env<DB>) {
    let (locks, _) = env.pair().await;
    let id = env.spell("SELECT pg_backend_pid()", "SELECT CONNECTION_ID()");
    for notices in [false, true] {
        let session = locks.with_session(async |session| {
            session.lock("name").await?;
            let inside = session
                .with_transaction(async |tx| run::<DB>(tx, id).await)
                .await?;
            assert_eq!(run::<DB>(session, id).await?, inside);
            assert_eq!(env.holder("name").await, Some(inside[0]));
            env.kill_holder("name").await;
            if notices {
                assert!(write::<DB>(session, 1).await.is_err());
                assert!(matches!(
                    session.unlock("name").await,
                    Err(LockError::NotHeld { .. })
                ));
                assert_code(session.lock("other").await, "LOCK_BACKEND_FAILED");
            }
            Ok::<_, Error>(())
        });
        assert_code(
            session.await,
            if notices {
                "LOCK_BACKEND_FAILED"
            } else {
                "LOCK_NOT_HELD"
            },
        );
    }
    assert_eq!(env.log().await, []);
}

/// Nested callbacks must make futures that `tokio::spawn` and axum accept, on every database.
macro_rules! spawn_nested_scopes {
    ($locks:expr) => {{
        let (locks, name) = ($locks, String::from("name"));
        tokio::spawn(async move {
            let session = locks.with_session(async |session| {
                session.try_lock(&name).await?;
                let nested = session.with_session(async |session| {
                    let transaction = session.with_transaction(async |tx| {
                        let fence = tx.lock("other").await?;
                        tx.check_fence(&name, fence).await?;
                        let nested = tx.with_transaction(async |tx| {
                            Ok::<_, Error>(
                                sqlx::query("SELECT 1").fetch_all(&mut **tx).await?.len(),
                            )
                        });
                        nested.await
                    });
                    transaction.await
                });
                nested.await
            });
            session.await?;
            locks
                .with_transaction(async |tx| Ok::<_, Error>(tx.lock(&name).await?))
                .await
        })
        .await
        .unwrap()
        .unwrap()
    }};
}

#[tokio::test]
async fn scopes_can_be_spawned_on_sqlite() {
    let env = Env::<sqlx::Sqlite>::at(None);
    spawn_nested_scopes!(env.locker().await);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn scopes_can_be_spawned_on_postgres() {
    let env = Env::<sqlx::Postgres>::new(Some(lock_tests::Kind::Postgres)).await;
    spawn_nested_scopes!(env.locker().await);
}

#[tokio::test]
#[ignore = "needs MariaDB"]
async fn scopes_can_be_spawned_on_mariadb() {
    let env = Env::<sqlx::MySql>::new(Some(lock_tests::Kind::MariaDb)).await;
    spawn_nested_scopes!(env.locker().await);
}

async fn a_wait_keeps_a_transaction_that_was_begun_in_plain_sql<DB: Db>(env: Env<DB>) {
    let (locks, rival) = env.pair().await;
    let _busy = rival.acquire("busy").await.unwrap();
    let session = locks.with_session(async |session| {
        run::<DB>(session, "BEGIN").await?;
        write::<DB>(session, 1).await?;
        let wait = std::time::Duration::from_millis(100);
        assert_code(session.lock_timeout("busy", wait).await, "LOCK_TIMED_OUT");
        run::<DB>(session, "COMMIT").await
    });
    session.await.unwrap();
    assert_eq!(env.log().await, [1]);
}
