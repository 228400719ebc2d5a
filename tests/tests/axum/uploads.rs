//! Request bodies over HTTP/2, where all the streams of a connection share one window.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use axum::{
    Router,
    body::{Body, Bytes},
    extract::{DefaultBodyLimit, Path, Request},
    http::{HeaderMap, Version},
    response::Response,
    routing,
};
use futures_util::{StreamExt, future::join_all, stream};
use http_body::Body as _;
use http_body_util::BodyExt;
use lock_axum::LockLayer;
use tokio::{io::AsyncReadExt, io::AsyncWriteExt, task::JoinHandle, time::sleep};
use tower_service::Service;

use crate::{
    app::{App, soon},
    backend::Backend,
    http2::post,
    on_every_backend,
};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

on_every_backend!(
    simultaneous_uploads_to_one_name_all_succeed,
    a_waiter_beyond_the_bound_makes_way_for_the_holder,
    a_waiter_beyond_the_bound_that_holds_up_nobody_waits_on
);

/// Bytes in which a chunk that is lost, repeated or moved shows.
fn data(length: usize) -> Bytes {
    let cycle: Vec<u8> = (0..251).collect();
    Bytes::from(cycle.repeat(length / 251 + 1)).split_to(length)
}

/// Serves a handler that checks its upload, and answers with the length.
async fn serve(layer: LockLayer<Path<u64>>) -> App {
    let handler = async |body: Bytes| {
        assert!(body == data(body.len()));
        body.len().to_string()
    };
    let route = routing::post(handler).route_layer(layer);
    App::serve(route.route_layer(DefaultBodyLimit::disable())).await
}

async fn simultaneous_uploads_to_one_name_all_succeed(backend: Backend) {
    let app = serve(backend.layer()).await;
    let (connection, data) = (app.http2().await, data(MIB));
    let mut uploads = Vec::new();
    for count in 1..=3 {
        uploads.push(connection.start(post("7"), false));
        app.until_in_flight(count).await;
    }
    // The waiters first, so that they have the window.
    for (stream, _) in uploads.iter_mut().rev() {
        stream.send_data(data.clone(), true).unwrap();
    }
    for (_, reply) in uploads {
        reply.await.assert_ok("1048576");
    }
}

async fn a_waiter_beyond_the_bound_makes_way_for_the_holder(backend: Backend) {
    let app = serve(backend.layer().wait(Duration::MAX)).await;
    let (held, connection) = (backend.take().await, app.http2().await);
    let (mut holder, reply) = connection.start(post("7"), false);
    app.until_in_flight(1).await;
    // Together they leave more unread than the window holds.
    let waiters = [(); 4].map(|()| connection.upload("7", data(4 * MIB)));
    app.until_in_flight(5).await;
    drop(held);
    holder.send_data(data(16 * MIB), true).unwrap();
    reply.await.assert_ok("16777216");
    let replies = join_all(waiters).await;
    assert!(replies.iter().any(|reply| reply.status == 409));
    for reply in replies.iter().filter(|reply| reply.status != 409) {
        reply.assert_ok("4194304");
    }
}

/// Returns once the server's window has admitted all of `data`.
async fn send(stream: &mut h2::SendStream<Bytes>, mut data: Bytes) {
    while !data.is_empty() {
        stream.reserve_capacity(data.len());
        let room = soon(std::future::poll_fn(|cx| stream.poll_capacity(cx))).await;
        let room = room.unwrap().unwrap().min(data.len());
        stream.send_data(data.split_to(room), false).unwrap();
    }
}

async fn a_waiter_beyond_the_bound_that_holds_up_nobody_waits_on(backend: Backend) {
    let app = serve(backend.layer()).await;
    let (held, mut data) = (backend.take().await, data(8 * MIB));
    let (mut stream, reply) = app.http2().await.start(post("7"), false);
    send(&mut stream, data.split_to(2 * MIB + 256 * KIB)).await;
    stream.send_data(data, true).unwrap();
    drop(held);
    reply.await.assert_ok("8388608");
}

#[tokio::test]
async fn the_handler_gets_the_size_hint_and_the_trailers() {
    let handler = async |body: Body| {
        let (hint, ended) = (body.size_hint().exact(), body.is_end_stream());
        let body = body.collect().await.unwrap();
        let sum = body.trailers().unwrap()["sum"].clone();
        assert!(body.to_bytes() == data(2 * MIB));
        format!("{hint:?} {ended} {sum:?}")
    };
    // All of it is read ahead, or all but the last byte.
    for bound in [2 * MIB, 2 * MIB - 1] {
        let backend = Backend::local();
        let layer = backend.layer().max_buffered(bound, usize::MAX);
        let app = App::serve(routing::post(handler).route_layer(layer)).await;
        let (held, connection) = (backend.take().await, app.http2().await);
        let (mut stream, reply) =
            connection.start(post("7").header("content-length", 2 * MIB), false);
        send(&mut stream, data(2 * MIB)).await;
        let trailers = [("sum".parse().unwrap(), "42".parse().unwrap())];
        stream
            .send_trailers(HeaderMap::from_iter(trailers))
            .unwrap();
        connection.fetch("seven").await;
        drop(held);
        reply.await.assert_ok(r#"Some(2097152) false "42""#);
    }
}

#[tokio::test]
async fn http1_is_told_to_continue_only_after_the_grant() {
    let backend = Backend::local();
    let head = "content-length: 4\r\nexpect: 100-continue\r\n\r\n";
    let mut status = [0; 12];
    let mut first_status = async |wait| {
        let route = routing::get(async |body: Bytes| body).route_layer(backend.layer().wait(wait));
        let mut socket = App::serve(route).await.send_raw(head).await;
        soon(socket.read_exact(&mut status)).await.unwrap();
        socket.shutdown().await.unwrap();
        status
    };
    assert_eq!(&first_status(Duration::MAX).await, b"HTTP/1.1 100");
    let _held = backend.take().await;
    assert_eq!(
        &first_status(Duration::from_millis(50)).await,
        b"HTTP/1.1 409"
    );
}

/// Calls a route in memory, where a paused clock shows that the layer has read all that it will.
async fn call(layer: &LockLayer<Path<u64>>, id: u64, body: Body) -> JoinHandle<Response> {
    let echo = routing::post(async |body: Body| body).route_layer(layer.clone());
    let mut app: Router = Router::new().route("/{id}", echo);
    let request = Request::post(format!("/{id}")).version(Version::HTTP_2);
    let response = app.call(request.body(body).unwrap());
    let response = tokio::spawn(async { response.await.unwrap() });
    sleep(Duration::from_millis(1)).await;
    response
}

#[tokio::test(start_paused = true)]
async fn an_error_reaches_the_handler_after_the_data_before_it() {
    let backend = Backend::local();
    let held = backend.take().await;
    let chunks = stream::iter([Ok("one"), Ok("two"), Err(io::Error::other("broken"))]);
    let response = call(&backend.layer(), 7, Body::from_stream(chunks)).await;
    drop(held);
    let mut body = response.await.unwrap().into_body().into_data_stream();
    assert_eq!(body.next().await.unwrap().unwrap(), "onetwo");
    assert_eq!(
        body.next().await.unwrap().unwrap_err().to_string(),
        "broken"
    );
}

#[tokio::test(start_paused = true)]
async fn memory_is_bounded_for_a_request_a_name_and_the_layer() {
    let backend = Backend::local();
    let layer = backend.layer().max_buffered(8 * KIB, 32 * KIB);
    let mut held = Vec::new();
    for id in 1..=3 {
        held.push(
            backend
                .locker
                .acquire(&format!("account:{id}"))
                .await
                .unwrap(),
        );
    }
    // The second round shows that the first has given everything back.
    for _ in 0..2 {
        let mut waiters = Vec::new();
        for (id, buffered) in [(1, 8), (1, 8), (1, 0), (2, 8), (2, 8), (3, 0)] {
            let read = Arc::new(AtomicUsize::new(0));
            let counter = Arc::clone(&read);
            let endless = stream::repeat_with(move || {
                counter.fetch_add(1, SeqCst);
                io::Result::Ok(data(KIB))
            });
            waiters.push(call(&layer, id, Body::from_stream(endless)).await);
            // With the frame that did not fit.
            assert_eq!(read.load(SeqCst), buffered + 1);
        }
        for waiter in waiters {
            waiter.abort();
            assert!(waiter.await.is_err());
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_waiter_makes_way_only_once_a_handlers_body_stalls() {
    let backend = Backend::local();
    let _held = backend.take().await;
    let layer = backend.layer().max_buffered(0, 0);
    let chunk = || io::Result::Ok("chunk");
    let waiter = call(&layer, 7, Body::from_stream(stream::repeat_with(chunk))).await;
    let slow = stream::repeat_with(chunk).take(30).then(async |chunk| {
        sleep(Duration::from_millis(100)).await;
        chunk
    });
    let stalling = Body::from_stream(slow.chain(stream::pending()));
    let echo = call(&layer, 8, stalling).await.await.unwrap();
    tokio::spawn(echo.into_body().collect());

    sleep(Duration::from_secs(3)).await;
    assert!(!waiter.is_finished());
    sleep(Duration::from_millis(510)).await;
    assert!(waiter.is_finished());
    assert_eq!(waiter.await.unwrap().status(), 409);
}

#[tokio::test]
async fn endless_empty_frames_do_not_prolong_the_wait() {
    let backend = Backend::local();
    let _held = backend.take().await;
    let layer = backend.layer().wait(Duration::from_millis(50));
    let empty = stream::repeat_with(|| io::Result::Ok(""));
    let response = call(&layer, 7, Body::from_stream(empty)).await;
    assert_eq!(response.await.unwrap().status(), 409);
}
