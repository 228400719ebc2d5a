//! Leases when the connection, the network or the process fails.

use std::{pin::pin, time::Duration};

use futures_util::{FutureExt, future::join_all};
use lock_core::{Fence, Lease, LockError, Loss};
use tokio::time::Instant;

use crate::env::*;

on!(servers:
    everyone_who_wants_one_name_on_a_dead_server_fails_together,
    a_killed_connection_ends_its_leases_and_later_calls_reconnect,
    a_waiter_outlasts_a_cut_connection,
    a_waiter_dropped_at_any_step_of_a_reconnect_leaves_no_lock,
    a_holder_behind_a_silent_network_learns_before_another_gets_in,
    a_stopped_holder_loses_its_lock_and_is_told_when_it_resumes,
    a_server_that_does_not_answer_is_a_failure_and_never_busy,
);
on!(pgbouncer:
    a_waiter_outlasts_a_cut_connection,
    a_holder_behind_a_silent_network_learns_before_another_gets_in,
    a_stopped_holder_loses_its_lock_and_is_told_when_it_resumes,
    a_server_that_does_not_answer_is_a_failure_and_never_busy,
);

#[track_caller]
fn assert_connection_lost(loss: LockError) {
    assert!(
        matches!(
            loss,
            LockError::NotHeld {
                reason: Loss::ConnectionLost,
                ..
            }
        ),
        "{loss}"
    );
}

async fn a_killed_connection_ends_its_leases_and_later_calls_reconnect<DB: Db>(env: Env<DB>) {
    // So long that only seeing the close can end the leases.
    let locks = env.locker_timing_out(3600).await;
    let (a, b) = (
        locks.acquire("a").await.unwrap(),
        locks.acquire("b").await.unwrap(),
    );
    env.kill_holder("a").await;
    assert_connection_lost(a.lost().await);
    assert_connection_lost(b.lost().await);

    let again = locks.acquire("a").await.unwrap();
    assert!(again.fence() > a.fence());
    assert_connection_lost(a.extend().await.unwrap_err());
    assert_connection_lost(a.release().await.unwrap_err());
    drop(a);
    again.extend().await.unwrap();
    assert!(env.holder("a").await.is_some());
}

async fn a_waiter_outlasts_a_cut_connection<DB: Db>(env: Env<DB>) {
    let (proxy, through) = env.proxied().await;
    let (locks, rival) = (through.locker().await, env.locker().await);
    let held = rival.acquire("name").await.unwrap();
    let (lease, ()) = tokio::join!(locks.acquire("name"), async {
        env.someone_waits().await;
        let connections = proxy.connections();
        proxy.cut();
        eventually(async || proxy.connections() > connections).await;
        held.release().await.unwrap();
    });
    assert!(lease.unwrap().fence() > held.fence());
}

async fn a_holder_behind_a_silent_network_learns_before_another_gets_in<DB: Db>(env: Env<DB>) {
    let (proxy, through) = env.proxied().await;
    let locks = through.locker_timing_out(3).await;
    let (rival, lease) = (env.locker().await, locks.acquire("name").await.unwrap());
    proxy.silence();
    let mut lost = pin!(lease.lost());
    assert!(lost.as_mut().now_or_never().is_none());

    let next = rival.acquire("name").await.unwrap();
    assert!(lease.deadliner().unwrap().deadline() < Instant::now());
    assert_connection_lost(lost.now_or_never().expect("the holder already knows"));
    assert!(next.fence() > lease.fence());
    proxy.resume();
    assert_connection_lost(lease.extend().await.unwrap_err());
    assert!(is_held(&locks, "name").await);
}

async fn a_stopped_holder_loses_its_lock_and_is_told_when_it_resumes<DB: Db>(env: Env<DB>) {
    let (rival, mut holder) = (env.locker().await, env.worker(Duration::from_secs(3)));
    let old: Fence = holder.ask("acquire name").await.parse().unwrap();
    holder.stop();
    assert!(is_held(&rival, "name").await);
    let lease = rival.acquire("name").await.unwrap();
    assert!(lease.fence() > old);
    holder.resume();
    assert_eq!(holder.ask("extend").await, "LOCK_NOT_HELD");
    assert_eq!(holder.ask("release").await, "LOCK_NOT_HELD");
    lease.release().await.unwrap();
}

async fn a_server_that_does_not_answer_is_a_failure_and_never_busy<DB: Db>(env: Env<DB>) {
    let (proxy, through) = env.proxied().await;
    let locks = through.locker_timing_out(3).await;
    proxy.silence();
    assert_code(locks.try_acquire("name").await, "LOCK_BACKEND_FAILED");
    let (reconnect, connect) = tokio::join!(locks.acquire("name"), through.builder().connect());
    assert!(assert_code(reconnect, "LOCK_BACKEND_FAILED").contains("unreachable"));
    assert!(assert_code(connect, "LOCK_BACKEND_FAILED").contains("unreachable"));
    proxy.resume();
    assert_freed(&locks, "name").await;
}

async fn everyone_who_wants_one_name_on_a_dead_server_fails_together<DB: Db>(env: Env<DB>) {
    let (proxy, through) = env.proxied().await;
    let locks = through.locker().await;
    proxy.silence();
    proxy.cut();
    let before = proxy.connections();
    let (waits, tried) = tokio::join!(biased; join_all((0..50).map(|_| locks.acquire("name"))), locks.try_acquire("name"));
    assert_code(tried, "LOCK_BACKEND_FAILED");
    for wait in waits {
        assert_code(wait, "LOCK_BACKEND_FAILED");
    }
    assert_eq!(proxy.connections() - before, 1);
}

async fn a_waiter_dropped_at_any_step_of_a_reconnect_leaves_no_lock<DB: Db>(env: Env<DB>) {
    let (proxy, through) = env.proxied().await;
    let (locks, rival) = (through.locker_timing_out(3600).await, env.locker().await);
    for answers in 0.. {
        let held = soon("the next holder", rival.acquire("name"))
            .await
            .unwrap();
        let granted = tokio::select! {
            lease = locks.acquire("name") => Some(lease.unwrap()),
            () = async {
                env.someone_waits().await;
                proxy.silence();
                proxy.cut();
                held.release().await.unwrap();
                proxy.silence_after(answers).await;
            } => None,
        };
        proxy.resume();
        if granted.is_some() {
            return assert!(answers > 1);
        }
        grant(&locks, "another").await.unwrap();
    }
}
