//! The layer among others: state, spans, stacking, timeouts and shutdown.

use std::{sync::Arc, time::Duration};

use axum::{
    Router,
    body::Body,
    extract::{Path, Request, State},
    middleware::{Next, from_fn},
    routing::get,
};
use futures_util::FutureExt;
use lock_axum::{LockLayer, Locked};
use tokio::task::yield_now;
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tower_service::Service;
use tracing::{Instrument, Span, info_span};

use crate::{
    app::{App, Script, soon},
    backend::{Backend, NAME},
    on_every_backend,
};

on_every_backend!(
    keeping_an_inner_lock_keeps_the_outer,
    the_end_of_an_outer_lock_stops_the_handler,
    an_outer_timeout_does_not_stop_the_handler,
    a_shutdown_can_wait_for_a_handler_whose_client_left,
);

#[tokio::test]
async fn the_name_can_come_from_state() {
    let name = |(State(bank), Path(id)): (State<&str>, Path<u64>)| format!("{bank}:{id}");
    let layer = LockLayer::with_state(Backend::local().locker, "north", name);
    let app = App::serve(get(async |lock: Locked| lock.name().to_owned()).route_layer(layer)).await;
    app.fetch("7").await.assert_ok("north:7");
}

#[tokio::test]
async fn the_requests_span_reaches_the_handler() {
    let _subscriber = tracing::subscriber::set_default(tracing_subscriber::registry());
    let span = || {
        Span::current()
            .metadata()
            .map_or("none", |span| span.name())
    };
    let handler = async move || {
        let before = span();
        yield_now().await;
        format!("{before} {}", span())
    };
    let traced = |request: Request, next: Next| next.run(request).instrument(info_span!("request"));
    let route = get(handler).route_layer(Backend::local().layer());
    let app = App::serve(route.route_layer(from_fn(traced))).await;
    app.fetch("7").await.assert_ok("request request");
}

/// Serves a script that has the lock `audit` inside that of `outer`.
async fn stacked(backend: &Backend, outer: LockLayer<Path<u64>>) -> (App, Script) {
    let (route, script) = Script::route();
    let inner = LockLayer::new(Arc::clone(&backend.locker), |()| "audit").wait(Duration::MAX);
    (
        App::serve(route.route_layer(inner).route_layer(outer)).await,
        script,
    )
}

async fn keeping_an_inner_lock_keeps_the_outer(backend: Backend) {
    let (app, mut script) = stacked(&backend, backend.layer()).await;
    let reply = app.fetch("7");
    let (lock, handler) = script.next_with_lock().await;
    assert_eq!((lock.name(), lock.outer().unwrap().name()), ("audit", NAME));
    handler.respond("done");
    reply.await.assert_ok("done");
    assert!(!backend.is_free().await);
    drop(lock);
    drop(backend.take().await);
    drop(soon(backend.locker.acquire("audit")).await.unwrap());
}

async fn the_end_of_an_outer_lock_stops_the_handler(backend: Backend) {
    let (app, mut script) =
        stacked(&backend, backend.layer().max_hold(Duration::from_secs(2))).await;
    let reply = app.fetch("7");
    let (lock, handler) = script.next_with_lock().await;
    let _next = backend.take().await;
    assert!(handler.is_stopped() && lock.token().is_cancelled());
    reply.await.assert_rejected(500);
    drop(soon(backend.locker.acquire("audit")).await.unwrap());
}

async fn an_outer_timeout_does_not_stop_the_handler(backend: Backend) {
    let (route, mut script) = Script::route();
    let time_is_up = CancellationToken::new();
    let token = time_is_up.clone();
    let timeout = move |request: Request, next: Next| {
        let response = token.clone().run_until_cancelled_owned(next.run(request));
        response.map(|response| response.ok_or("too late"))
    };
    let app = App::serve(
        route
            .route_layer(backend.layer())
            .route_layer(from_fn(timeout)),
    )
    .await;
    let reply = app.fetch("7");
    let handler = script.next().await;
    time_is_up.cancel();
    reply.await.assert_ok("too late");
    assert!(!backend.is_free().await);
    handler.respond("done");
    drop(backend.take().await);
}

async fn a_shutdown_can_wait_for_a_handler_whose_client_left(backend: Backend) {
    let tracker = TaskTracker::new();
    let (app, mut script) = App::scripted(backend.layer().tracked_by(tracker.clone())).await;
    let request = app.get("7");
    let handler = script.next().await;
    request.abort();
    app.until_in_flight(0).await;
    tracker.close();
    assert!(tracker.wait().now_or_never().is_none());
    handler.respond("done");
    soon(tracker.wait()).await;
    assert!(backend.is_free().await);
}

/// A server can stop polling a request, as hyper does while a client reads nothing.
#[tokio::test]
async fn a_request_that_is_no_longer_polled_does_not_stall_its_handler() {
    let (backend, (route, mut script)) = (Backend::local(), Script::route());
    let mut app = Router::new().route("/{id}", route.route_layer(backend.layer()));
    let mut reply = app.call(Request::builder().uri("/7").body(Body::empty()).unwrap());
    assert!((&mut reply).now_or_never().is_none());
    script.next().await.respond("done");
    drop(backend.take().await);
}
