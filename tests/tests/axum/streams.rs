//! Replies that take their lock along.

use std::{convert::Infallible, time::Duration};

use axum::{
    body::{Body, Bytes},
    http::{Method, StatusCode, header::CONTENT_LENGTH},
    routing::get,
};
use futures_util::{Stream, StreamExt, stream};
use lock_axum::Locked;
use tokio::{io::AsyncReadExt, sync::mpsc};

use crate::{
    app::{App, Script, soon},
    backend::Backend,
    on_every_backend,
};

on_every_backend!(
    a_stream_keeps_the_lock_and_ends_after_the_release,
    a_stream_of_declared_length_ends_after_the_release,
    a_stream_that_is_never_sent_frees_the_lock_first,
    a_loss_breaks_the_stream_off,
    leaving_mid_stream_frees_the_lock,
    a_stream_that_nobody_reads_ends_at_max_hold,
);

/// A body of `chunks` that keeps `lock`.
fn keeping(lock: Locked, chunks: impl Stream<Item = Bytes> + Send + 'static) -> Body {
    Body::from_stream(chunks.map(move |chunk| {
        let _kept = &lock;
        Ok::<_, Infallible>(chunk)
    }))
}

/// Has the handler stream whatever is sent, and gives the response once its head has arrived.
async fn start_stream(
    app: &App,
    script: &mut Script,
    length: Option<&'static str>,
) -> (mpsc::UnboundedSender<Bytes>, reqwest::Response) {
    let response = app.get("7");
    let (lock, handler) = script.next_with_lock().await;
    let (chunks, mut sent) = mpsc::unbounded_channel();
    let body = keeping(lock, stream::poll_fn(move |cx| sent.poll_recv(cx)));
    handler.respond((length.map(|length| [(CONTENT_LENGTH, length)]), body));
    (chunks, soon(response).await.unwrap().unwrap())
}

async fn a_stream_keeps_the_lock_and_ends_after_the_release(backend: Backend) {
    let (app, mut script) = App::scripted(backend.layer()).await;
    for _ in 0..20 {
        let (chunks, mut response) = start_stream(&app, &mut script, None).await;
        chunks.send("first".into()).unwrap();
        assert_eq!(soon(response.chunk()).await.unwrap().unwrap(), "first");
        assert!(!backend.is_free().await);
        drop(chunks);
        assert_eq!(soon(response.chunk()).await.unwrap(), None);
        assert!(backend.is_free().await);
    }
}

async fn a_stream_of_declared_length_ends_after_the_release(backend: Backend) {
    let (app, mut script) = App::scripted(backend.layer()).await;
    for _ in 0..20 {
        let (chunks, response) = start_stream(&app, &mut script, Some("6")).await;
        chunks.send("one".into()).unwrap();
        chunks.send("two".into()).unwrap();
        assert_eq!(soon(response.text()).await.unwrap(), "onetwo");
        assert!(backend.is_free().await);
    }
}

async fn a_stream_that_is_never_sent_frees_the_lock_first(backend: Backend) {
    for (method, status) in [
        (Method::HEAD, StatusCode::OK),
        (Method::GET, StatusCode::NO_CONTENT),
    ] {
        let handler = async move |lock| (status, keeping(lock, stream::pending()));
        let app = App::serve(get(handler).route_layer(backend.layer())).await;
        for _ in 0..20 {
            let response = soon(app.request(method.clone(), "7").send()).await.unwrap();
            assert_eq!(response.status(), status);
            assert!(backend.is_free().await);
        }
    }
}

async fn a_loss_breaks_the_stream_off(backend: Backend) {
    let (app, mut script) = App::scripted(backend.layer()).await;
    let (chunks, response) = start_stream(&app, &mut script, None).await;
    backend.lose_leases().await;
    assert!(soon(response.text()).await.is_err());
    assert!(chunks.is_closed());
}

async fn leaving_mid_stream_frees_the_lock(backend: Backend) {
    let (app, mut script) = App::scripted(backend.layer()).await;
    let (_chunks, response) = start_stream(&app, &mut script, None).await;
    drop(response);
    drop(backend.take().await);
}

async fn a_stream_that_nobody_reads_ends_at_max_hold(backend: Backend) {
    let endless = async |lock| keeping(lock, stream::repeat(Bytes::from_static(&[0; 65_536])));
    let layer = backend.layer().max_hold(Duration::from_millis(300));
    let app = App::serve(get(endless).route_layer(layer)).await;
    let mut socket = app.send_raw("\r\n").await;
    // One byte shows that the lock was granted.
    soon(socket.read_u8()).await.unwrap();
    drop(backend.take().await);
}
