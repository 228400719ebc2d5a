//! What clients can do: crowd, hurry, leave and dawdle.

use std::{collections::HashSet, pin::pin, sync::Arc, time::Duration};

use axum::{
    Router,
    body::{Body, Bytes, to_bytes},
    http::Request,
    routing::get,
};
use futures_util::future::{join_all, poll_immediate};
use lock_axum::{LockLayer, Locked};
use lock_core::Fenced;
use lock_file::FileLocker;
use tokio::{io::AsyncReadExt, task::yield_now, time::timeout};
use tower_service::Service;

use crate::{
    app::{App, soon},
    backend::Backend,
    on_every_backend,
};

on_every_backend!(
    concurrent_withdrawals_lose_no_update,
    a_crowd_on_one_account_does_not_hold_up_another,
    the_next_request_never_meets_its_own_lock,
    leaving_while_waiting_gives_up_the_place,
    leaving_mid_handler_lets_the_work_finish,
    a_trickled_request_ends_at_max_hold,
);

async fn concurrent_withdrawals_lose_no_update(backend: Backend) {
    let account = Arc::new(Fenced::new(200));
    let withdraw = async move |lock: Locked| {
        let left = account.read(lock.fence(), |balance| balance - 1).unwrap();
        tokio::time::sleep(Duration::from_millis(1)).await;
        account
            .write(lock.fence(), |balance| *balance = left)
            .unwrap();
        left.to_string()
    };
    let app = App::serve(get(withdraw).route_layer(backend.layer())).await;
    // Two spellings of one account.
    let replies = join_all((0..200).map(|n| app.fetch(["7", "007"][n % 2]))).await;
    let balances: HashSet<_> = replies.into_iter().map(|reply| reply.body).collect();
    assert_eq!(balances, (0..200).map(|left| left.to_string()).collect());
}

async fn a_crowd_on_one_account_does_not_hold_up_another(backend: Backend) {
    let app = App::serve(get("done").route_layer(backend.layer())).await;
    let held = backend.take().await;
    let crowd = join_all((0..200).map(|_| app.fetch("7")));
    app.until_in_flight(200).await;
    app.fetch("8").await.assert_ok("done");
    app.until_in_flight(200).await;
    drop(held);
    crowd.await.iter().for_each(|reply| reply.assert_ok("done"));
}

async fn the_next_request_never_meets_its_own_lock(backend: Backend) {
    let handler = async |_: Locked| yield_now().await;
    let app = App::serve(get(handler).route_layer(backend.layer().wait(Duration::ZERO))).await;
    let mut served = 0;
    let hurry = async {
        while served < 200 {
            match app.fetch("7").await.status {
                200 => served += 1,
                // On a loaded machine, the backend may be slow to answer the one try.
                other => assert_eq!(other, 503),
            }
        }
    };
    soon(hurry).await;
}

async fn leaving_while_waiting_gives_up_the_place(backend: Backend) {
    let (app, script) = App::scripted(backend.layer()).await;
    let held = backend.take().await;
    let request = app.get("7");
    app.until_in_flight(1).await;
    request.abort();
    app.until_in_flight(0).await;
    held.release().await.unwrap();
    assert!(backend.is_free().await);
    assert!(script.is_idle());
}

async fn leaving_mid_handler_lets_the_work_finish(backend: Backend) {
    let (app, mut script) = App::scripted(backend.layer()).await;
    let request = app.get("7");
    let handler = script.next().await;
    request.abort();
    app.until_in_flight(0).await;
    assert!(!backend.is_free().await);
    handler.respond("done");
    drop(backend.take().await);
}

async fn a_trickled_request_ends_at_max_hold(backend: Backend) {
    let layer = backend.layer().max_hold(Duration::from_millis(100));
    let app = App::serve(get(async |body: Bytes| body).route_layer(layer)).await;
    let mut socket = app.send_raw("content-length: 1000\r\n\r\nonly this").await;
    let mut status = [0; 12];
    soon(socket.read_exact(&mut status)).await.unwrap();
    assert_eq!(&status, b"HTTP/1.1 500");
    drop(backend.take().await);
}

/// The first request has to ask the file system, and the others arrive meanwhile.
#[test]
fn requests_keep_their_order_while_another_process_has_the_lock() {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime
        .enable_all()
        .max_blocking_threads(1)
        .build()
        .unwrap();
    runtime.block_on(requests_keep_their_order());
}

async fn requests_keep_their_order() {
    let dir = tempfile::tempdir().unwrap();
    let open = async || FileLocker::open(dir.path()).await.unwrap();
    let (locker, held) = (open().await, open().await.acquire("name").await.unwrap());
    let layer = LockLayer::new(Arc::new(locker), |(): ()| "name").wait(lock_tests::PATIENCE);
    let fence = async |lock: Locked| lock.fence().to_string();
    let mut app: Router = Router::new().route("/", get(fence).route_layer(layer));

    let (arrived, gate) = std::sync::mpsc::channel::<()>();
    tokio::task::spawn_blocking(move || gate.recv());
    let requests = (0..4).map(|_| app.call(Request::new(Body::empty())));
    let mut responses = pin!(join_all(requests));
    assert!(poll_immediate(&mut responses).await.is_none());
    drop(arrived);
    assert!(
        timeout(Duration::from_millis(200), &mut responses)
            .await
            .is_err()
    );
    drop(held);
    let mut fences = Vec::new();
    for response in responses.await {
        fences.push(to_bytes(response.unwrap().into_body(), 100).await.unwrap());
    }
    assert!(fences.is_sorted_by(|a, b| a < b), "{fences:?}");
}
