//! Scopes, and calls inside them, that are dropped.

use std::{
    future::{pending, poll_fn},
    pin::pin,
    task::Poll,
    time::Duration,
};

use futures_util::future::join_all;
use lock_core::LockError;
use lock_core::LockerExt;
use lock_sql::{Error, Transaction};
use sqlx::Connection;
use tokio::{
    sync::oneshot,
    time::{sleep, timeout},
};

use crate::env::*;

on!(all:
    a_transaction_dropped_at_any_poll_leaves_nothing,
    a_session_dropped_at_any_poll_leaves_nothing,
    a_call_dropped_at_any_poll_cannot_half_apply_the_transaction,
);
on!(servers:
    clean_up_ends_on_a_silent_network,
    a_write_after_a_dropped_transaction_fails_or_lasts,
    a_storm_of_cancelled_waits_does_not_use_up_the_server,
    a_scope_dropped_while_it_waits_frees_its_locks_and_its_place_in_the_pool,
    cancelled_statements_stop_and_do_not_pile_up,
    cancelled_acquires_take_no_memory_while_the_server_is_silent,
    a_dropped_wait_fails_every_later_call,
    a_dropped_begin_of_sqlxs_own_fails_the_transaction,
);
on!(pgbouncer:
    a_transaction_dropped_at_any_poll_leaves_nothing,
    a_call_dropped_at_any_poll_cannot_half_apply_the_transaction,
    a_scope_dropped_while_it_waits_frees_its_locks_and_its_place_in_the_pool,
    a_storm_of_cancelled_waits_does_not_use_up_the_server,
);

/// Drops `future` right after its nth poll, unless it has finished by then.
pub(crate) async fn cancel_at<T>(polls: i64, future: impl Future<Output = T>) -> Option<T> {
    let (mut future, mut left) = (pin!(future), polls);
    poll_fn(|cx| {
        left -= 1;
        match future.as_mut().poll(cx) {
            Poll::Pending if left > 0 => Poll::Pending,
            Poll::Pending => Poll::Ready(None),
            Poll::Ready(output) => Poll::Ready(Some(output)),
        }
    })
    .await
}

/// Behind a pooler a nested transaction can take no lock, and goes on without.
async fn lock_inner<DB: Db>(nested: &mut Transaction<'_, DB>) -> Result<(), LockError> {
    match nested.lock("inner").await {
        Ok(_) | Err(LockError::Unsupported { .. }) => Ok(()),
        Err(error) => Err(error),
    }
}

/// Writes `base + 1` to `base + 3`, by way of a lock, a savepoint and a fence check.
async fn three_writes<DB: Db>(tx: &mut Transaction<'_, DB>, base: i64) -> Result<(), Error> {
    write::<DB>(tx, base + 1).await?;
    let fence = tx.lock("outer").await?;
    let nested = tx.with_transaction(async |nested| {
        lock_inner(nested).await?;
        write::<DB>(nested, base + 2).await
    });
    nested.await?;
    tx.check_fence(&format!("resource {base}"), fence).await?;
    write::<DB>(tx, base + 3).await
}

/// Runs `scope` with ever more polls until it finishes, and looks at what each run leaves.
async fn at_every_poll<DB: Db>(
    env: Env<DB>,
    scope: impl AsyncFn(&lock_sql::SqlLocker<DB>, i64) -> Option<Result<(), Error>>,
) {
    let ((_, rival), pool) = (env.pair().await, env.pool(1));
    let locks = env.locker_on(&pool).await;
    for polls in 1.. {
        let (outcome, base) = (scope(&locks, polls).await, 10 * polls);
        for name in ["outer", "inner", "session"] {
            assert_freed(&rival, name).await;
        }
        // The next borrower's write must commit by itself.
        write::<DB>(&mut pool.acquire().await.unwrap(), base)
            .await
            .unwrap();
        let log = env
            .run(&format!(
                "SELECT n - {base} FROM log WHERE n >= {base} ORDER BY n"
            ))
            .await;
        match outcome {
            None => assert!(log == [0] || log == [0, 1, 2, 3], "{log:?} at poll {polls}"),
            Some(Err(_)) => assert_eq!(log, [0], "at poll {polls}"),
            Some(Ok(())) => return assert_eq!((log, polls > 1), (vec![0, 1, 2, 3], true)),
        }
    }
}

async fn a_transaction_dropped_at_any_poll_leaves_nothing<DB: Db>(env: Env<DB>) {
    let scope = at_every_poll(env, async |locks, polls| {
        let transaction = locks.with_transaction(async |tx| three_writes(tx, 10 * polls).await);
        cancel_at(polls, transaction)
            .await
            .inspect(|outcome| assert!(outcome.is_ok(), "{outcome:?}"))
    });
    scope.await;
}

async fn a_session_dropped_at_any_poll_leaves_nothing<DB: Db>(env: Env<DB>) {
    let scope = at_every_poll(env, async |locks, polls| {
        let session = locks.with_session(async |session| {
            session.lock("session").await?;
            let undone = session
                .with_transaction(async |tx| three_writes(tx, 10 * polls + 5).await.and(give_up()));
            assert_gave_up(undone.await);
            session
                .with_transaction(async |tx| three_writes(tx, 10 * polls).await)
                .await
        });
        cancel_at(polls, session)
            .await
            .inspect(|outcome| assert!(outcome.is_ok(), "{outcome:?}"))
    });
    scope.await;
}

async fn a_call_dropped_at_any_poll_cannot_half_apply_the_transaction<DB: Db>(env: Env<DB>) {
    let scope = at_every_poll(env, async |locks, polls| {
        let transaction = locks.with_transaction(async |tx| {
            write::<DB>(tx, 10 * polls + 1).await?;
            let nested = tx.with_transaction(async |nested| {
                lock_inner(nested).await?;
                write::<DB>(nested, 10 * polls + 2).await
            });
            cancel_at(polls, nested).await;
            // Careless work: it goes on, ignores what fails, and claims success.
            let _ = write::<DB>(tx, 10 * polls + 3).await;
            Ok(())
        });
        Some(transaction.await)
    });
    scope.await;
}

async fn a_scope_dropped_while_it_waits_frees_its_locks_and_its_place_in_the_pool<DB: Db>(
    env: Env<DB>,
) {
    let ((_, rival), pool) = (env.pair().await, env.pool(1));
    let (locks, busy) = (
        env.locker_on(&pool).await,
        rival.acquire("busy").await.unwrap(),
    );
    let transaction = locks.with_transaction(async |tx| {
        tx.lock("mine").await?;
        write::<DB>(tx, 1).await?;
        Ok::<_, Error>(tx.lock("busy").await?)
    });
    tokio::select! { outcome = transaction => panic!("{outcome:?}"), () = env.someone_waits() => {} }

    write::<DB>(&mut pool.acquire().await.unwrap(), 2)
        .await
        .unwrap();
    assert_eq!(env.log().await, [2]);
    assert_freed(&rival, "mine").await;
    drop(busy);
    assert_freed(&rival, "busy").await;
}

async fn a_dropped_wait_fails_every_later_call<DB: Db>(env: Env<DB>) {
    let (locks, rival) = env.pair().await;
    let busy = rival.acquire("busy").await.unwrap();
    let session = locks.with_session(async |session| {
        session.lock("mine").await?;
        tokio::select! { outcome = session.lock("busy") => panic!("{outcome:?}"), () = env.someone_waits() => {} }
        drop(busy);
        assert!(assert_code(session.try_lock("mine").await, "LOCK_BACKEND_FAILED").contains("cancelled"));
        assert_code(session.unlock("mine").await, "LOCK_BACKEND_FAILED");
        assert_code(session.with_transaction(async |tx| write::<DB>(tx, 1).await).await, "LOCK_BACKEND_FAILED");
        Ok::<_, Error>(())
    });
    assert_code(session.await, "LOCK_BACKEND_FAILED");
    assert_freed(&rival, "mine").await;
    assert_freed(&rival, "busy").await;
}

async fn a_dropped_begin_of_sqlxs_own_fails_the_transaction<DB: Db>(env: Env<DB>) {
    let (proxy, through) = env.proxied().await;
    let (locks, _) = through.pair().await;
    let transaction = locks.with_transaction(async |tx| {
        write::<DB>(tx, 1).await?;
        proxy.silence();
        assert!(cancel_at(1, tx.begin()).await.is_none());
        proxy.resume();
        Ok::<_, Error>(())
    });
    assert_code(transaction.await, "LOCK_BACKEND_FAILED");
    assert_eq!(env.log().await, []);
}

async fn a_storm_of_cancelled_waits_does_not_use_up_the_server<DB: Db>(env: Env<DB>) {
    let locks = env.locker_on(&env.pool(1)).await;
    let _busy = env.locker().await.acquire("name").await.unwrap();
    for _ in 0..20 {
        let wait = locks.with_transaction(async |tx| Ok::<_, Error>(tx.lock("name").await?));
        assert!(timeout(Duration::from_millis(30), wait).await.is_err());
    }
    assert!(env.waiters().await <= 2);
    eventually(async || env.waiters().await == 0).await;
}

async fn a_write_after_a_dropped_transaction_fails_or_lasts<DB: Db>(env: Env<DB>) {
    let ((locks, _), mut wrote) = (env.pair().await, false);
    let session = locks.with_session(async |session| {
        let (inside, entered) = oneshot::channel();
        let transaction = session.with_transaction(async |tx| {
            write::<DB>(tx, 1).await?;
            inside.send(()).unwrap();
            pending::<Result<(), Error>>().await
        });
        tokio::select! { outcome = transaction => panic!("{outcome:?}"), _ = entered => {} }
        wrote = write::<DB>(session, 2).await.is_ok();
        Ok::<_, Error>(())
    });
    assert_code(session.await, "LOCK_BACKEND_FAILED");
    assert_eq!(env.log().await, Vec::from_iter(wrote.then_some(2)));
}

async fn clean_up_ends_on_a_silent_network<DB: Db>(env: Env<DB>) {
    let (proxy, through) = env.proxied().await;
    let locks = through.locker().await;
    let transaction = locks.with_transaction(async |tx| {
        let nested = tx.with_transaction(async |_| {
            proxy.silence();
            give_up()
        });
        nested.await
    });
    assert_gave_up(transaction.await);
}

async fn cancelled_statements_stop_and_do_not_pile_up<DB: Db>(env: Env<DB>) {
    let (locks, slow) = (env.locker().await, env.slow(50));
    let cancel_in_a_loop = async |task: usize| {
        for round in 0..8 {
            let (inside, entered) = oneshot::channel();
            let transaction = locks.with_transaction(async |tx| {
                tx.lock(&format!("name {task} {round}")).await?;
                inside.send(()).unwrap();
                run::<DB>(tx, &slow).await
            });
            // From before the statement reaches the server, to well after.
            let running = async {
                entered.await.unwrap();
                sleep(Duration::from_millis(10 * round)).await;
            };
            tokio::select! { outcome = transaction => panic!("{outcome:?}"), () = running => {} }
        }
    };
    let most = env.most_connections(async {
        join_all((0..10).map(cancel_in_a_loop)).await;
    });
    let most = most.await;
    assert!(most <= 2 * 10 + 4, "{most} connections");
    let names = (0..80).map(|n| format!("name {} {}", n / 8, n % 8));
    let freed = soon("freeing the names", locks.acquire_all(names)).await;
    freed.unwrap().release().await.unwrap();
}

async fn cancelled_acquires_take_no_memory_while_the_server_is_silent<DB: Db>(env: Env<DB>) {
    let (proxy, through) = env.proxied().await;
    let mut worker = through.worker(HOUR);
    worker.ask("acquire held").await;
    proxy.silence();
    let mut kilobytes_after = async |cancels: &str| {
        assert_eq!(worker.ask(cancels).await, "ok");
        process_status(&worker, "VmRSS")
    };
    let before = kilobytes_after("cancel 10000").await;
    let grown = kilobytes_after("cancel 300000")
        .await
        .saturating_sub(before);
    assert!(grown < 8000, "it grew by {grown} kB");
    proxy.resume();
    assert_eq!(worker.ask("release").await, "ok");
}
