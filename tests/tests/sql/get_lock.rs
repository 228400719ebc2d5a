//! What only MySQL and MariaDB have.

use lock_core::Lease;
use lock_sql::MySqlLocker;
use lock_tests::Kind;
use sqlx::MySql;

use crate::env::*;

on!(mysql:
    locks_span_the_server_within_a_namespace_and_share_an_order,
    a_replica_is_refused_even_if_it_is_writable,
);

async fn locks_span_the_server_within_a_namespace_and_share_an_order(env: Env<MySql>) {
    let elsewhere = Env::<MySql>::new(Some(env.database().kind())).await;
    let within = |namespace: &str| {
        MySqlLocker::builder(elsewhere.pool(1))
            .namespace(namespace)
            .connect()
    };
    let (here, there) = (env.locker().await, within(env.namespace()).await.unwrap());
    let apart = within(&format!("{}'", env.namespace())).await.unwrap();
    let mut fences = Vec::new();
    for (holder, rival) in [(&here, &there), (&there, &here), (&here, &there)] {
        let lease = holder.acquire("name").await.unwrap();
        assert!(is_held(rival, "name").await && !is_held(&apart, "name").await);
        fences.push(lease.fence());
    }
    assert!(fences.is_sorted_by(|a, b| a < b), "{fences:?}");
    assert_refused(within("a\0b").await, "namespace");
}

async fn a_replica_is_refused_even_if_it_is_writable(env: Env<MySql>) {
    let (source, (_server, replica)) = (env.database().url(), env.private(&[]).await);
    let port = source.rsplit([':', '/']).nth(1).unwrap();
    let follow = match env.is(Kind::MariaDb) {
        true => format!("CHANGE MASTER TO MASTER_HOST = '127.0.0.1', MASTER_PORT = {port}"),
        false => {
            format!("CHANGE REPLICATION SOURCE TO SOURCE_HOST = '127.0.0.1', SOURCE_PORT = {port}")
        }
    };
    replica
        .run(&format!("{follow}; START REPLICA SQL_THREAD"))
        .await;
    assert_refused(replica.builder().connect().await, "standby");
    replica.run("STOP REPLICA").await;
    assert_freed(&replica.locker().await, "name").await;
}
