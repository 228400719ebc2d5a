//! The course of one request: name, acquire, handler, release.

use std::{
    convert::Infallible,
    fmt,
    future::{poll_fn, ready},
    panic::{AssertUnwindSafe, resume_unwind},
    pin::pin,
    sync::Arc,
    task::{Context, Poll},
    thread,
};

use axum::{
    body::Body,
    extract::{FromRequestParts, Request},
    http::{Method, StatusCode},
    response::{IntoResponse, Response},
};
use futures_util::{
    FutureExt,
    future::{BoxFuture, poll_immediate},
};
use lock_core::LockError;
use tokio::task::JoinHandle;
use tokio_util::task::TaskTracker;
use tower_layer::Layer;
use tower_service::Service;
use tracing::Instrument;

use crate::{
    LockLayer, LockRejection,
    acquire::Acquire,
    body,
    budget::Share,
    hold::{EVENTS, Hold},
    locked::Grant,
    rejection::aborted,
};

/// The service that [`LockLayer`] makes. It is always ready: a request claims capacity in the
/// inner service only once it has its lock.
pub struct LockService<S, X, T = ()>(Arc<Route<S, X, T>>);

struct Route<S, X, T> {
    layer: LockLayer<X, T>,
    inner: S,
}

impl<S, X, T: Clone> Layer<S> for LockLayer<X, T> {
    type Service = LockService<S, X, T>;

    fn layer(&self, inner: S) -> Self::Service {
        let layer = self.clone();
        LockService(Arc::new(Route { layer, inner }))
    }
}

impl<S, X, T> Service<Request> for LockService<S, X, T>
where
    S: Service<Request, Response: IntoResponse, Error = Infallible, Future: Send>,
    S: Clone + Send + Sync + 'static,
    X: FromRequestParts<T> + 'static,
    T: Send + Sync + 'static,
{
    type Response = Response;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request) -> Self::Future {
        let route = Arc::clone(&self.0);
        let (mut parts, mut body) = request.into_parts();
        Box::pin(async move {
            let Route { layer, inner } = &*route;
            let name = match X::from_request_parts(&mut parts, &layer.state).await {
                Ok(extracted) => (layer.name)(extracted),
                Err(rejection) => return Ok(rejection.into_response()),
            };
            let Some(name) = name else {
                let request = Request::from_parts(parts, body);
                return Ok(Box::pin(call(inner.clone(), request)).await);
            };
            let mut upload = layer.uploads.adopt(parts.version, &mut body);
            let acquire = Acquire {
                locker: &*layer.locker,
                name: &name,
                wait: layer.wait,
                waiters: &layer.waiters,
            };
            let lease = match acquire.run(upload.as_deref_mut()).await {
                Ok(lease) => lease,
                Err(error) => {
                    let error = match error {
                        LockError::TimedOut { .. } => EVENTS.counted(error),
                        _ => error,
                    };
                    return Ok((layer.reject)(LockRejection::refused(error)));
                }
            };

            let outer = parts.extensions.remove::<Arc<Grant>>();
            let outer = outer.filter(|outer| !outer.has_ended());
            let stacked = outer.is_some();
            let hold = Hold::new(name, lease, outer, layer.max_hold);
            // Only now, or the waiters for one name would take the places that other names need.
            let Some(place) = layer.handlers.take(1) else {
                drop(upload);
                let rejection = Box::pin(hold.turn_away(layer.handlers.limit())).await;
                return Ok((layer.reject)(rejection));
            };
            parts.extensions.insert(Arc::clone(&hold.grant));
            let request = Request::from_parts(parts, upload.map_or(body, Body::new));
            let mut handler = Box::pin(handle(inner.clone(), request, place));

            let outcome = match poll_immediate(&mut handler).await {
                // A handler that never waits needs no task and no timer.
                Some(Ok(response)) if !hold.grant.is_kept() => hold.end(Ok(response)).await,
                first_poll => {
                    let handler = match first_poll {
                        Some(done) => {
                            // One that panicked still has its place.
                            drop(handler);
                            ready(done).left_future()
                        }
                        None => handler.right_future(),
                    };
                    // Boxed, or its timers would be copied at each step of a spawn.
                    let rest = Box::pin(finish(handler, hold, layer.tracker.clone()));
                    if stacked {
                        // The outer layer has a task for this, and stops the handler by a drop.
                        rest.await
                    } else {
                        // Nothing that happens to this future can now stop or stall the handler.
                        // A spawn at its drop would not do: a server can keep it and not poll it.
                        spawn(layer.tracker.as_ref(), rest)
                            .await
                            .unwrap_or_else(aborted)
                    }
                }
            };
            Ok(outcome.unwrap_or_else(&*layer.reject))
        })
    }
}

async fn call<S>(mut inner: S, request: Request) -> Response
where
    S: Service<Request, Response: IntoResponse, Error = Infallible>,
{
    let Ok(()) = poll_fn(|cx| inner.poll_ready(cx)).await;
    let Ok(response) = inner.call(request).await;
    response.into_response()
}

/// Calls the inner service, and catches its panic. The place is free before the lock is, so that
/// the next holder finds it.
fn handle<S>(
    inner: S,
    request: Request,
    place: Share,
) -> impl Future<Output = thread::Result<Response>>
where
    S: Service<Request, Response: IntoResponse, Error = Infallible>,
{
    let is_head = request.method() == Method::HEAD;
    let handler = call(inner, request).map(move |mut response| {
        drop(place);
        let bodiless = [StatusCode::NO_CONTENT, StatusCode::NOT_MODIFIED];
        if is_head || bodiless.contains(&response.status()) {
            body::discard_stream(&mut response);
        }
        response
    });
    AssertUnwindSafe(handler).catch_unwind()
}

/// Runs the rest of the handler under its lock, then releases the lock or leaves it to a task.
async fn finish(
    handler: impl Future<Output = thread::Result<Response>>,
    hold: Hold,
    tracker: Option<TaskTracker>,
) -> Result<Response, LockRejection> {
    // By reference, since each future that it passes through would make room for a copy. The block
    // drops the handler before the lock is freed.
    let outcome = { hold.during(pin!(handler)).await };
    let response = match outcome {
        Ok(Ok(response)) => response,
        Ok(Err(panic)) => {
            // Awaited, so that the lock is free before an outer layer answers for the panic.
            let _ = hold.end(Ok(())).await;
            resume_unwind(panic)
        }
        Err(stopped) => return hold.end(Err(stopped)).await,
    };
    if !hold.grant.is_kept() {
        return hold.end(Ok(response)).await;
    }

    if let Err(lost) = hold.confirm().await {
        return hold.end(Err(lost)).await;
    }
    let grant = Arc::clone(&hold.grant);
    let release = spawn(tracker.as_ref(), async move {
        let outcome = hold.during(hold.grant.until_let_go()).await;
        hold.end(outcome).await
    });
    Ok(body::guard(response, grant, release))
}

fn spawn<F>(tracker: Option<&TaskTracker>, work: F) -> JoinHandle<F::Output>
where
    F: Future<Output: Send> + Send + 'static,
{
    match tracker {
        Some(tracker) => tracker.spawn(work.in_current_span()),
        None => tokio::spawn(work.in_current_span()),
    }
}

impl<S, X, T> Clone for LockService<S, X, T> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<S, X, T> fmt::Debug for LockService<S, X, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("LockService").field(&self.0.layer).finish()
    }
}
