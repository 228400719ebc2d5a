//! What `connect` creates, and what it refuses.

use std::{net::TcpListener, time::Duration};

use futures_util::future::join_all;
use lock_core::{Fence, Lease, LockerExt};
use lock_sql::{Error, MySqlLocker, PgLocker};
use lock_tests::{Kind, Server, sql::pool};
use sqlx::{MySql, Postgres};
use tokio::time::timeout;

use crate::env::*;

on!(servers:
    a_look_without_a_locker_creates_nothing_and_needs_no_rights,
    a_role_without_rights_is_told_what_to_run_and_then_works,
    a_server_that_turns_read_only_ends_its_leases_and_is_refused,
    objects_that_could_repeat_a_fence_are_refused,
    an_unreachable_server_is_a_failure_that_shows_no_password,
    the_objects_of_format_1_still_serve,
);
on!(pgbouncer: twelve_lockers_start_at_once, the_objects_of_format_1_still_serve);
on!(all: twelve_lockers_start_at_once, bad_settings_are_refused, a_newer_format_is_refused);

async fn twelve_lockers_start_at_once<DB: Db>(env: Env<DB>) {
    let lockers = join_all((0..12).map(|_| env.locker())).await;
    let leases = join_all(lockers.iter().map(|locks| locks.try_acquire("name"))).await;
    assert_eq!(
        leases
            .iter()
            .filter(|won| won.as_ref().unwrap().is_some())
            .count(),
        1
    );
}

async fn bad_settings_are_refused<DB: Db>(env: Env<DB>) {
    for timeout in [Duration::ZERO, Duration::MAX] {
        let message = assert_refused(
            env.builder().session_timeout(timeout).connect().await,
            "session_timeout",
        );
        assert!(message.contains(&format!("{timeout:?}")));
    }
    assert_refused(env.builder().max_held(0).connect().await, "max_held");
    assert_refused(
        env.builder().max_connections(0).connect().await,
        "max_connections",
    );
    let longest = env
        .builder()
        .session_timeout(Duration::from_secs(24 * 86_400));
    assert_freed(
        &longest
            .max_held(usize::MAX)
            .max_connections(u32::MAX)
            .connect()
            .await
            .unwrap(),
        "name",
    )
    .await;
}

async fn a_newer_format_is_refused<DB: Db>(env: Env<DB>) {
    drop(env.locker().await);
    env.run("UPDATE fenced_lock_state SET format = 2").await;
    assert_refused(env.builder().connect().await, "format 2");
}

/// The objects as released, spelled out so that no edit of the schema can change them.
async fn the_objects_of_format_1_still_serve<DB: Db>(env: Env<DB>) {
    let postgres = "CREATE SEQUENCE fenced_lock_fence;
        CREATE TABLE fenced_lock_resource (id bytea PRIMARY KEY, fence bigint NOT NULL);
        CREATE TABLE fenced_lock_state (id int PRIMARY KEY, format bigint NOT NULL, ceiling bigint NOT NULL);";
    let mysql = "CREATE TABLE fenced_lock_resource (id BINARY(32) PRIMARY KEY, fence BIGINT NOT NULL);
        CREATE TABLE fenced_lock_state (id INT PRIMARY KEY, format BIGINT NOT NULL, fence BIGINT NOT NULL);";
    env.run(env.spell(postgres, mysql)).await;
    env.run("INSERT INTO fenced_lock_state VALUES (1, 1, 5000000000000000)")
        .await;
    let lease = env.locker().await.acquire("name").await.unwrap();
    assert!((1..10).contains(&(lease.fence().get() - 5_000_000_000_000_000)));
}

async fn a_role_without_rights_is_told_what_to_run_and_then_works<DB: Db>(env: Env<DB>) {
    let (role, as_role) = (env.namespace(), env.role().await);
    let mysql = format!("CREATE TABLE log (n int); GRANT SELECT ON log TO {role}@'127.0.0.1'");
    env.run(env.spell("REVOKE CREATE ON SCHEMA public FROM PUBLIC", &mysql))
        .await;
    let connect = || as_role.builder().connect();
    let message = assert_refused(connect().await, "CREATE TABLE");
    drop(env.locker().await);
    assert_refused(connect().await, "GRANT");

    let script = message.split_once("run:").unwrap().1;
    for line in script.lines().filter(|line| !line.starts_with("GRANT")) {
        assert!(
            include_str!("../../../docs/sql.md").contains(line),
            "the docs lack {line}"
        );
    }
    env.run(script).await;
    let locks = connect().await.unwrap();
    assert_freed(&locks, "name").await;
    let check = locks.with_transaction(async |tx| {
        let fence: Fence = tx.lock("name").await?;
        Ok::<_, Error>(tx.check_fence("resource", fence).await?)
    });
    check.await.unwrap();
}

async fn set_read_only<DB: Db>(env: &Env<DB>, value: &str) {
    if env.is(Kind::Postgres) {
        let postgres = Env::<Postgres>::at(env.database.clone());
        postgres
            .reconfigure("default_transaction_read_only", value)
            .await;
    } else {
        env.run(&format!("SET GLOBAL read_only = {value}")).await;
    }
}

async fn a_server_that_turns_read_only_ends_its_leases_and_is_refused<DB: Db>(env: Env<DB>) {
    let (_server, env) = env.private(&[]).await;
    let locks = env.locker_timing_out(3600).await;
    grant_in_session(&locks, "name").await.unwrap();
    let lease = locks.acquire("name").await.unwrap();
    set_read_only(&env, "on").await;
    // A second is promised. The rest is for a loaded machine.
    timeout(Duration::from_secs(5), lease.lost())
        .await
        .expect("the holder is told");
    assert_refused(locks.acquire("name").await, "read-only");
    assert_refused(grant_in_transaction(&locks, "name").await, "read-only");
    assert_refused(grant_in_session(&locks, "name").await, "read-only");
    assert_refused(env.builder().connect().await, "read-only");

    // As in a failover, it passes, and a leader outlasts it.
    let mut lead = Box::pin(locks.lead("name", async |fence| Ok::<_, Error>(fence)));
    assert_waits(&mut lead).await;
    set_read_only(&env, "off").await;
    assert!(lead.await.unwrap() > lease.fence());
}

#[tokio::test]
#[ignore = "needs Galera"]
async fn every_node_of_galera_is_refused() {
    let nodes = Server::galera().await;
    let database = nodes[0].database().await;
    for node in &nodes {
        let env = Env::<MySql>::at(Some(database.at_port(node.port())));
        assert_refused(env.builder().connect().await, "Galera");
    }
}

async fn objects_that_could_repeat_a_fence_are_refused<DB: Db>(env: Env<DB>) {
    let postgres = [
        ("SEQUENCE fenced_lock_fence", "CACHE 10", "CACHE 1", "CACHE"),
        ("SEQUENCE fenced_lock_fence", "CYCLE", "NO CYCLE", "CYCLE"),
        (
            "SEQUENCE fenced_lock_fence",
            "INCREMENT -1",
            "INCREMENT 1",
            "INCREMENT",
        ),
        (
            "SEQUENCE fenced_lock_fence",
            "SET UNLOGGED",
            "SET LOGGED",
            "UNLOGGED",
        ),
        (
            "TABLE fenced_lock_state",
            "SET UNLOGGED",
            "SET LOGGED",
            "UNLOGGED",
        ),
    ];
    let mysql = [(
        "TABLE fenced_lock_state",
        "ENGINE = MEMORY",
        "ENGINE = InnoDB",
        "InnoDB",
    )];
    let version = "SELECT current_setting('server_version_num')::int";
    let sequences_are_always_logged = env.is(Kind::Postgres) && env.run(version).await[0] < 150_000;
    for (object, spoil, mend, cause) in env.spell(&postgres[..], &mysql) {
        if sequences_are_always_logged && object.starts_with("SEQUENCE") && *cause == "UNLOGGED" {
            continue;
        }
        drop(env.locker().await);
        env.run(&format!("ALTER {object} {spoil}")).await;
        assert_refused(env.builder().connect().await, cause);
        env.run(&format!("ALTER {object} {mend}")).await;
    }
}

async fn an_unreachable_server_is_a_failure_that_shows_no_password<DB: Db>(env: Env<DB>) {
    // Listening and never accepting keeps the port ours.
    let deaf = TcpListener::bind("127.0.0.1:0").unwrap();
    let unreachable = env.database().at_port(deaf.local_addr().unwrap().port());
    for database in [&unreachable, env.database()] {
        let builder = DB::builder(pool(&database.url_as("nobody:hunter2"), 1), "");
        assert!(!format!("{builder:?}").contains("hunter2"));
        let outcome = builder.connect().await;
        assert!(!format!("{outcome:?}").contains("hunter2"));
        assert!(!assert_code(outcome, "LOCK_BACKEND_FAILED").contains("hunter2"));
    }
}

async fn a_look_without_a_locker_creates_nothing_and_needs_no_rights<DB: Db>(env: Env<DB>) {
    let role = env.role().await;
    let look = async || match env.is(Kind::Postgres) {
        true => PgLocker::builder(pool(&role.url, 1)).holders("name").await,
        false => {
            let (server, _database) = role.url.rsplit_once('/').unwrap();
            let builder = MySqlLocker::builder(pool(server, 1)).namespace(env.namespace());
            builder.holders("name").await
        }
    };
    assert_eq!(look().await.unwrap(), []);
    let tables = format!(
        "SELECT count(*) FROM information_schema.tables WHERE table_schema IN ('public', '{}')",
        env.namespace()
    );
    assert_eq!(env.run(&tables).await, [0]);

    let _lease = env.locker().await.acquire("name").await.unwrap();
    let found = look()
        .await
        .unwrap()
        .into_iter()
        .map(|holder| holder.connection);
    assert!(found.eq([env.holder("name").await.map(|id| id as u64)]));
}
