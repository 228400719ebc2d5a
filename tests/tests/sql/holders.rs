//! Seeing who holds a name: other processes, scopes and foreign clients.

use lock_core::{Holder, Inspect, Lease, Mode, SharedLocker};
use lock_sql::{Error, PgLocker, SqlLocker};
use lock_tests::Kind;
use sqlx::{Postgres, Sqlite};

use crate::env::*;

on!(all: a_scope_is_seen_although_it_has_the_pools_last_connection, a_closed_locker_cannot_tell);
mod servers {
    use super::*;
    on!(servers: another_process_is_named_and_can_be_stopped, a_foreign_client_is_seen,
    a_role_with_few_rights_still_gets_the_connection, a_silent_server_is_an_error);
}
on!(postgres: other_databases_and_namespaces_are_not_seen, each_reader_and_own_transaction_is_seen,
    the_pools_application_name_is_the_program, a_role_that_may_not_see_the_locks_gets_an_error);
on!(pgbouncer: another_process_is_named_and_can_be_stopped, each_reader_and_own_transaction_is_seen,
    a_scope_is_seen_although_it_has_the_pools_last_connection, a_silent_server_is_an_error,
    the_pools_application_name_is_the_program);
on!(sqlite: another_process_is_named_by_its_lock_file);

async fn the_holder<DB: Db>(locks: &SqlLocker<DB>, name: &str) -> Holder {
    let holders = soon("holders", locks.holders(name)).await.unwrap();
    let [holder] = holders.try_into().unwrap();
    holder
}

async fn connection<DB: Db>(env: &Env<DB>, name: &str) -> Option<u64> {
    Some(env.holder(name).await.expect("a holder") as u64)
}

async fn a_scope_is_seen_although_it_has_the_pools_last_connection<DB: Db>(env: Env<DB>) {
    let locks = env.locker_on(&env.pool(1)).await;
    let transaction = locks.with_transaction(async |tx| {
        let fence = tx.lock("name").await?;
        assert_eq!(the_holder(&locks, "name").await.mode, Mode::Exclusive);
        let listed: Vec<_> = locks.snapshot().iter().map(|it| it.fence).collect();
        let on_sqlite = env.database.is_none().then_some(Some(fence));
        assert_eq!(listed, on_sqlite.as_slice());
        Ok::<_, Error>(())
    });
    transaction.await.unwrap();
    assert_eq!(locks.snapshot(), []);
}

async fn a_closed_locker_cannot_tell<DB: Db>(env: Env<DB>) {
    let locks = env.locker().await;
    let _lease = locks.acquire("name").await.unwrap();
    locks.close().await;
    let message = assert_code(locks.holders("name").await, "LOCK_BACKEND_FAILED");
    assert!(message.contains("closed"), "{message}");
    assert_eq!(locks.snapshot(), []);
}

async fn another_process_is_named_and_can_be_stopped<DB: Db>(env: Env<DB>) {
    let (locks, mut worker) = (env.locker().await, env.worker(HOUR));
    worker.ask("acquire name").await;
    let holder = the_holder(&locks, "name").await;
    assert_eq!(holder.connection, connection(&env, "name").await);
    assert_eq!(holder.user.as_deref(), Some(env.spell("postgres", "root")));
    assert_eq!(holder.fence, None);
    let host = holder.host.unwrap();
    if env.is(Kind::Postgres) {
        let ours = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
        assert!(ours.starts_with(&host), "{host}");
        assert_eq!(holder.program.as_deref(), Some("sql-worker"));
        assert_eq!(holder.pid, Some(worker.id()));
    } else {
        assert!(host.contains(':'), "{host}");
    }

    let page = include_str!("../../../docs/operations.md");
    let stop = documented(page, env.spell("-- PostgreSQL", "-- MySQL"));
    let stop = stop.replace("5120", &holder.connection.unwrap().to_string());
    env.direct().client(stop.as_bytes()).await;
    eventually(async || locks.holders("name").await.unwrap().is_empty()).await;
}

async fn another_process_is_named_by_its_lock_file(env: Env<Sqlite>) {
    let (locks, mut worker) = (env.locker().await, env.worker(HOUR));
    worker.ask("acquire name").await;
    let holder = the_holder(&locks, "name").await;
    assert_eq!(holder.program.as_deref(), Some("sql-worker"));
    assert_eq!(holder.pid, Some(worker.id()));
}

async fn a_foreign_client_is_seen<DB: Db>(env: Env<DB>) {
    let (locks, mut client) = (env.locker().await, env.connection().await);
    // On PostgreSQL, the key of one is negative.
    for name in ["a", "b", "c"] {
        let key = env.key(name);
        let postgres = format!("SELECT pg_try_advisory_lock({key})::int");
        let take = env.spell(postgres, format!("SELECT GET_LOCK({key}, 0)"));
        assert_eq!(run::<DB>(&mut client, take).await.unwrap(), [1]);
        let holder = the_holder(&locks, name).await;
        assert_eq!(holder.connection, connection(&env, name).await);
        assert!(holder.host.is_some() && holder.pid.is_none(), "{holder}");
    }
}

/// A locker of a new role, with only the rights that the docs list.
async fn restricted<DB: Db>(env: &Env<DB>) -> SqlLocker<DB> {
    drop(env.locker().await);
    let (role, name) = (env.role().await, env.namespace());
    let page = include_str!("../../../docs/sql.md");
    let sql = documented(page, env.spell("-- PostgreSQL\n", "-- MySQL, MariaDB. In"));
    let to = env.spell(format!("TO {name}"), format!("TO {name}@'127.0.0.1'"));
    env.client(sql.replace("TO app", &to).as_bytes()).await;
    role.locker().await
}

async fn a_role_with_few_rights_still_gets_the_connection<DB: Db>(env: Env<DB>) {
    let locks = restricted(&env).await;
    let _lease = env.locker().await.acquire("name").await.unwrap();
    let holder = the_holder(&locks, "name").await;
    assert_eq!(holder.connection, connection(&env, "name").await);
    assert_eq!(holder.pid, env.spell(Some(std::process::id()), None));
    if env.is(Kind::Postgres) {
        env.run("REVOKE ALL ON pg_stat_activity FROM PUBLIC").await;
        let bare = the_holder(&locks, "name").await;
        assert_eq!((bare.connection, bare.pid), (holder.connection, None));
    }
}

async fn a_role_that_may_not_see_the_locks_gets_an_error(env: Env<Postgres>) {
    let locks = restricted(&env).await;
    let lease = locks.acquire("name").await.unwrap();
    env.run("REVOKE ALL ON pg_locks FROM PUBLIC").await;
    let message = assert_code(locks.holders("name").await, "LOCK_BACKEND_FAILED");
    assert!(message.contains("pg_locks"), "{message}");
    lease.release().await.unwrap();
}

async fn a_silent_server_is_an_error<DB: Db>(env: Env<DB>) {
    let (proxy, through) = env.proxied().await;
    let locks = through.locker_timing_out(HOUR.as_secs()).await;
    proxy.silence();
    let outcome = soon("holders", locks.holders("name")).await;
    assert_code(outcome, "LOCK_BACKEND_FAILED");
}

async fn other_databases_and_namespaces_are_not_seen(env: Env<Postgres>) {
    let elsewhere = Env::<Postgres>::new(Some(Kind::Postgres)).await;
    let _lease = elsewhere.locker().await.acquire("name").await.unwrap();
    // Nor is the pair of integers that has the same bits.
    let (mut client, key) = (env.connection().await, env.key("name"));
    let bits = format!("('{key}'::int8 >> 32)::int4, ('{key}'::int8 << 32 >> 32)::int4");
    let take = format!("SELECT pg_try_advisory_lock({bits})::int");
    assert_eq!(run::<Postgres>(&mut client, take).await.unwrap(), [1]);
    let other = PgLocker::builder(env.pool(1)).namespace("other").connect();
    let _other = other.await.unwrap().acquire("name").await.unwrap();
    assert_eq!(env.locker().await.holders("name").await.unwrap(), []);
}

async fn each_reader_and_own_transaction_is_seen(env: Env<Postgres>) {
    let (locks, pool) = (env.locker().await, env.pool(1));
    let mut tx = pool.begin().await.unwrap();
    locks.lock_in(&mut tx, "own").await.unwrap();
    let holder = the_holder(&locks, "own").await;
    assert_eq!(holder.connection, connection(&env, "own").await);
    tx.commit().await.unwrap();
    assert_eq!(locks.holders("own").await.unwrap(), []);

    let _reader = locks.acquire_shared("name").await.unwrap();
    let transaction = locks.with_transaction(async |tx| {
        tx.lock_shared("name").await?;
        let [a, b] = locks.holders("name").await?.try_into().unwrap();
        assert_eq!([a.mode, b.mode], [Mode::Shared; 2]);
        assert_ne!(a.connection, b.connection);
        Ok::<_, Error>(())
    });
    transaction.await.unwrap();
}

async fn the_pools_application_name_is_the_program(env: Env<Postgres>) {
    let options: sqlx::postgres::PgConnectOptions = env.url.parse().unwrap();
    let options = options.application_name(r"it's [1]@\é");
    let locks = env.locker_on(&sqlx::Pool::connect_lazy_with(options)).await;
    let _lease = locks.acquire("name").await.unwrap();
    let holder = the_holder(&env.locker().await, "name").await;
    assert_eq!(holder.program.as_deref(), Some(r"it's [1]@\?"));
    assert_eq!(holder.pid, Some(std::process::id()));
}
