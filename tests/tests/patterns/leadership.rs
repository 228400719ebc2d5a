use std::time::Duration;

use futures_util::future::select_all;
use lock_core::Fence;
use lock_tests::{Kind, Server, child::Child};

use crate::{Store, on_every_server, on_every_store};

async fn replica(store: &Store) -> Child {
    let mut replica = store.worker().await;
    replica.send("lead scheduler").await;
    replica
}

/// The next replica to begin a term, which must have a fence above `last`, and be the only one.
async fn elected(replicas: &mut [Child], last: &mut Option<Fence>) -> usize {
    let lines = replicas.iter_mut().map(|replica| Box::pin(replica.recv()));
    let (line, leader, _) = select_all(lines).await;
    let fence = line.parse().unwrap_or_else(|_| panic!("{line}"));
    assert!(last.replace(fence) < Some(fence), "the fence did not rise");
    for replica in replicas {
        assert_eq!(replica.recv_within(Duration::from_millis(100)).await, None);
    }
    leader
}

on_every_store!(a_killed_leader_is_succeeded);
async fn a_killed_leader_is_succeeded(store: Store) {
    let (mut replicas, mut last) = (Vec::new(), None);
    for _ in 0..3 {
        replicas.push(replica(&store).await);
    }
    while !replicas.is_empty() {
        let leader = elected(&mut replicas, &mut last).await;
        replicas.remove(leader).kill().await;
    }
}

on_every_server!(cut_off, |kind| {
    a_leader_that_is_cut_off_stops_and_stands_again(kind)
});
async fn a_leader_that_is_cut_off_stops_and_stands_again(kind: Kind) {
    let database = kind.database().await;
    let (proxy, proxied) = database.proxied().await;
    let (near, far) = (Store::Server(database), Store::Server(proxied));
    let (mut first, mut last) = ([replica(&far).await], None);
    elected(&mut first, &mut last).await;
    let mut others = vec![replica(&near).await, replica(&near).await];

    proxy.silence();
    assert_eq!(first[0].recv().await, "deposed");
    let second = elected(&mut others, &mut last).await;
    proxy.resume();
    others.remove(1 - second).kill().await;
    others.remove(0).kill().await;
    elected(&mut first, &mut last).await;
}

on_every_server!(restarted, |kind| a_restarted_server_has_a_new_leader(kind));
async fn a_restarted_server_has_a_new_leader(kind: Kind) {
    let mut server = Server::start(kind, &[]).await;
    let store = Store::Server(server.database().await);
    let (mut replicas, mut last) = (Vec::new(), None);
    for _ in 0..3 {
        replicas.push(replica(&store).await);
    }
    let leader = elected(&mut replicas, &mut last).await;
    server.kill().await;
    assert_eq!(replicas[leader].recv().await, "deposed");
    server.restart().await;
    // Every replica is still standing.
    while !replicas.is_empty() {
        let leader = elected(&mut replicas, &mut last).await;
        replicas.remove(leader).kill().await;
    }
}
