//! Servers, roles and sessions whose settings are not the defaults.

use std::{pin::pin, time::Duration};

use futures_util::future::join_all;
use lock_core::Lease;
use lock_sql::Error;
use lock_tests::{Kind, Server};
use sqlx::{MySql, Postgres, pool::PoolOptions};
use tokio::time::sleep;

use crate::{env::*, own_transactions::grant_in_own_transaction};

on!(servers: leases_depend_on_no_default_of_the_session);
on!(pgbouncer: a_lease_outlasts_the_servers_limit_on_idle_transactions);
mod replication {
    use super::*;
    on!(postgres: an_absent_synchronous_standby_holds_up_only_roles_that_wait_for_it);
    on!(mysql: a_statement_log_allows_writes_and_shows_a_holder_no_old_snapshot);
}
mod snapshots {
    use super::*;
    on!(mariadb: snapshot_isolation_fails_no_grant);
}

const POSTGRES: &[&str] = &[
    "statement_timeout = 1000",
    "lock_timeout = 1",
    "default_transaction_isolation = serializable",
    "default_transaction_isolation = 'repeatable read'",
    "search_path = ''",
    "standard_conforming_strings = off",
    "bytea_output = escape",
    "array_nulls = off",
    "transform_null_equals = on",
    "quote_all_identifiers = on",
    "TimeZone = 'Pacific/Kiritimati'",
    "DateStyle = German",
];
const BOTH_MYSQLS: &[&str] = &[
    "autocommit = 0",
    "completion_type = 'CHAIN'",
    "completion_type = 'RELEASE'",
    "SESSION TRANSACTION ISOLATION LEVEL SERIALIZABLE",
    "sql_mode = 'ANSI,NO_BACKSLASH_ESCAPES,TRADITIONAL'",
    "sql_select_limit = 0",
    "sql_safe_updates = 1",
    "max_join_size = 1",
    "lock_wait_timeout = 1",
    "default_storage_engine = MEMORY",
    "character_set_connection = utf16",
    "character_set_results = utf16",
    "time_zone = '+13:00'",
    "timestamp = 2000000000",
];
const MARIADB: &[&str] = &[
    "sql_mode = 'EMPTY_STRING_IS_NULL'",
    "sql_mode = 'ORACLE'",
    "max_statement_time = 1",
];
const MYSQL: &[&str] = &["max_execution_time = 1000"];

async fn leases_depend_on_no_default_of_the_session<DB: Db>(env: Env<DB>) {
    let kind = env.database().kind();
    let settings = match kind {
        Kind::Postgres => POSTGRES.to_vec(),
        Kind::MariaDb => [BOTH_MYSQLS, MARIADB].concat(),
        Kind::MySql => [BOTH_MYSQLS, MYSQL].concat(),
    };
    let try_with = async |setting: &'static str| {
        // A new database, so that the objects are made under the setting. The namespace is the
        // empty one, so the name keeps this case apart.
        let env = Env::<DB>::new(Some(kind)).await;
        let name = format!("{} é\\'", env.namespace());
        let options = PoolOptions::<DB>::new().after_connect(move |conn, _| {
            Box::pin(async move { DB::run(conn, format!("SET {setting}")).await.map(drop) })
        });
        let locks = DB::builder(options.connect_lazy(&env.url)?, "")
            .connect()
            .await?;
        let rival = DB::builder(env.pool(1), "").connect().await?;
        let first = locks.acquire(&name).await?;
        let excludes = is_held(&rival, &name).await;
        first.release().await?;
        let held = rival.acquire(&name).await?;
        let (waited, released) = tokio::join!(grant(&locks, &name), async {
            sleep(Duration::from_millis(1500)).await;
            held.release().await
        });
        let fences = [
            first.fence(),
            held.fence(),
            waited?,
            grant(&rival, &name).await?,
        ];
        released?;
        let by_the_clock = fences[3]
            .get()
            .abs_diff(lock_core::Fence::from_clock().get())
            < 600_000_000;
        Ok::<_, Error>(excludes && fences.is_sorted_by(|a, b| a < b) && by_the_clock)
    };
    let outcomes = join_all(
        settings
            .iter()
            .map(|setting| soon(setting, try_with(setting))),
    )
    .await;
    let failures = settings
        .iter()
        .zip(outcomes)
        .filter(|(_, outcome)| !matches!(outcome, Ok(true)));
    let failures = Vec::from_iter(failures.map(|failure| format!("{failure:?}")));
    assert!(failures.is_empty(), "{failures:#?}");
}

async fn a_lease_outlasts_the_servers_limit_on_idle_transactions(env: Env<Postgres>) {
    let limit = format!(
        "ALTER DATABASE {} SET idle_in_transaction_session_timeout = 100",
        env.namespace()
    );
    env.direct().run(&limit).await;
    let lease = env.locker().await.acquire("name").await.unwrap();
    sleep(Duration::from_secs(1)).await;
    lease.release().await.unwrap();
}

async fn an_absent_synchronous_standby_holds_up_only_roles_that_wait_for_it(env: Env<Postgres>) {
    let (_server, env) = env.private(&[]).await;
    let (as_role, role) = (env.role().await, env.namespace());
    env.run(&format!(
        "ALTER ROLE {role} SET synchronous_commit = local; GRANT ALL ON SCHEMA public TO {role}"
    ))
    .await;
    env.reconfigure("synchronous_standby_names", "away").await;
    // Commits wait only once the checkpointer has read the setting too.
    env.run("CHECKPOINT").await;

    let locks = soon("connect", as_role.locker()).await;
    soon("a lease", grant(&locks, "name")).await.unwrap();
    soon("a scope", grant_in_transaction(&locks, "name"))
        .await
        .unwrap();

    drop(locks);

    // A failover could take this role's fence back, if it were given before the standby had it.
    as_role.outrun_the_clock().await;
    let mut careful = pin!(async { grant(&env.locker().await, "name").await });
    let held_up = "SELECT pid FROM pg_stat_activity WHERE wait_event = 'SyncRep'";
    tokio::select! {
        outcome = &mut careful => panic!("{outcome:?}"),
        () = eventually(async || !env.run(held_up).await.is_empty()) => {}
    }
    env.reconfigure("synchronous_standby_names", "").await;
    careful.await.unwrap();
}

async fn a_statement_log_allows_writes_and_shows_a_holder_no_old_snapshot(env: Env<MySql>) {
    let (_server, env) = env
        .private(&["log_bin=binlog", "server_id=1", "binlog_format=STATEMENT"])
        .await;
    let (locks, rival) = env.pair().await;
    let append = async |_| {
        let transaction = locks.with_transaction(async |tx| {
            let fence = tx.lock("name").await?;
            let rows = run::<MySql>(tx, "SELECT count(*) FROM log").await?[0];
            tx.check_fence("name", fence).await?;
            write::<MySql>(tx, rows).await
        });
        transaction.await.unwrap();
    };
    join_all((0..20).map(append)).await;
    assert_eq!(env.log().await, Vec::from_iter(0..20));

    // A read before the wait is what takes a snapshot.
    env.run("CREATE TABLE other (n INT)").await;
    let held = rival.acquire("name").await.unwrap();
    let reader = locks.with_transaction(async |tx| {
        run::<MySql>(tx, "SELECT n FROM other").await?;
        let (granted, ()) = tokio::join!(tx.lock("name"), async {
            env.run("INSERT INTO log VALUES (20)").await;
            held.release().await.unwrap();
        });
        granted?;
        let rows = run::<MySql>(tx, "SELECT count(*) FROM log").await?[0];
        write::<MySql>(tx, rows).await
    });
    reader.await.unwrap();
    assert_eq!(env.log().await, Vec::from_iter(0..22));
}

async fn snapshot_isolation_fails_no_grant(env: Env<MySql>) {
    let (_server, env) = env
        .private(&[
            "innodb_snapshot_isolation=ON",
            "transaction_isolation=SERIALIZABLE",
        ])
        .await;
    let take = async |task: usize| {
        let (locks, name) = (env.locker().await, format!("name {}", task / 2));
        for _ in 0..100 {
            grant(&locks, &name).await.unwrap();
            grant_in_transaction(&locks, &name).await.unwrap();
        }
    };
    join_all((0..8).map(take)).await;

    // Lockers race to make the tables, and the first already draws while the last is at it.
    for _ in 0..20 {
        env.run("DROP TABLE fenced_lock_state").await;
        join_all((0..8).map(|_| env.locker())).await;
    }
}

async fn limiting_transactions() -> (Server, Env<Postgres>) {
    let server = Server::postgres18(&[]).await;
    let env = Env::at(Some(server.database().await));
    env.run(&format!(
        "ALTER DATABASE {} SET transaction_timeout = '2s'",
        env.namespace()
    ))
    .await;
    (server, env)
}

#[tokio::test]
#[ignore = "needs PostgreSQL 18"]
async fn transaction_timeout_ends_only_the_waits_in_a_users_transaction_on_postgres18() {
    let (_server, env) = limiting_transactions().await;
    let (locks, rival) = env.pair().await;
    let held = rival.acquire("name").await.unwrap();
    let (lease, session, ()) = tokio::join!(
        grant(&locks, "name"),
        grant_in_session(&locks, "name"),
        async {
            assert!(
                soon("the wait", grant_in_own_transaction(&env, &locks, "name"))
                    .await
                    .is_err()
            );
            sleep(Duration::from_secs(1)).await;
            held.release().await.unwrap();
        }
    );
    assert!(lease.unwrap().min(session.unwrap()) > held.fence());
}

#[tokio::test]
#[ignore = "needs PostgreSQL 18 and PgBouncer"]
async fn transaction_timeout_ends_no_lease_or_wait_through_pgbouncer_on_postgres18() {
    let (_server, env) = limiting_transactions().await;
    let env = env.pooled(&[]).await;
    let (locks, rival) = env.pair().await;
    let held = rival.acquire("name").await.unwrap();
    let (fence, ()) = tokio::join!(grant(&locks, "name"), async {
        sleep(Duration::from_secs(3)).await;
        held.release().await.unwrap();
    });
    assert!(fence.unwrap() > held.fence());
}
