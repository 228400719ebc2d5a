//! Scopes when the network goes silent, and locks whose host has vanished.

use std::time::Duration;

use futures_util::future::join_all;
use lock_core::Lease;
use lock_sql::Error;
use lock_tests::{Kind, Network, Server};
use sqlx::{MySql, Postgres};
use tokio::{sync::Barrier, time::sleep};

use crate::env::*;

on!(servers: a_scope_fails_wherever_the_silence_finds_it, a_slow_scope_is_never_cut_off);
on!(pgbouncer: a_scope_fails_wherever_the_silence_finds_it, a_slow_scope_is_never_cut_off);

async fn a_scope_fails_wherever_the_silence_finds_it<DB: Db>(env: Env<DB>) {
    let (_, rival) = env.pair().await;
    let _busy = rival.acquire("busy").await.unwrap();
    let silence = async |(n, during)| {
        let (proxy, through) = env.proxied().await;
        let locks = through.locker_timing_out(3).await;
        let transaction = locks.with_transaction(async |tx| {
            if during != "a commit with no lock" {
                tx.lock(during).await?;
            }
            write::<DB>(tx, n).await?;
            if during == "a wait" {
                let silence = async {
                    env.someone_waits().await;
                    proxy.silence();
                };
                tokio::join!(tx.lock("busy"), silence).0?;
            }
            proxy.silence();
            if during == "a statement" {
                run::<DB>(tx, "SELECT 1").await?;
            }
            Ok::<_, Error>(())
        });
        assert!(soon(during, transaction).await.is_err());
    };
    join_all(
        (0..)
            .zip(["a commit", "a commit with no lock", "a statement", "a wait"])
            .map(silence),
    )
    .await;
    assert_eq!(env.log().await, []);
}

async fn a_slow_scope_is_never_cut_off<DB: Db>(env: Env<DB>) {
    let ((_, rival), locks) = (env.pair().await, env.locker_timing_out(3).await);
    let slow = async |(n, name)| {
        let transaction = locks.with_transaction(async |tx| {
            tx.lock(name).await?;
            match name {
                "on the server" => drop(run::<DB>(tx, env.slow(5)).await?),
                _ => sleep(Duration::from_secs(5)).await,
            }
            assert!(is_held(&rival, name).await);
            write::<DB>(tx, n).await
        });
        transaction.await.unwrap();
    };
    join_all([(1, "on the server"), (2, "in the client")].map(slow)).await;
    assert_eq!(env.log().await, [1, 2]);
}

/// The far host holds a lease, waits for another, and holds a name in each kind of scope.
async fn a_vanished_hosts_names_are_freed<DB: Db>(kind: Kind) {
    let Some(network) = Network::isolate().await else {
        return;
    };
    let option = if kind == Kind::Postgres {
        "listen_addresses"
    } else {
        "bind_address"
    };
    let server = Server::start(kind, &[&format!("{option}=127.0.0.1,{}", Network::FAR)]).await;
    let database = Some(server.database().await);
    let (near, mut far) = (Env::<DB>::at(database.clone()), Env::<DB>::at(database));
    far.url = far.url.replace("127.0.0.1", Network::FAR);
    let (rival, locks) = (near.locker().await, far.locker_timing_out(3).await);

    let (lease, wanted) = (
        locks.acquire("lease").await.unwrap(),
        rival.acquire("wanted").await.unwrap(),
    );
    let (holding, done) = (Barrier::new(3), Barrier::new(3));
    let hold = async || {
        holding.wait().await;
        done.wait().await;
        Ok::<_, Error>(())
    };
    let vanish = async {
        holding.wait().await;
        near.someone_waits().await;
        // Keepalive runs only once the last answer has been acknowledged, which TCP may put off.
        sleep(Duration::from_millis(300)).await;
        network.vanish().await;
        // The server grants this to a waiter that is no longer there.
        wanted.release().await.unwrap();
        // MySQL has no keepalive that one session could set.
        for name in near.spell(
            &["lease", "wanted", "transaction", "session"][..],
            &["lease", "wanted"],
        ) {
            assert!(soon(name, grant(&rival, name)).await.unwrap() > lease.fence());
        }
        soon("the holder", lease.lost()).await;
        done.wait().await;
    };
    let (waiter, transaction, session, ()) = tokio::join!(
        soon("the waiter", locks.acquire("wanted")),
        soon(
            "the transaction",
            locks.with_transaction(async |tx| {
                tx.lock("transaction").await?;
                hold().await
            })
        ),
        soon(
            "the session",
            locks.with_session(async |session| {
                session.lock("session").await?;
                hold().await
            })
        ),
        vanish,
    );
    assert_code(waiter, "LOCK_BACKEND_FAILED");
    assert!(transaction.is_err() && session.is_err());
}

#[tokio::test]
#[ignore = "needs PostgreSQL and root"]
async fn a_vanished_hosts_names_are_freed_on_postgres_as_root() {
    a_vanished_hosts_names_are_freed::<Postgres>(Kind::Postgres).await;
}

#[tokio::test]
#[ignore = "needs MariaDB and root"]
async fn a_vanished_hosts_names_are_freed_on_mariadb_as_root() {
    a_vanished_hosts_names_are_freed::<MySql>(Kind::MariaDb).await;
}

#[tokio::test]
#[ignore = "needs MySQL and root"]
async fn a_vanished_hosts_names_are_freed_on_mysql_as_root() {
    a_vanished_hosts_names_are_freed::<MySql>(Kind::MySql).await;
}
