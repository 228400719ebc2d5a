//! Request bodies over HTTP/2, where the streams of a connection share one flow-control window.
//!
//! A waiter's unread body fills that window, and so keeps a running handler's body from arriving.
//!
//! 1. A waiter therefore reads its body into memory, as far as the bounds allow.
//! 2. Beyond them it stops reading. That is harmless unless a handler needs the same connection,
//!    which a request does not reveal. So it gives up its wait only when a handler's body stalls.
//! 3. The handler gets the same bytes, and then the same trailers or error.

use std::{
    mem::take,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use axum::{
    Error,
    body::{Body, Bytes},
    http::Version,
};
use futures_util::future::poll_fn;
use http_body::{Body as _, Frame, SizeHint};
use tokio::{
    runtime::Handle,
    sync::Notify,
    task::coop::consume_budget,
    time::{Instant, Sleep, sleep},
};

use crate::{
    budget::{Budget, Share},
    waiters::Waiter,
};

/// How long a body must bring nothing to count as stalled.
const STALL: Duration = Duration::from_millis(250);

/// What the uploads of one layer share.
#[derive(Clone)]
pub(crate) struct Uploads {
    per_request: usize,
    memory: Budget,
    stalled: Arc<Notify>,
}

impl Uploads {
    pub(crate) fn new(per_request: usize, total: usize) -> Self {
        Self {
            per_request: per_request.min(total).min(isize::MAX as usize),
            memory: Budget::new(total),
            stalled: Arc::default(),
        }
    }

    /// Takes over `body` if it has data to come through a shared window. Over HTTP/1 an unread
    /// body holds up nobody, and reading it would answer `Expect: 100-continue` before the grant.
    pub(crate) fn adopt(&self, version: Version, body: &mut Body) -> Option<Box<Upload>> {
        (version >= Version::HTTP_2 && !body.is_end_stream()).then(|| {
            Box::new(Upload {
                uploads: self.clone(),
                buffer: Vec::new(),
                shares: Vec::new(),
                next: None,
                rest: Some(take(body)),
                timer: None,
                progressed: false,
            })
        })
    }

    fn per_name(&self) -> usize {
        self.per_request.max(self.memory.limit() / 2)
    }
}

/// A body that consists of `buffer`, `next` and `rest`, in that order.
pub(crate) struct Upload {
    uploads: Uploads,
    /// A copy, since each of many tiny frames could keep a large allocation alive.
    buffer: Vec<u8>,
    /// They cover the capacity of `buffer`.
    shares: Vec<Share>,
    /// What ended the reading ahead: trailers, an error, or data that did not fit.
    next: Option<Result<Frame<Bytes>, Error>>,
    /// `None` once it has ended.
    rest: Option<Body>,
    /// Ticks from the first time that the handler has to wait for `rest`.
    timer: Option<Pin<Box<Sleep>>>,
    /// Whether a frame has come since the last tick.
    progressed: bool,
}

impl Upload {
    /// Reads ahead, and resolves if the waiter should make way for a handler. Cancel safe.
    pub(crate) async fn until_in_the_way(&mut self, waiter: &mut Waiter<'_>) {
        while self.next.is_none() && self.rest.is_some() {
            // A body that is always ready must not keep the task from its lock and its timers.
            consume_budget().await;
            self.next = poll_fn(|cx| self.poll_rest(cx)).await;
            if let Some(data) = self.next_data().cloned()
                && self.make_room(data.len(), waiter).is_some()
            {
                self.buffer.extend_from_slice(&data);
                self.next = None;
            }
        }
        if self.next_data().is_none() || self.rest.as_ref().is_none_or(Body::is_end_stream) {
            return std::future::pending().await;
        }
        // A stall that began before the reading stopped is not this request's doing.
        sleep(STALL).await;
        self.uploads.stalled.notified().await;
    }

    fn next_data(&self) -> Option<&Bytes> {
        self.next.as_ref()?.as_ref().ok()?.data_ref()
    }

    fn make_room(&mut self, more: usize, waiter: &mut Waiter<'_>) -> Option<()> {
        let (length, limit) = (self.buffer.len(), self.uploads.per_request);
        let needed = length.checked_add(more).filter(|sum| *sum <= limit)?;
        if needed > self.buffer.capacity() {
            let capacity = needed.next_power_of_two().min(limit);
            let growth = capacity - self.buffer.capacity();
            let share = self.uploads.memory.take(growth)?;
            waiter.reserve(growth, self.uploads.per_name())?;
            self.buffer.try_reserve_exact(capacity - length).ok()?;
            self.shares.push(share);
        }
        Some(())
    }

    fn poll_rest(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        let Some(rest) = &mut self.rest else {
            return Poll::Ready(None);
        };
        let polled = Pin::new(rest).poll_frame(cx);
        if matches!(polled, Poll::Ready(None)) {
            self.rest = None;
        }
        polled
    }

    /// Tells the waiters at each tick that the handler's body has brought nothing since the last.
    fn watch_for_stall(&mut self, cx: &mut Context<'_>) {
        // A handler may read its body on a thread where making a timer would panic.
        if self.timer.is_none() && Handle::try_current().is_ok() {
            self.timer = Some(Box::pin(sleep(STALL)));
            self.progressed = false;
        }
        while let Some(timer) = &mut self.timer
            && timer.as_mut().poll(cx).is_ready()
        {
            if !take(&mut self.progressed) {
                self.uploads.stalled.notify_waiters();
            }
            timer.as_mut().reset(Instant::now() + STALL);
        }
    }
}

impl http_body::Body for Upload {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        if !self.buffer.is_empty() {
            // From here on the memory is the handler's, as any that it reads would be.
            self.shares.clear();
            return Poll::Ready(Some(Ok(Frame::data(take(&mut self.buffer).into()))));
        }
        if let Some(next) = self.next.take() {
            return Poll::Ready(Some(next));
        }
        let polled = self.poll_rest(cx);
        match polled {
            Poll::Ready(_) => self.progressed = true,
            Poll::Pending => self.watch_for_stall(cx),
        }
        polled
    }

    fn is_end_stream(&self) -> bool {
        self.buffer.is_empty()
            && self.next.is_none()
            && self.rest.as_ref().is_none_or(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        let read = (self.buffer.len() + self.next_data().map_or(0, Bytes::len)) as u64;
        let rest = (self.rest.as_ref()).map_or(SizeHint::with_exact(0), Body::size_hint);
        let mut hint = SizeHint::new();
        hint.set_lower(rest.lower().saturating_add(read));
        if let Some(upper) = rest.upper().and_then(|upper| upper.checked_add(read)) {
            hint.set_upper(upper);
        }
        hint
    }
}
