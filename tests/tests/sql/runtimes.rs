//! A locker's connections depend on none of its callers' runtimes.

use std::time::Duration;

use lock_core::Lease;
use lock_sql::{SqlLease, SqlLocker};
use tokio::{
    runtime::{Builder, Runtime},
    task::block_in_place,
    time::{pause, sleep},
};

use crate::env::*;

on!(all:
    a_lease_dropped_while_its_runtime_is_idle_is_freed,
    a_locker_serves_a_second_runtime_while_the_first_is_idle,
    a_locker_and_its_leases_outlast_their_runtime,
    a_paused_clock_ends_no_lease,
);
on!(servers:
    a_holder_that_blocks_its_thread_keeps_every_lease,
    the_thread_and_the_connections_end_with_the_last_locker,
);
on!(pgbouncer:
    a_lease_dropped_while_its_runtime_is_idle_is_freed,
    a_holder_that_blocks_its_thread_keeps_every_lease,
);

/// A runtime with no thread, which runs only inside [`Self::run`].
struct Idle(Option<Runtime>);

impl Idle {
    /// With a locker and a lease on `name` that were made on it.
    fn holding<DB: Db>(env: &Env<DB>) -> (Self, SqlLocker<DB>, SqlLease) {
        let runtime = Self(Some(
            Builder::new_current_thread().enable_all().build().unwrap(),
        ));
        let locks = runtime.run(env.locker_timing_out(3));
        let lease = runtime.run(locks.acquire("name")).unwrap();
        (runtime, locks, lease)
    }

    fn run<T>(&self, future: impl Future<Output = T>) -> T {
        block_in_place(|| self.0.as_ref().unwrap().block_on(future))
    }
}

impl Drop for Idle {
    fn drop(&mut self) {
        block_in_place(|| drop(self.0.take()));
    }
}

async fn a_lease_dropped_while_its_runtime_is_idle_is_freed<DB: Db>(env: Env<DB>) {
    let (runtime, ..) = Idle::holding(&env);
    // So that the server's timeout cannot do the work.
    let locks = runtime.run(env.locker_timing_out(3600));
    drop(runtime.run(locks.acquire("dropped")).unwrap());
    soon("the next holder", grant(&env.locker().await, "dropped"))
        .await
        .unwrap();
}

async fn assert_serves<DB: Db>(env: &Env<DB>, locks: &SqlLocker<DB>, lease: SqlLease) {
    assert!(is_held(&env.locker().await, "name").await);
    soon("an extend", lease.extend()).await.unwrap();
    soon("an acquire", grant(locks, "other")).await.unwrap();
    soon("a release", lease.release()).await.unwrap();
}

async fn a_locker_serves_a_second_runtime_while_the_first_is_idle<DB: Db>(env: Env<DB>) {
    let (_runtime, locks, lease) = Idle::holding(&env);
    assert_serves(&env, &locks, lease).await;
}

async fn a_locker_and_its_leases_outlast_their_runtime<DB: Db>(env: Env<DB>) {
    let (runtime, locks, lease) = Idle::holding(&env);
    drop(runtime);
    assert_serves(&env, &locks, lease).await;
}

async fn a_paused_clock_ends_no_lease<DB: Db>(env: Env<DB>) {
    let (runtime, locks, lease) = Idle::holding(&env);
    runtime.run(async {
        pause();
        sleep(HOUR).await;
    });
    assert_serves(&env, &locks, lease).await;
}

async fn a_holder_that_blocks_its_thread_keeps_every_lease<DB: Db>(env: Env<DB>) {
    let (runtime, locks, lease) = Idle::holding(&env);
    runtime.run(async {
        let second = locks.acquire("second").await.unwrap();
        std::thread::sleep(Duration::from_secs(4));
        assert_serves(&env, &locks, lease).await;
        second.release().await.unwrap();
    });
}

async fn the_thread_and_the_connections_end_with_the_last_locker<DB: Db>(env: Env<DB>) {
    // The worker has its main thread, and one that reads its input.
    const OWN: usize = 2;
    let mut worker = env.worker(HOUR);
    worker.ask("acquire name").await;
    assert!(process_status(&worker, "Threads") > OWN);
    worker.send("drop").await;
    eventually(async || process_status(&worker, "Threads") == OWN && env.connections().await == 0)
        .await;
}
