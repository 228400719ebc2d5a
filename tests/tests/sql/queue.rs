//! Waiters are served in order, on a bounded number of connections, and none starves.

use std::{
    cell::{Cell, RefCell},
    time::Duration,
};

use futures_util::future::join_all;
use lock_core::{Lease, LockerExt};
use lock_sql::{Error, SqlLocker};
use lock_tests::child::Child;
use tokio::time::{sleep, timeout};

use crate::env::*;

on!(servers:
    lockers_are_served_in_the_order_of_their_arrival,
    leases_scopes_and_foreign_clients_share_one_queue,
    a_lease_takes_its_turn_among_transactions,
    a_lease_takes_its_turn_while_other_waits_fill_the_connections,
    a_lease_takes_its_turn_with_one_connection,
    waiters_are_served_within_max_connections,
    waiters_are_served_when_the_server_refuses_further_connections,
    a_cancelled_waiter_leaves_the_queue,
    a_cancel_that_races_the_grant_strands_no_lock_and_hits_no_other_wait,
    standbys_and_hot_names_in_four_processes_starve_nobody,
);
on!(pgbouncer:
    lockers_are_served_in_the_order_of_their_arrival,
    a_lease_takes_its_turn_among_transactions,
    a_lease_takes_its_turn_while_other_waits_fill_the_connections,
    a_cancelled_waiter_leaves_the_queue,
    a_cancel_that_races_the_grant_strands_no_lock_and_hits_no_other_wait,
);

#[derive(Clone, Copy)]
enum Waiter {
    Lease,
    Transaction,
    Session,
    Foreign,
}

async fn assert_served_in_order<DB: Db>(env: &Env<DB>, waiters: [Waiter; 8]) {
    let held = env.locker().await.acquire("name").await.unwrap();
    let (served, key) = (RefCell::new(Vec::new()), env.key("name"));
    let (arrive, turn) = tokio::sync::watch::channel(0);
    let wait = async |(n, waiter)| {
        let (locks, note) = (env.locker().await, || served.borrow_mut().push(n));
        turn.clone().wait_for(|turn| *turn > n).await.unwrap();
        match waiter {
            Waiter::Lease => Ok(locks.acquire("name").await.map(|_lease| note())?),
            Waiter::Transaction => {
                locks
                    .with_transaction(async |tx| Ok(tx.lock("name").await.map(|_| note())?))
                    .await
            }
            Waiter::Session => {
                locks
                    .with_session(async |it| Ok(it.lock("name").await.map(|_| note())?))
                    .await
            }
            Waiter::Foreign => {
                let postgres = format!("SELECT 1 FROM pg_advisory_lock({key})");
                let lock = env.spell(postgres, format!("SELECT GET_LOCK({key}, 600)"));
                run::<DB>(&mut env.connection().await, lock)
                    .await
                    .map(|_| note())
            }
        }
    };
    // Over three seconds in all, so that a wait that starts afresh now and then loses its place.
    let (outcomes, ()) = tokio::join!(join_all(waiters.into_iter().enumerate().map(wait)), async {
        for n in 1..=8 {
            arrive.send(n).unwrap();
            tokio::join!(env.queued(n), sleep(Duration::from_millis(400)));
        }
        held.release().await.unwrap();
    });
    outcomes.into_iter().for_each(Result::<(), Error>::unwrap);
    assert_eq!(served.take(), Vec::from_iter(0..8));
}

async fn lockers_are_served_in_the_order_of_their_arrival<DB: Db>(env: Env<DB>) {
    assert_served_in_order(&env, [Waiter::Lease; 8]).await;
}

async fn leases_scopes_and_foreign_clients_share_one_queue<DB: Db>(env: Env<DB>) {
    let kinds = [
        Waiter::Transaction,
        Waiter::Lease,
        Waiter::Session,
        Waiter::Foreign,
    ];
    assert_served_in_order(&env, std::array::from_fn(|n| kinds[n % 4])).await;
}

/// Three transactions loop on a name, and each keeps it until another is queued: it is never free.
async fn assert_takes_its_turn<DB: Db>(env: &Env<DB>, locks: &SqlLocker<DB>) {
    let hogs = env.locker().await;
    let hog = async |_| {
        loop {
            let transaction = hogs.with_transaction(async |tx| {
                tx.lock("hot").await?;
                tokio::join!(env.queued(2), sleep(Duration::from_millis(20)));
                Ok::<_, Error>(())
            });
            transaction.await.unwrap();
        }
    };
    let turns = async {
        for _ in 0..2 {
            env.queued(2).await;
            soon("the lease", grant(locks, "hot")).await.unwrap();
        }
    };
    tokio::select! { _ = join_all((0..3).map(hog)) => {}, () = turns => {} }
}

async fn a_lease_takes_its_turn_among_transactions<DB: Db>(env: Env<DB>) {
    assert_takes_its_turn(&env, &env.locker().await).await;
}

async fn a_lease_takes_its_turn_while_other_waits_fill_the_connections<DB: Db>(env: Env<DB>) {
    let (locks, rival) = env.pair().await;
    let names = ["a", "b", "c", "d", "e", "f"];
    let _held = rival.acquire_all(names).await.unwrap();
    tokio::select! {
        biased;
        outcomes = join_all(names.map(|name| locks.acquire(name))) => panic!("{outcomes:?}"),
        () = assert_takes_its_turn(&env, &locks) => {}
    }
}

async fn a_lease_takes_its_turn_with_one_connection<DB: Db>(env: Env<DB>) {
    let locks = env.builder().max_connections(1).connect().await.unwrap();
    assert_takes_its_turn(&env, &locks).await;
}

/// Ten waits, beside a lease that they must not hold up.
async fn assert_waiters_are_served<DB: Db>(locks: &SqlLocker<DB>, rival: &SqlLocker<DB>) {
    let names = Vec::from_iter((0..10).map(|n| format!("name {n}")));
    let (held, mine) = (
        rival.acquire_all(&names).await.unwrap(),
        locks.acquire("mine").await.unwrap(),
    );
    let (fences, ()) = tokio::join!(
        join_all(names.iter().map(|name| grant(locks, name))),
        async {
            sleep(Duration::from_millis(500)).await;
            soon("a free name", grant(locks, "free")).await.unwrap();
            soon("a release", mine.release()).await.unwrap();
            held.release().await.unwrap();
        }
    );
    for fence in fences {
        assert!(fence.unwrap() > mine.fence());
    }
}

async fn waiters_are_served_within_max_connections<DB: Db>(env: Env<DB>) {
    let rival = env.locker().await;
    for limit in [1, 2] {
        eventually(async || env.connections().await == 1).await;
        let locks = env
            .builder()
            .max_connections(limit)
            .connect()
            .await
            .unwrap();
        let most = env
            .most_connections(assert_waiters_are_served(&locks, &rival))
            .await;
        assert!(most <= 1 + limit as usize, "{most} with a limit of {limit}");
    }
}

async fn waiters_are_served_when_the_server_refuses_further_connections<DB: Db>(env: Env<DB>) {
    let (rival, limited, role) = (env.locker().await, env.role().await, env.namespace());
    for limit in [1, 2] {
        let postgres = format!(
            "ALTER ROLE {role} CONNECTION LIMIT {limit}; GRANT ALL ON ALL TABLES IN SCHEMA public TO {role};
            GRANT ALL ON ALL SEQUENCES IN SCHEMA public TO {role}"
        );
        let mysql = format!(
            "ALTER USER {role}@'127.0.0.1' WITH MAX_USER_CONNECTIONS {limit}; GRANT ALL ON * TO {role}@'127.0.0.1'"
        );
        env.run(&env.spell(postgres, mysql)).await;
        eventually(async || env.connections().await == 1).await;
        assert_waiters_are_served(&limited.locker().await, &rival).await;
    }
}

async fn a_cancelled_waiter_leaves_the_queue<DB: Db>(env: Env<DB>) {
    let (locks, rival) = env.pair().await;
    let (held, mine) = (
        rival.acquire("name").await.unwrap(),
        locks.acquire("mine").await.unwrap(),
    );
    tokio::select! { outcome = locks.acquire("name") => panic!("{outcome:?}"), () = env.someone_waits() => {} }
    eventually(async || env.waiters().await == 0).await;
    held.release().await.unwrap();
    assert!(!is_held(&rival, "name").await);
    mine.release().await.unwrap();
}

async fn a_cancel_that_races_the_grant_strands_no_lock_and_hits_no_other_wait<DB: Db>(
    env: Env<DB>,
) {
    let (locks, rival) = env.pair().await;
    let (mine, granted, cancelled) = (
        locks.acquire("mine").await.unwrap(),
        Cell::new(0),
        Cell::new(0),
    );
    let race = async |lane: u64| {
        let (name, mut random) = (format!("name {lane}"), fastrand::Rng::with_seed(lane));
        // The cancel comes later after a miss and sooner after a grant, and so closes in on the race.
        let mut patience = Duration::from_millis(3);
        for _ in 0..700 {
            let held = soon("the next holder", rival.acquire(&name)).await.unwrap();
            let hold = sleep(Duration::from_millis(random.u64(0..3)));
            let (outcome, released) =
                tokio::join!(timeout(patience, locks.acquire(&name)), async {
                    hold.await;
                    held.release().await
                });
            released.unwrap();
            if let Ok(lease) = outcome {
                let lease = lease.unwrap();
                assert!(lease.fence() > held.fence());
                lease.release().await.unwrap();
                granted.update(|n| n + 1);
                patience = patience * 4 / 5;
            } else {
                cancelled.update(|n| n + 1);
                patience = patience * 5 / 4 + Duration::from_micros(50);
            }
        }
        assert_freed(&rival, &name).await;
    };
    join_all((0..3).map(race)).await;
    assert!(
        granted.get().min(cancelled.get()) > 200,
        "{granted:?} and {cancelled:?}"
    );
    mine.release().await.unwrap();
}

async fn standbys_and_hot_names_in_four_processes_starve_nobody<DB: Db>(env: Env<DB>) {
    async fn tell_all(workers: &mut [Child], line: impl Fn(usize) -> String) {
        for (n, worker) in workers.iter_mut().enumerate() {
            worker.send(&line(n)).await;
        }
        for worker in workers {
            assert_eq!(worker.recv().await, "ok");
        }
    }

    let leader = env.locker().await;
    let led = leader
        .acquire_all((0..100).map(|n| format!("standby {n}")))
        .await
        .unwrap();
    let mut workers = [(); 4].map(|()| env.worker(HOUR));
    let most = env.most_connections(async {
        tell_all(&mut workers, |n| {
            format!("stand-by {} {}", 25 * n, 25 * (n + 1))
        })
        .await;
        tell_all(&mut workers, |_| "compete 200".into()).await;
        led.release().await.unwrap();
        tell_all(&mut workers, |_| "take-over".into()).await;
        tell_all(&mut workers, |_| "rest".into()).await;
    });
    let most = most.await;
    assert!(most <= 1 + 4 * 4, "{most} connections");
}
