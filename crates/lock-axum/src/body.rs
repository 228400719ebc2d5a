//! The body of a response whose lock outlives its handler.

use std::{
    convert::Infallible,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use axum::{
    Error,
    body::{Body, Bytes},
    http::header::CONTENT_LENGTH,
    response::Response,
};
use futures_util::{FutureExt, stream};
use http_body::{Body as _, Frame, SizeHint};
use tokio::task::JoinHandle;

use crate::{LockRejection, locked::Grant, rejection::aborted};

/// The task that holds the lock. `Ok` means that it was held until it was let go.
type Release = JoinHandle<Result<(), LockRejection>>;

/// Makes the body fail if the lock is lost, and end only after the release if it kept the lock.
pub(crate) fn guard(response: Response, grant: Arc<Grant>, release: Release) -> Response {
    let length = response.headers().get(CONTENT_LENGTH);
    let unsent = length.and_then(|length| length.to_str().ok()?.parse().ok());
    response.map(|body| {
        Body::new(Guarded {
            body: Some(body),
            unsent,
            last: None,
            grant,
            release: Some(release),
        })
    })
}

/// Drops a streaming body that will never be sent, along with any lock that it keeps.
pub(crate) fn discard_stream(response: &mut Response) {
    if response.body().size_hint().exact().is_none() {
        // Not `Body::empty()`, from which axum would conclude a length of zero.
        *response.body_mut() = Body::from_stream(stream::empty::<Result<Bytes, Infallible>>());
    }
}

struct Guarded {
    /// Dropped as soon as it has no more to give.
    body: Option<Body>,
    /// What is left of a declared length. The server does not poll past it.
    unsent: Option<usize>,
    /// The frame that completes the response, while it waits for the release.
    last: Option<Frame<Bytes>>,
    grant: Arc<Grant>,
    release: Option<Release>,
}

impl Guarded {
    /// Pending while the lock is being released, and an error if it turns out to have been lost.
    fn poll_lock(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), LockRejection>> {
        let Some(release) = &mut self.release else {
            return Poll::Ready(Ok(()));
        };
        let Poll::Ready(outcome) = release.poll_unpin(cx) else {
            let held = self.grant.is_kept() && !self.grant.has_ended();
            return if held {
                Poll::Ready(Ok(()))
            } else {
                Poll::Pending
            };
        };
        self.release = None;
        Poll::Ready(outcome.unwrap_or_else(aborted))
    }

    /// Whether the client has the whole response once it has `frame`.
    fn completes(&mut self, frame: &Frame<Bytes>) -> bool {
        let Some(data) = frame.data_ref() else {
            return true;
        };
        self.unsent = self.unsent.map(|unsent| unsent.saturating_sub(data.len()));
        self.unsent == Some(0) || self.body.as_ref().is_none_or(Body::is_end_stream)
    }
}

impl http_body::Body for Guarded {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        loop {
            if let Err(lost) = ready!(self.poll_lock(cx)) {
                (self.body, self.last) = (None, None);
                return Poll::Ready(Some(Err(Error::new(lost))));
            }
            let Some(body) = &mut self.body else {
                return Poll::Ready(self.last.take().map(Ok));
            };
            match ready!(Pin::new(body).poll_frame(cx)).transpose()? {
                Some(frame) if !self.completes(&frame) => return Poll::Ready(Some(Ok(frame))),
                last => (self.body, self.last) = (None, last),
            }
        }
    }

    fn size_hint(&self) -> SizeHint {
        self.body.as_ref().map(Body::size_hint).unwrap_or_default()
    }
}
