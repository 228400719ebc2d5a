//! The support library does what the other tests trust it to do.

use std::time::Duration;

use lock_tests::{Database, Delay, Kind, Network, PoolMode, Proxy, Server, child::Child};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    time::timeout,
};

const A_WHILE: Duration = Duration::from_millis(50);

/// A proxy, with the client's and the server's end of one connection through it.
async fn proxied() -> (Proxy, TcpStream, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let proxy = Proxy::start(listener.local_addr().unwrap().port()).await;
    let client = TcpStream::connect(("127.0.0.1", proxy.port())).await;
    (proxy, client.unwrap(), listener.accept().await.unwrap().0)
}

async fn pass(from: &mut TcpStream, to: &mut TcpStream) {
    from.write_u8(7).await.unwrap();
    assert_eq!(to.read_u8().await.unwrap(), 7);
}

#[tokio::test]
async fn the_proxy_counts_answers_and_cuts_both_ends() {
    let (proxy, mut client, mut server) = proxied().await;
    for _ in 0..3 {
        pass(&mut client, &mut server).await;
        pass(&mut server, &mut client).await;
        pass(&mut server, &mut client).await;
    }
    assert_eq!((proxy.round_trips(), proxy.open_connections()), (3, 1));
    proxy.cut();
    assert!(client.read_u8().await.is_err() && server.read_u8().await.is_err());
    assert_eq!((proxy.connections(), proxy.open_connections()), (1, 0));
}

#[tokio::test]
async fn a_silent_proxy_holds_back_data_and_closes() {
    let (proxy, mut client, mut server) = proxied().await;
    proxy.silence();
    server.write_u8(7).await.unwrap();
    client.shutdown().await.unwrap();
    assert!(timeout(A_WHILE, client.read_u8()).await.is_err());
    assert!(timeout(A_WHILE, server.read_u8()).await.is_err());
    proxy.resume();
    assert_eq!(client.read_u8().await.unwrap(), 7);
    assert!(server.read_u8().await.is_err());
}

/// The first row of `sql`, by the server's own client.
async fn first_row(database: &Database, sql: &str) -> Option<String> {
    let mut client = database.client();
    let flag = if database.kind() == Kind::Postgres {
        "-c"
    } else {
        "-e"
    };
    Child::spawn(client.args([flag, sql])).next_line().await
}

async fn keeps_its_data_across_a_crash(kind: Kind, read_setting: &str) {
    let mut server = Server::start(kind, &["max_connections=42"]).await;
    let database = server.database().await;
    database
        .execute("CREATE TABLE kept (n INT); INSERT INTO kept VALUES (7)")
        .await;
    server.kill().await;
    assert_eq!(first_row(&database, "SELECT 1").await, None);
    server.restart().await;
    assert_eq!(
        first_row(&database, "SELECT n FROM kept").await.unwrap(),
        "7"
    );
    assert_eq!(first_row(&database, read_setting).await.unwrap(), "42");
    let dump = database.dump().output().await.unwrap();
    assert!(String::from_utf8_lossy(&dump.stdout).contains("kept"));
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_private_postgres_keeps_its_data_across_a_crash() {
    keeps_its_data_across_a_crash(Kind::Postgres, "SHOW max_connections").await;
}

#[tokio::test]
#[ignore = "needs MariaDB"]
async fn a_private_mariadb_keeps_its_data_across_a_crash() {
    keeps_its_data_across_a_crash(Kind::MariaDb, "SELECT @@max_connections").await;
}

#[tokio::test]
#[ignore = "needs MySQL"]
async fn a_private_mysql_keeps_its_data_across_a_crash() {
    keeps_its_data_across_a_crash(Kind::MySql, "SELECT @@max_connections").await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_postgres_standby_is_in_recovery() {
    let primary = Server::start(Kind::Postgres, &[]).await;
    let database = primary.database().await;
    let standby = primary.standby(&[]).await;
    let copy = database.at_port(standby.port());
    assert_eq!(
        first_row(&copy, "SELECT pg_is_in_recovery()")
            .await
            .unwrap(),
        "t"
    );
}

#[tokio::test]
#[ignore = "needs PgBouncer"]
async fn pgbouncer_reaches_a_new_database() {
    let database = Kind::Postgres.database().await;
    for mode in [PoolMode::Session, PoolMode::Transaction] {
        let name = first_row(
            &database.through_pgbouncer(mode),
            "SELECT current_database()",
        )
        .await;
        assert_eq!(name.unwrap(), database.name());
    }
}

#[tokio::test]
#[ignore = "needs PgBouncer"]
async fn a_private_pgbouncer_lends_one_backend_to_one_client_after_another() {
    let database = Kind::Postgres.database().await;
    let (_pooler, through) = database.pooled(&["default_pool_size=1"]).await;
    let mut connected = Child::spawn(&mut through.client());
    let backend = "SELECT pg_backend_pid();";
    let first = connected.ask(backend).await;
    assert_eq!(first_row(&through, backend).await, Some(first));
}

#[tokio::test]
#[ignore = "needs PostgreSQL 18"]
async fn postgres18_is_that_version() {
    let server = Server::postgres18(&[]).await;
    let version = first_row(&server.database().await, "SHOW server_version").await;
    assert!(version.unwrap().starts_with("18."));
}

#[tokio::test]
#[ignore = "needs Galera"]
async fn galera_nodes_share_their_rows_and_not_their_named_locks() {
    let [first, second] = Server::galera().await;
    let here = first.database().await;
    here.execute("CREATE TABLE kept (n INT PRIMARY KEY); INSERT INTO kept VALUES (7)")
        .await;
    let mut holder = Child::spawn(here.client().arg("--unbuffered"));
    assert_eq!(holder.ask("SELECT GET_LOCK('name', 0);").await, "1");
    let there = here.at_port(second.port());
    let both = first_row(&there, "SELECT n, GET_LOCK('name', 0) FROM kept").await;
    assert_eq!(both.unwrap(), "7\t1");
}

#[tokio::test]
async fn a_delay_holds_data_back_and_passes_a_close_on() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let delay = Delay::start(listener.local_addr().unwrap().port(), A_WHILE / 5);
    let mut client = TcpStream::connect(("127.0.0.1", delay.port()))
        .await
        .unwrap();
    let (mut server, _) = listener.accept().await.unwrap();
    let start = std::time::Instant::now();
    for _ in 0..10 {
        pass(&mut client, &mut server).await;
        pass(&mut server, &mut client).await;
    }
    // A loaded machine can spoil the calibration, but not by this much.
    assert!(start.elapsed() > A_WHILE / 5);
    drop(client);
    assert!(server.read_u8().await.is_err());
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_vanished_host_answers_nothing_as_root() {
    let Some(network) = Network::isolate().await else {
        return;
    };
    let listener = TcpListener::bind((Network::FAR, 0)).await.unwrap();
    let mut client = TcpStream::connect(listener.local_addr().unwrap())
        .await
        .unwrap();
    let (mut server, _) = listener.accept().await.unwrap();
    pass(&mut client, &mut server).await;
    network.vanish().await;
    drop(client);
    assert!(timeout(A_WHILE, server.read_u8()).await.is_err());
    let (_proxy, mut client, mut server) = proxied().await;
    pass(&mut client, &mut server).await;
}

#[tokio::test]
async fn a_proxy_can_go_silent_at_a_chosen_answer() {
    let (proxy, mut client, mut server) = proxied().await;
    tokio::join!(biased; proxy.silence_after(1), async {
        pass(&mut client, &mut server).await;
        pass(&mut server, &mut client).await;
        pass(&mut client, &mut server).await;
        server.write_u8(7).await.unwrap();
    });
    assert!(timeout(A_WHILE, client.read_u8()).await.is_err());
    proxy.resume();
    assert_eq!(client.read_u8().await.unwrap(), 7);
}
