//! What can happen to a handler: it lasts, panics, overstays, loses its lock or passes it on.

use std::time::Duration;

use axum::routing::get;
use lock_axum::Locked;
use lock_core::Lease;
use tokio::time::{self, sleep};

use crate::{
    app::{App, soon},
    backend::{Backend, NAME, TTL},
    on_every_backend,
};

on_every_backend!(
    the_lock_spans_the_handler_and_not_the_response,
    a_panic_frees_the_lock,
    max_hold_stops_the_handler,
    a_loss_stops_the_handler,
    a_loss_just_before_the_end_is_no_success,
    a_task_keeps_the_lock_until_it_lets_go,
    a_task_is_told_of_a_loss,
);

async fn the_lock_spans_the_handler_and_not_the_response(backend: Backend) {
    let (app, mut script) = App::scripted(backend.layer()).await;
    let reply = app.fetch("007");
    let (lock, handler) = script.next_with_lock().await;
    assert_eq!(lock.name(), NAME);
    let (fence, token) = (lock.fence(), lock.token());
    drop(lock);
    assert!(!backend.is_free().await && !token.is_cancelled());
    handler.respond("done");
    reply.await.assert_ok("done");
    assert!(backend.is_free().await && token.is_cancelled());
    assert!(backend.take().await.fence() > fence);
}

async fn a_panic_frees_the_lock(backend: Backend) {
    let (app, mut script) = App::scripted(backend.layer()).await;
    let request = app.get("7");
    drop(script.next().await);
    // As without the layer, the panic takes the connection down.
    assert!(soon(request).await.unwrap().is_err());
    assert!(backend.is_free().await);
}

async fn max_hold_stops_the_handler(backend: Backend) {
    let (app, mut script) =
        App::scripted(backend.layer().max_hold(Duration::from_millis(100))).await;
    let reply = app.fetch("7");
    let (lock, handler) = script.next_with_lock().await;
    let next = backend.take().await;
    assert!(handler.is_stopped() && lock.token().is_cancelled());
    assert!(next.fence() > lock.fence());
    reply.await.assert_rejected(500);
}

async fn a_loss_stops_the_handler(backend: Backend) {
    let (app, mut script) = App::scripted(backend.layer()).await;
    let reply = app.fetch("7");
    let (lock, handler) = script.next_with_lock().await;
    backend.lose_leases().await;
    reply.await.assert_rejected(500);
    assert!(handler.is_stopped());
    soon(lock.lost()).await;
}

async fn a_loss_just_before_the_end_is_no_success(backend: Backend) {
    let (layer, backend) = (backend.layer(), std::sync::Arc::new(backend));
    let handler = async move || backend.lose_leases().await;
    let app = App::serve(get(handler).route_layer(layer)).await;
    app.fetch("7").await.assert_rejected(500);
}

/// The `Locked` of a request that has been answered.
async fn kept_by_a_task(backend: &Backend) -> Locked {
    let (app, mut script) = App::scripted(backend.layer()).await;
    let reply = app.fetch("7");
    let (lock, handler) = script.next_with_lock().await;
    handler.respond("accepted");
    reply.await.assert_ok("accepted");
    lock
}

async fn a_task_keeps_the_lock_until_it_lets_go(backend: Backend) {
    let lock = kept_by_a_task(&backend).await;
    let clone = lock.clone();
    drop(lock);
    assert!(!backend.is_free().await && !clone.token().is_cancelled());
    drop(clone);
    drop(backend.take().await);
}

async fn a_task_is_told_of_a_loss(backend: Backend) {
    let lock = kept_by_a_task(&backend).await;
    backend.lose_leases().await;
    soon(lock.lost()).await;
}

/// Lets `lifetimes` pass while a handler runs, and again while a task has its lock.
async fn outlasts(backend: Backend, lifetimes: impl AsyncFn()) {
    let (app, mut script) = App::scripted(backend.layer()).await;
    let reply = app.fetch("7");
    let (lock, handler) = script.next_with_lock().await;
    lifetimes().await;
    handler.respond("done");
    reply.await.assert_ok("done");
    lifetimes().await;
    assert!(!backend.is_free().await && !lock.token().is_cancelled());
}

#[tokio::test]
async fn work_that_outlasts_the_ttl_keeps_its_lock() {
    let lifetimes = async || {
        time::pause();
        sleep(5 * TTL).await;
        time::resume();
    };
    outlasts(Backend::local(), lifetimes).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn work_that_outlasts_the_postgres_session_timeout_keeps_its_lock() {
    let timeout = Duration::from_secs(4);
    let backend = Backend::postgres_with_session_timeout(timeout).await;
    outlasts(backend, async || sleep(timeout * 5 / 4).await).await;
}
