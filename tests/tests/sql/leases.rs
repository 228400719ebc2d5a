//! Leases on a healthy server.

use std::time::Duration;

use futures_util::future::join_all;
use lock_core::{Lease, LockError, LockerExt};
use tokio::{task::JoinSet, time::sleep};

use crate::env::*;

on!(servers:
    many_leases_and_waiters_share_a_few_connections_and_leave_the_pool_free,
    waits_that_time_out_own_nothing,
    a_lease_outlasts_the_servers_idle_timeout,
    a_tight_loop_lets_another_locker_in,
    keys_are_pinned,
);
on!(pgbouncer: exactly_one_of_many_tries_wins, a_tight_loop_lets_another_locker_in, keys_are_pinned);
on!(all:
    holders_can_query_through_a_pool_of_two,
    exactly_one_of_many_tries_wins,
);

async fn many_leases_and_waiters_share_a_few_connections_and_leave_the_pool_free<DB: Db>(
    env: Env<DB>,
) {
    let rival = env.builder().max_held(1000).connect().await.unwrap();
    let blockers = rival
        .acquire_all((0..1000).map(|n| format!("wanted {n}")))
        .await
        .unwrap();
    let (proxy, through) = env.proxied().await;
    let pool = through.pool(2);
    let locks = through.locker_on(&pool).await;
    let held = locks
        .acquire_all((0..500).map(|n| format!("held {n}")))
        .await
        .unwrap();
    eventually(async || proxy.open_connections() == 1).await;

    let mut waiters = JoinSet::new();
    for n in 0..1000 {
        let locks = locks.clone();
        waiters.spawn(async move { locks.acquire(&format!("wanted {n}")).await.map(drop) });
    }
    let most = env.most_connections(async {
        env.queued(2).await;
        assert_waits(waiters.join_next()).await;
        blockers.release().await.unwrap();
        for outcome in waiters.join_all().await {
            outcome.unwrap();
        }
    });
    // One is the rival's.
    assert!(most.await <= 1 + 4);
    assert_eq!(pool.size(), 0);
    // The further connections close when they are idle.
    eventually(async || proxy.open_connections() == 1).await;
    held.release().await.unwrap();
}

async fn holders_can_query_through_a_pool_of_two<DB: Db>(env: Env<DB>) {
    let pool = env.pool(2);
    let locks = env.locker_on(&pool).await;
    let task = async |n: i64| {
        let _lease = locks.acquire(&format!("name {}", n % 25)).await.unwrap();
        run::<DB>(&mut pool.acquire().await.unwrap(), format!("SELECT {n}"))
            .await
            .unwrap()[0]
    };
    assert_eq!(join_all((0..50).map(task)).await, Vec::from_iter(0..50));
}

async fn exactly_one_of_many_tries_wins<DB: Db>(env: Env<DB>) {
    let locks = env.locker().await;
    let tries = join_all((0..20).map(|_| locks.try_acquire("name"))).await;
    assert_eq!(
        tries
            .iter()
            .filter(|won| won.as_ref().unwrap().is_some())
            .count(),
        1
    );
}

async fn waits_that_time_out_own_nothing<DB: Db>(env: Env<DB>) {
    let (locks, rival) = env.pair().await;
    let wait = async |task: usize| {
        let (locks, name) = ([&locks, &rival][task % 2], format!("name {}", task % 3));
        let mut timeouts = 0;
        while timeouts < 150 {
            match locks.acquire_timeout(&name, Duration::from_millis(1)).await {
                Ok(_lease) => sleep(Duration::from_millis(2)).await,
                Err(LockError::TimedOut { .. }) => timeouts += 1,
                Err(error) => panic!("{error}"),
            }
        }
    };
    // The last task of a name would find no contention, so the first to finish ends the run.
    futures_util::future::select_all((0..24).map(|task| Box::pin(wait(task)))).await;
    for name in ["name 0", "name 1", "name 2"] {
        eventually(async || env.holder(name).await.is_none()).await;
    }
}

async fn a_lease_outlasts_the_servers_idle_timeout<DB: Db>(env: Env<DB>) {
    let (_server, env) = env
        .private(&[env.spell("idle_session_timeout=2s", "wait_timeout=2")])
        .await;
    let locks = env.locker_timing_out(4).await;
    let lease = locks.acquire("name").await.unwrap();
    let lost = tokio::time::timeout(Duration::from_secs(10), lease.lost()).await;
    assert!(lost.is_err(), "{lost:?}");
    assert!(env.holder("name").await.is_some());
    lease.release().await.unwrap();
}

async fn a_tight_loop_lets_another_locker_in<DB: Db>(env: Env<DB>) {
    let (locks, rival) = env.pair().await;
    // With a second task always queued, the name is free for one round trip at a time.
    let hog = async || loop {
        let _lease = locks.acquire("name").await.unwrap();
        sleep(Duration::from_millis(20)).await;
    };
    let turns = async {
        for _ in 0..5 {
            eventually(async || env.holder("name").await.is_some()).await;
            assert_freed(&rival, "name").await;
        }
    };
    tokio::select! { () = hog() => {}, () = hog() => {}, () = turns => {} }
}

/// Processes of every release must agree on these.
async fn keys_are_pinned<DB: Db>(env: Env<DB>) {
    let locks = DB::builder(env.pool(1), "").connect().await.unwrap();
    let _lease = locks.acquire("a").await.unwrap();
    let postgres = "SELECT pg_try_advisory_lock(-2537430154616479981)::int";
    let mysql =
        "SELECT GET_LOCK('022a6979e6dab7aa5ae4c3e5e45f7e977112a7e63593820dbec1ec738a24f93c', 0)";
    assert_eq!(env.run(env.spell(postgres, mysql)).await, [0]);
}
