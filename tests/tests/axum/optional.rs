//! A key that not every request has.

use std::{sync::Arc, time::Duration};

use axum::{extract::State, http::HeaderMap, routing};
use lock_axum::{LockLayer, Locked};

use crate::{
    app::{App, Script},
    backend::{Backend, NAME},
    http2::post,
    on_every_backend,
};

on_every_backend!(only_a_request_with_the_key_is_locked);

fn by_key(backend: &Backend) -> LockLayer<HeaderMap> {
    LockLayer::optional(Arc::clone(&backend.locker), |headers: HeaderMap| {
        Some(headers.get("idempotency-key")?.to_str().ok()?.to_owned())
    })
}

async fn name(lock: Option<Locked>) -> String {
    lock.as_ref().map_or("none", Locked::name).to_owned()
}

async fn only_a_request_with_the_key_is_locked(backend: Backend) {
    let layer = by_key(&backend).wait(Duration::ZERO);
    let app = App::serve(routing::post(name).route_layer(layer)).await;
    let (_held, connection) = (backend.take().await, app.http2().await);
    let with_key = |key| {
        connection
            .start(post("1").header("idempotency-key", key), true)
            .1
    };
    connection.fetch("1").await.assert_ok("none");
    with_key("free").await.assert_ok("free");
    with_key(NAME).await.assert_rejected(409);
    with_key("").await.assert_rejected(400);
}

#[tokio::test]
async fn a_request_without_the_key_meets_no_bound() {
    let layer = by_key(&Backend::local()).max_handlers(0);
    let app = App::serve(routing::get(name).route_layer(layer)).await;
    app.fetch("7").await.assert_ok("none");
}

#[tokio::test]
async fn a_handler_that_needs_the_lock_never_runs_without() {
    let (route, script) = Script::route();
    let app = App::serve(route.route_layer(by_key(&Backend::local()))).await;
    app.fetch("7").await.assert_rejected(500);
    assert!(script.is_idle());
}

#[tokio::test]
async fn without_the_key_the_handler_has_the_outer_lock() {
    let backend = Backend::local();
    let route = routing::get(name).route_layer(by_key(&backend));
    let app = App::serve(route.route_layer(backend.layer())).await;
    app.fetch("7").await.assert_ok(NAME);
}

#[tokio::test]
async fn the_key_can_come_from_state() {
    for (key, seen) in [(Some("north"), "north"), (None, "none")] {
        let from_state = |State(key): State<Option<&'static str>>| key;
        let layer = LockLayer::optional_with_state(Backend::local().locker, key, from_state);
        let app = App::serve(routing::get(name).route_layer(layer)).await;
        app.fetch("7").await.assert_ok(seen);
    }
}
