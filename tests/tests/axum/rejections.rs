//! Each status, and when it comes.

use std::{future::pending, sync::Arc, time::Duration};

use axum::{
    Router,
    body::Body,
    extract::Path,
    http::{Request, StatusCode},
    routing::get,
};
use lock_axum::{LockLayer, LockRejection::Unavailable, Locked};
use lock_core::{Lease, LockError, Locker, Result};
use tokio::{sync::Notify, task::JoinHandle, time::Instant};
use tower_service::Service;

use crate::{
    app::{App, soon},
    backend::{Backend, Store},
    on_every_backend,
};

const BRIEFLY: Duration = Duration::from_millis(50);

on_every_backend!(a_held_lock_is_409, a_bad_name_is_400);

async fn a_held_lock_is_409(backend: Backend) {
    let _held = backend.take().await;
    for wait in [Duration::ZERO, BRIEFLY] {
        let (app, script) = App::scripted(backend.layer().wait(wait)).await;
        app.fetch("7").await.assert_rejected(409);
        assert!(script.is_idle());
    }
}

async fn a_bad_name_is_400(backend: Backend) {
    let layer = LockLayer::new(backend.locker, |Path(count)| "account".repeat(count));
    let app = App::serve(get("done").route_layer(layer)).await;
    app.fetch("0").await.assert_rejected(400);
    app.fetch("1000").await.assert_rejected(400);
    app.fetch("1").await.assert_ok("done");
}

#[tokio::test]
async fn a_broken_directory_is_503() {
    let backend = Backend::file().await;
    let Store::Directory(dir) = &backend.store else {
        unreachable!()
    };
    backend.lose_leases().await;
    std::fs::write(dir.path().join("locks"), "no longer a directory").unwrap();
    let (app, script) = App::scripted(backend.layer()).await;
    app.fetch("7").await.assert_rejected(503);
    assert!(script.is_idle());
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_silent_or_unreachable_postgres_is_503() {
    let backend = Backend::postgres().await;
    let (hasty, _) = App::scripted(backend.layer().wait(BRIEFLY)).await;
    let (patient, _) = App::scripted(backend.layer()).await;
    let Store::Server(proxy) = backend.store else {
        unreachable!()
    };
    proxy.silence();
    hasty.fetch("7").await.assert_rejected(503);
    drop(proxy);
    patient.fetch("8").await.assert_rejected(503);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_release_that_postgres_never_confirms_is_500() {
    let backend = Backend::postgres_with_session_timeout(Duration::from_secs(3600)).await;
    let layer = backend.layer().max_hold(BRIEFLY);
    let Store::Server(proxy) = backend.store else {
        unreachable!()
    };
    let proxy = Arc::new(proxy);
    let app = App::serve(get(async move || proxy.silence()).route_layer(layer)).await;
    app.fetch("7").await.assert_rejected(500);
}

fn hung_layer() -> LockLayer<Path<u64>> {
    LockLayer::new(Arc::new(HangsAt(Instant::now())), |_| "account").wait(Duration::MAX)
}

#[tokio::test]
async fn the_wait_ends_when_the_backend_hangs() {
    for wait in [Duration::ZERO, BRIEFLY] {
        let (app, _) = App::scripted(hung_layer().wait(wait)).await;
        app.fetch("7").await.assert_rejected(503);
    }
}

/// A backend with no room, until the test makes some.
struct Full {
    locker: Arc<dyn Locker>,
    refused: Notify,
    room: Notify,
}

#[async_trait::async_trait]
impl Locker for Full {
    async fn acquire(&self, name: &str) -> Result<Box<dyn Lease>> {
        self.room.notified().await;
        self.locker.acquire(name).await
    }

    async fn try_acquire(&self, name: &str) -> Result<Option<Box<dyn Lease>>> {
        self.refused.notify_one();
        Err(LockError::at_capacity(name, 1, "it is full"))
    }
}

fn full_layer() -> (LockLayer<Path<u64>>, Arc<Full>) {
    let full = Arc::new(Full {
        locker: Backend::local().locker,
        refused: Notify::new(),
        room: Notify::new(),
    });
    (LockLayer::new(full.clone(), |_| "account"), full)
}

#[tokio::test]
async fn a_locker_that_stays_full_is_503() {
    for wait in [Duration::ZERO, BRIEFLY] {
        let layer = full_layer().0.wait(wait).on_rejection(|rejection| {
            let full = matches!(rejection, Unavailable(LockError::AtCapacity { .. }));
            assert!(full, "{rejection:?}");
            rejection
        });
        let (app, _) = App::scripted(layer).await;
        app.http2().await.fetch("7").await.assert_rejected(503);
    }
}

/// Calls a route in memory, since a paused clock does not wait for sockets.
fn call(layer: LockLayer<Path<u64>>) -> JoinHandle<StatusCode> {
    let mut app: Router = Router::new().route("/{id}", get("done").route_layer(layer));
    let response = app.call(Request::get("/7").body(Body::empty()).unwrap());
    tokio::spawn(async { response.await.unwrap().status() })
}

#[tokio::test(start_paused = true)]
async fn a_refused_try_does_not_end_the_wait_for_room() {
    let (layer, full) = full_layer();
    let status = call(layer);
    soon(full.refused.notified()).await;
    full.room.notify_one();
    assert_eq!(status.await.unwrap(), 200);
}

/// A backend whose locks are all held, and that answers until the given time.
struct HangsAt(Instant);

#[async_trait::async_trait]
impl Locker for HangsAt {
    async fn acquire(&self, _: &str) -> Result<Box<dyn Lease>> {
        pending().await
    }

    async fn try_acquire(&self, _: &str) -> Result<Option<Box<dyn Lease>>> {
        if Instant::now() >= self.0 {
            pending::<()>().await;
        }
        Ok(None)
    }
}

#[tokio::test(start_paused = true)]
async fn a_backend_that_hangs_during_the_wait_is_503() {
    for (seconds, status) in [(3, 503), (6, 409)] {
        let start = Instant::now();
        let locker = Arc::new(HangsAt(start + Duration::from_secs(seconds)));
        let layer = LockLayer::new(locker, |_| "account");
        assert_eq!(call(layer).await.unwrap(), status);
        assert_eq!(start.elapsed(), Duration::from_secs(5));
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_silent_postgres_is_503_behind_an_earlier_request_too() {
    let backend = Backend::postgres().await;
    let Store::Server(proxy) = &backend.store else {
        unreachable!()
    };
    proxy.silence();
    is_503_behind_an_earlier_request(&backend).await;
}

async fn is_503_behind_an_earlier_request(backend: &Backend) {
    let (patient, _) = App::scripted(backend.layer()).await;
    let _earlier = patient.get("7");
    patient.until_in_flight(1).await;
    for wait in [BRIEFLY, Duration::ZERO] {
        let (app, _) = App::scripted(backend.layer().wait(wait)).await;
        app.http2().await.fetch("7").await.assert_rejected(503);
    }
}

#[test]
fn a_file_system_that_hangs_is_503() {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_all().max_blocking_threads(1);
    runtime.build().unwrap().block_on(async {
        let backend = Backend::file().await;
        // No file operation returns while the only blocking thread is taken.
        let (_hung, gate) = std::sync::mpsc::channel::<()>();
        tokio::task::spawn_blocking(move || gate.recv());
        let (app, _) = App::scripted(backend.layer().wait(BRIEFLY)).await;
        app.http2().await.fetch("7").await.assert_rejected(503);
    });
}

#[tokio::test]
async fn a_failed_extractor_gives_its_own_rejection_and_asks_for_no_lock() {
    let (app, _) = App::scripted(hung_layer()).await;
    let bare = App::serve(get(async |_: Path<u64>| ())).await;
    let (reply, own) = (app.fetch("seven").await, bare.fetch("seven").await);
    assert_eq!((reply.status, reply.body), (400, own.body));
}

#[tokio::test]
async fn the_response_to_a_rejection_can_be_replaced() {
    let backend = Backend::local();
    let _held = backend.take().await;
    let layer = backend.layer().wait(Duration::ZERO);
    let layer = layer.on_rejection(|rejection| (StatusCode::LOCKED, format!("{rejection:?}")));
    let reply = App::scripted(layer).await.0.fetch("7").await;
    assert_eq!((reply.status, reply.body.as_str()), (423, "Busy"));
}

#[tokio::test]
async fn locked_without_the_layer_says_so() {
    let reply = App::serve(get(async |_: Locked| ())).await.fetch("7").await;
    reply.assert_rejected(500);
    assert!(reply.body.contains("no `LockLayer`"), "{reply:?}");
}
