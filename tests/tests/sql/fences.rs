//! Fences only rise, whatever happens to the server. And `check_fence` acts on that.

use std::cell::Cell;

use futures_util::future::join_all;
use lock_core::{Fence, Lease, LockError};
use lock_sql::{Error, Isolation, SqlLocker};
use lock_tests::{Kind, child::Child};
use tokio::process::Command;

use crate::env::*;

on!(servers:
    serializable_fence_checks_do_not_deadlock,
    fences_rise_across_a_crash_under_load_without_help_from_the_clock,
    fences_rise_across_the_restore_of_an_older_dump,
    lockers_that_start_never_lower_the_fence,
    a_late_write_is_refused_and_rolled_back,
    a_clients_clock_does_not_lift_the_counter,
);
on!(pgbouncer:
    lockers_that_start_never_lower_the_fence,
    a_late_write_is_refused_and_rolled_back,
    check_fence_admits_the_same_or_a_higher_fence,
    a_clients_clock_does_not_lift_the_counter,
);
on!(all:
    leases_transactions_and_sessions_share_one_order,
    check_fence_admits_the_same_or_a_higher_fence,
    many_check_a_new_resource_at_once,
);

async fn fences_rise_across_a_crash_under_load_without_help_from_the_clock<DB: Db>(env: Env<DB>) {
    // A slow WAL writer cannot save the sequence by luck, and commits are not flushed unless we ask.
    let (mut server, env) = env.private(env.spell(&["wal_writer_delay=10s"], &[])).await;
    env.outrun_the_clock().await;
    if env.is(Kind::Postgres) {
        env.run(&format!(
            "ALTER DATABASE {} SET synchronous_commit = off",
            env.namespace()
        ))
        .await;
    }
    let lockers = [env.locker().await, env.locker().await];
    let (highest, grants) = (Cell::new(Fence::new(FAR_AHEAD).unwrap()), Cell::new(0));
    for _ in 0..3 {
        let load = async |task: usize| {
            while let Ok(fence) = grant(&lockers[task % 2], &format!("name {task}")).await {
                highest.set(highest.get().max(fence));
                grants.set(grants.get() + 1);
            }
        };
        let crash = async {
            eventually(async || grants.get() > 600).await;
            server.kill().await;
        };
        tokio::join!(join_all((0..8).map(load)), crash);
        grants.set(0);
        server.restart().await;
        assert!(grant(&lockers[0], "name 0").await.unwrap() > highest.get());
    }
}

async fn fences_rise_across_the_restore_of_an_older_dump<DB: Db>(env: Env<DB>) {
    let (old, running) = (env.locker().await, env.locker().await);
    grant(&old, "name").await.unwrap();
    let dump = env
        .database()
        .dump()
        .arg(env.spell("--clean", "--opt"))
        .output()
        .await
        .unwrap();
    assert!(dump.status.success());
    let restore = || env.client(&dump.stdout);

    let before = grant(&env.locker().await, "name").await.unwrap();
    restore().await;
    let after = grant(&running, "name").await.unwrap();
    assert!(after > before, "for a locker that stayed connected");
    restore().await;
    assert!(
        grant(&env.locker().await, "name").await.unwrap() > after,
        "for a new one"
    );
}

async fn lockers_that_start_never_lower_the_fence<DB: Db>(env: Env<DB>) {
    env.outrun_the_clock().await;
    let (a, b) = env.pair().await;
    let rise = async {
        let mut last = grant(&a, "name").await.unwrap();
        for locks in [&a, &b].iter().cycle() {
            let fence = grant(locks, "name").await.unwrap();
            assert!(fence > last);
            last = fence;
        }
    };
    let start = async {
        for _ in 0..8 {
            join_all([env.locker(), env.locker(), env.locker()]).await;
        }
    };
    tokio::select! { () = rise => {}, () = start => {} }
}

async fn leases_transactions_and_sessions_share_one_order<DB: Db>(env: Env<DB>) {
    let start = Fence::from_clock();
    let (locks, rival) = env.pair().await;
    let mut fences = vec![start];
    for locks in [&locks, &rival, &locks] {
        fences.push(grant(locks, "name").await.unwrap());
        let rolled_back = locks.with_transaction(async |tx| {
            fences.push(tx.lock("name").await?);
            give_up()
        });
        assert_gave_up(rolled_back.await);
        let session =
            locks.with_session(async |session| Ok::<_, Error>(session.lock("name").await?));
        fences.push(session.await.unwrap());
    }
    assert!(fences.is_sorted_by(|a, b| a < b), "{fences:?}");
    assert!(fences[9].get() < 1 << 53);
}

async fn fenced_write<DB: Db>(
    locks: &SqlLocker<DB>,
    resource: &str,
    fence: Fence,
    n: i64,
) -> Result<(), Error> {
    let write = locks.with_transaction(async |tx| {
        write::<DB>(tx, n).await?;
        tx.check_fence(resource, fence).await?;
        Ok(tx.check_fence(resource, fence).await?)
    });
    write.await
}

async fn a_late_write_is_refused_and_rolled_back<DB: Db>(env: Env<DB>) {
    let (locks, rival) = env.pair().await;
    let stalled = locks.acquire("report").await.unwrap();
    fenced_write(&locks, "report", stalled.fence(), 1)
        .await
        .unwrap();
    env.kill_holder("report").await;
    let next = rival.acquire("report").await.unwrap();
    fenced_write(&rival, "report", next.fence(), 2)
        .await
        .unwrap();

    let late = fenced_write(&locks, "report", stalled.fence(), 3).await;
    let Err(Error::Lock(LockError::StaleFence { fence, highest, .. })) = late else {
        panic!("{late:?}");
    };
    assert_eq!((fence, highest), (stalled.fence(), next.fence()));
    assert_eq!(env.log().await, [1, 2]);
}

async fn check_fence_admits_the_same_or_a_higher_fence<DB: Db>(env: Env<DB>) {
    let (locks, _) = env.pair().await;
    let [low, high] = [1, i64::MAX].map(|fence| Fence::try_from(fence).unwrap());
    let odd = format!("'; DROP TABLE log; --\0{}", "é".repeat(2000));
    fenced_write(&locks, "a", low, 1).await.unwrap();
    fenced_write(&locks, "a", high, 2).await.unwrap();
    fenced_write(&locks, "a", high, 3).await.unwrap();
    assert_code(fenced_write(&locks, "a", low, 4).await, "LOCK_STALE_FENCE");
    fenced_write(&locks, "A", low, 5).await.unwrap();
    fenced_write(&locks, &odd, low, 6).await.unwrap();
    assert_code(fenced_write(&locks, "", low, 7).await, "LOCK_NAME_REJECTED");
    assert_eq!(env.log().await, [1, 2, 3, 5, 6]);

    // Every release must find what an earlier one recorded.
    let id = env.id_of_a();
    assert_eq!(
        env.run(&format!(
            "SELECT fence FROM fenced_lock_resource WHERE id = {id}"
        ))
        .await,
        [i64::MAX]
    );
}

async fn many_check_a_new_resource_at_once<DB: Db>(env: Env<DB>) {
    let locks = env
        .locker_on(&env.pool(env.database.as_ref().map_or(4, |_| 20)))
        .await;
    for round in 0..5 {
        let check = async |client: u64| {
            let check = locks.with_transaction(async |tx| {
                tx.check_fence(&format!("new {round}"), Fence::new(7).unwrap())
                    .await?;
                // Waiters for a new row deadlock in InnoDB when its inserter rolls back.
                if client < 15 { give_up() } else { Ok(()) }
            });
            match check.await {
                outcome if client < 15 => assert_gave_up(outcome),
                outcome => outcome.unwrap(),
            }
        };
        join_all((0..20).map(check)).await;
    }
}

async fn serializable_fence_checks_do_not_deadlock<DB: Db>(env: Env<DB>) {
    let locks = env
        .builder()
        .isolation(Isolation::Serializable)
        .connect()
        .await
        .unwrap();
    let check = async |_| {
        let fence = Fence::new(7).unwrap();
        locks
            .with_transaction(async |tx| Ok::<_, Error>(tx.check_fence("resource", fence).await?))
            .await
    };
    let outcomes = join_all((0..20).map(check)).await;
    assert!(outcomes.iter().any(Result::is_ok));
    // PostgreSQL asks for retries, as that level does.
    for error in outcomes.into_iter().filter_map(Result::err) {
        assert!(error.to_string().contains("could not serialize"), "{error}");
    }
}

async fn a_clients_clock_does_not_lift_the_counter<DB: Db>(env: Env<DB>) {
    let library = env.dir.path().join("fast_clock.so");
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/sql/fast_clock.c");
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-fPIC", source, "-o"]).arg(&library);
    assert!(cc.status().await.unwrap().success());
    let mut fast = Child::spawn(env.worker_command(HOUR).env("LD_PRELOAD", library));
    let mut ask = async |line| fast.ask(line).await.parse::<Fence>().unwrap();

    let in_half_an_hour = Fence::new(Fence::from_clock().get() + 1_800_000_000).unwrap();
    assert!(ask("clock").await > in_half_an_hour);
    let theirs = ask("acquire theirs").await;
    let ours = grant(&env.locker().await, "ours").await.unwrap();
    assert!(theirs.max(ours) < in_half_an_hour);
}
