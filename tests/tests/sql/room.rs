//! Room is waited for: under `max_held`, and in the pool.

use std::{cell::RefCell, pin::pin, time::Duration};

use futures_util::future::join_all;
use lock_core::{Lease, Leases, LockError, LockerExt};
use lock_sql::Error;
use tokio::{
    sync::Barrier,
    task::JoinSet,
    time::{Instant, sleep, timeout},
};

use crate::env::*;

on!(all:
    two_thousand_holders_all_succeed_with_the_defaults,
    what_cannot_wait_for_room_is_refused_at_once,
    room_is_waited_for_in_order_for_as_long_as_some_is_released,
    leases_and_scopes_share_the_room,
    a_waiter_takes_no_room_until_it_is_granted,
    waiting_sessions_leave_their_holder_a_connection,
    waiters_beyond_twice_the_pool_are_refused_for_their_holder,
    waiting_scopes_are_not_refused_if_their_holder_needs_no_connection,
);
on!(servers: waiting_transactions_leave_their_holder_a_connection);
on!(pgbouncer:
    what_cannot_wait_for_room_is_refused_at_once,
    a_waiter_takes_no_room_until_it_is_granted,
    waiting_transactions_leave_their_holder_a_connection,
);

/// How long a full locker waits for a release.
const GRACE: Duration = Duration::from_secs(5);

async fn two_thousand_holders_all_succeed_with_the_defaults<DB: Db>(env: Env<DB>) {
    let (locks, mut tasks) = (env.locker().await, JoinSet::new());
    for n in 0..2000 {
        let locks = locks.clone();
        tasks.spawn(async move {
            let lease = locks.acquire(&format!("name {n}")).await?;
            sleep(Duration::from_millis(50)).await;
            lease.release().await
        });
    }
    let failures = Vec::from_iter(tasks.join_all().await.into_iter().filter_map(Result::err));
    assert!(
        failures.is_empty(),
        "{} like {}",
        failures.len(),
        failures[0]
    );
}

async fn what_cannot_wait_for_room_is_refused_at_once<DB: Db>(env: Env<DB>) {
    let locks = env.builder().max_held(2).connect().await.unwrap();
    let refusals = async {
        let too_many = locks.acquire_all(["a", "b", "c"]).await.unwrap_err();
        let _both = locks.acquire_all(["a", "b"]).await.unwrap();
        [too_many, locks.try_acquire("c").await.unwrap_err()]
    };
    let refusals = timeout(GRACE, refusals).await.expect("neither waits");
    for refusal in &refusals {
        assert!(
            matches!(refusal, LockError::AtCapacity { limit: 2, .. }),
            "{refusal:?}"
        );
        assert!(refusal.to_string().contains("max_held"), "{refusal}");
    }
    assert_eq!(
        refusals.map(|refusal| refusal.is_transient()),
        [false, true]
    );
    assert!(!is_held(&env.locker().await, "c").await);
}

async fn room_is_waited_for_in_order_for_as_long_as_some_is_released<DB: Db>(env: Env<DB>) {
    let connect = async || env.builder().max_held(1).connect().await.unwrap();
    let (moving, stuck) = (connect().await, connect().await);
    let served = RefCell::new(Vec::new());
    // The last waits for longer than the grace.
    let hold = async |n| {
        let lease = moving.acquire(&format!("name {n}")).await.unwrap();
        sleep(GRACE / 5).await;
        served.borrow_mut().push(n);
        lease.release().await.unwrap();
    };
    tokio::join!(join_all((0..7).map(hold)), async {
        let (_held, start) = (stuck.acquire("held").await.unwrap(), Instant::now());
        let refusal = stuck.acquire("refused").await.unwrap_err();
        assert!(
            start.elapsed() >= GRACE && refusal.is_transient(),
            "{refusal}"
        );
        assert_eq!(refusal.code(), "LOCK_AT_CAPACITY");
        assert!(!is_held(&env.locker().await, "refused").await);
    });
    assert_eq!(served.take(), Vec::from_iter(0..7));
}

async fn leases_and_scopes_share_the_room<DB: Db>(env: Env<DB>) {
    let locks = env.builder().max_held(1).connect().await.unwrap();
    let lease = locks.acquire("lease").await.unwrap();
    let scope = locks.with_session(async |session| {
        assert_code(session.try_lock("scope").await, "LOCK_AT_CAPACITY");
        let mut lock = pin!(session.lock("scope"));
        assert_waits(&mut lock).await;
        lease.release().await?;
        lock.await?;
        assert_code(locks.try_acquire("lease").await, "LOCK_AT_CAPACITY");
        Ok::<_, Error>(())
    });
    scope.await.unwrap();
    assert!(!is_held(&locks, "lease").await);
}

async fn a_waiter_takes_no_room_until_it_is_granted<DB: Db>(env: Env<DB>) {
    let locks = env.builder().max_held(1).connect().await.unwrap();
    let names = ["a", "b", "c", "d", "e", "f"];
    let blockers = env.locker().await.acquire_all(names).await.unwrap();
    let mut waiters = JoinSet::new();
    for name in names {
        let locks = locks.clone();
        waiters.spawn(async move { locks.acquire(name).await?.release().await });
    }
    assert_waits(waiters.join_next()).await;
    let mine = locks.acquire("mine").await.unwrap();
    blockers.release().await.unwrap();
    assert_waits(waiters.join_next()).await;
    mine.release().await.unwrap();
    waiters
        .join_all()
        .await
        .into_iter()
        .for_each(Result::unwrap);
}

/// Ten scopes have the whole pool when they start to wait for a lease whose holder needs it.
async fn assert_the_holder_finishes<DB: Db>(
    env: Env<DB>,
    wait: impl AsyncFn(&lock_sql::SqlLocker<DB>, &Barrier) -> Result<(), Error>,
) {
    let pool = env.pool(10);
    let locks = env.locker_on(&pool).await;
    let (lease, pool_is_empty) = (locks.acquire("name").await.unwrap(), Barrier::new(11));
    let (outcomes, ()) = tokio::join!(
        join_all((0..10).map(|_| wait(&locks, &pool_is_empty))),
        async {
            pool_is_empty.wait().await;
            let mut conn = soon("the holder", pool.acquire()).await.unwrap();
            run::<DB>(&mut conn, "SELECT 1").await.unwrap();
            lease.release().await.unwrap();
        }
    );
    assert!(outcomes.iter().all(Result::is_ok), "{outcomes:?}");
}

/// As many leave the pool as it has places, and the holder is behind all of the others.
async fn waiters_beyond_twice_the_pool_are_refused_for_their_holder<DB: Db>(env: Env<DB>) {
    let locks = env.locker_on(&env.pool(2)).await;
    let lease = locks.acquire("name").await.unwrap();
    let waiters = join_all((0..8).map(|_| grant_in_transaction(&locks, "name")));
    let holder = lease.run(locks.with_fenced_transaction(&lease, async |_| Ok::<_, Error>(())));
    let (outcomes, held) = tokio::join!(biased; waiters, soon("the holder", holder));
    held.unwrap();
    let (granted, refused): (Vec<_>, Vec<_>) = outcomes.into_iter().partition(Result::is_ok);
    assert_eq!((granted.len(), refused.len()), (3, 5), "{refused:?}");
    for refusal in refused {
        assert_code(refusal, "LOCK_AT_CAPACITY");
    }
}

async fn waiting_transactions_leave_their_holder_a_connection<DB: Db>(env: Env<DB>) {
    let finishes = assert_the_holder_finishes(env, async |locks, start| {
        let transaction = locks.with_transaction(async |tx| {
            start.wait().await;
            Ok(tx.lock("name").await.map(drop)?)
        });
        transaction.await
    });
    finishes.await;
}

async fn waiting_sessions_leave_their_holder_a_connection<DB: Db>(env: Env<DB>) {
    let finishes = assert_the_holder_finishes(env, async |locks, start| {
        let session = locks.with_session(async |session| {
            start.wait().await;
            Ok(session.lock("name").await.map(drop)?)
        });
        session.await
    });
    finishes.await;
}

async fn waiting_scopes_are_not_refused_if_their_holder_needs_no_connection<DB: Db>(env: Env<DB>) {
    let (locks, elsewhere) = env.pair().await;
    let small = env.locker_on(&env.pool(1)).await;
    let hold = sleep(GRACE + Duration::from_secs(1));
    let (held, holding) = (
        elsewhere.acquire("elsewhere").await.unwrap(),
        Barrier::new(2),
    );
    let (alone, competing, ()) = tokio::join!(
        grant_in_session(&small, "elsewhere"),
        async {
            holding.wait().await;
            join_all((0..20).map(|_| grant_in_session(&locks, "scope"))).await
        },
        async {
            let holder = locks.with_session(async |session| {
                session.lock("scope").await?;
                holding.wait().await;
                hold.await;
                Ok::<_, Error>(held.release().await?)
            });
            holder.await.unwrap();
        },
    );
    assert!(alone.unwrap() > held.fence());
    assert!(competing.iter().all(Result::is_ok), "{competing:?}");
}
