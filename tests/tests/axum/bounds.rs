//! The bounds on running handlers, and on the waiters for one name.

use std::time::Duration;

use axum::routing;
use futures_util::{StreamExt, stream::FuturesUnordered};
use h2::Reason;

use crate::{app::App, backend::Backend, http2::post, on_every_backend};

on_every_backend!(
    a_request_that_is_turned_away_frees_its_lock,
    waiters_take_no_place_and_inherit_the_holders,
    a_waiter_that_leaves_makes_room_for_another,
    with_no_waiters_a_free_lock_is_still_granted,
);

#[tokio::test]
async fn requests_that_are_reset_leave_at_most_1024_handlers() {
    let (app, mut script) = App::scripted(Backend::local().layer()).await;
    let connection = app.http2().await;
    let mut handlers = Vec::new();
    for id in 0..1024 {
        let (mut stream, _reply) = connection.start(post(&id.to_string()), true);
        handlers.push(script.next().await);
        stream.send_reset(Reason::CANCEL);
    }
    app.until_in_flight(0).await;
    tokio::select! {
        reply = connection.fetch("5000") => reply.assert_rejected(503),
        _ = script.next() => panic!("one handler too many"),
    }
    assert!(handlers.iter().all(|handler| !handler.is_stopped()));
}

#[tokio::test]
async fn at_most_256_requests_wait_for_one_name() {
    let backend = Backend::local();
    let layer = backend.layer().wait(Duration::MAX);
    let app = App::serve(routing::post("done").route_layer(layer)).await;
    let held = backend.take().await;
    let connections = [app.http2().await, app.http2().await, app.http2().await];
    let crowd = (0..260).map(|n| connections[n % 3].fetch("7"));
    let mut crowd: FuturesUnordered<_> = crowd.collect();
    for _ in 256..260 {
        crowd.next().await.unwrap().assert_rejected(409);
    }
    connections[0].fetch("8").await.assert_ok("done");
    drop(held);
    while let Some(reply) = crowd.next().await {
        reply.assert_ok("done");
    }
}

async fn a_request_that_is_turned_away_frees_its_lock(backend: Backend) {
    let layer = backend.layer().max_handlers(1);
    let (app, mut script) = App::scripted(layer.clone()).await;
    let (other_route, unused) = App::scripted(layer).await;
    let reply = app.fetch("8");
    let handler = script.next().await;
    other_route.fetch("7").await.assert_rejected(503);
    assert!(unused.is_idle());
    drop(backend.take().await);
    handler.respond("done");
    reply.await.assert_ok("done");
}

async fn waiters_take_no_place_and_inherit_the_holders(backend: Backend) {
    let (app, mut script) = App::scripted(backend.layer().max_handlers(1)).await;
    let held = backend.take().await;
    let crowd: Vec<_> = (0..20).map(|_| app.fetch("7")).collect();
    app.until_in_flight(20).await;
    let reply = app.fetch("8");
    script.next().await.respond("done");
    reply.await.assert_ok("done");
    drop(held);
    for _ in 0..20 {
        script.next().await.respond("done");
    }
    for reply in crowd {
        reply.await.assert_ok("done");
    }
}

#[tokio::test]
async fn a_handler_gives_its_place_back_however_it_ends() {
    let backend = Backend::local();
    let (app, mut script) = App::scripted(backend.layer().max_handlers(1)).await;
    let panicked = app.get("7");
    drop(script.next().await);
    assert!(panicked.await.unwrap().is_err());

    let lost = app.fetch("7");
    let _stopped = script.next().await;
    backend.lose_leases().await;
    lost.await.assert_rejected(500);

    let mut kept = Vec::new();
    for id in ["7", "8"] {
        let reply = app.fetch(id);
        let (lock, handler) = script.next_with_lock().await;
        kept.push(lock);
        handler.respond("done");
        reply.await.assert_ok("done");
    }
}

async fn a_waiter_that_leaves_makes_room_for_another(backend: Backend) {
    let layer = backend.layer().wait(Duration::MAX).max_waiters(1);
    let app = App::serve(routing::post("done").route_layer(layer)).await;
    let (held, connection) = (backend.take().await, app.http2().await);
    // Either can be the first to reach the layer, and so the one that waits.
    let [(first, first_reply), (second, second_reply)] =
        [(); 2].map(|()| connection.start(post("7"), true));
    let (refused, mut waiting) = tokio::select! {
        reply = first_reply => (reply, second),
        reply = second_reply => (reply, first),
    };
    refused.assert_rejected(409);
    waiting.send_reset(Reason::CANCEL);
    app.until_in_flight(0).await;
    let reply = connection.fetch("7");
    app.until_in_flight(1).await;
    drop(held);
    reply.await.assert_ok("done");
}

async fn with_no_waiters_a_free_lock_is_still_granted(backend: Backend) {
    let layer = backend.layer().wait(Duration::MAX).max_waiters(0);
    let app = App::serve(routing::get("done").route_layer(layer)).await;
    let _held = backend.take().await;
    app.fetch("7").await.assert_rejected(409);
    app.fetch("8").await.assert_ok("done");
}
