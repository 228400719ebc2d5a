//! A task on the library's runtime that another thread can poll too.

use std::{
    future::poll_fn,
    pin::pin,
    sync::{Arc, Mutex, OnceLock},
    task::{Context, Poll, Waker},
};

use futures_util::future::BoxFuture;
use tokio::{runtime::Handle, task::coop::unconstrained};

use crate::sync::lock;

#[derive(Default)]
pub(super) struct SharedTask {
    future: Mutex<Option<BoxFuture<'static, ()>>>,
    waker: OnceLock<Waker>,
}

impl SharedTask {
    pub(super) fn spawn(self: &Arc<Self>, runtime: &Handle, future: BoxFuture<'static, ()>) {
        *lock(&self.future) = Some(future);
        let task = Arc::clone(self);
        runtime.spawn(poll_fn(move |cx| {
            task.waker.get_or_init(|| cx.waker().clone());
            poll(&mut lock(&task.future), cx)
        }));
    }

    /// Before its first poll, a task needs no waking.
    pub(super) fn wake(&self) {
        self.waker.get().inspect(|waker| waker.wake_by_ref());
    }

    /// Polls the task on this thread, which saves waking the runtime's to send a statement. The
    /// answer still wakes the runtime, so nothing waits for this thread afterwards.
    pub(super) fn poll_here(&self, runtime: &Handle) {
        let (Some(waker), Ok(mut future)) = (self.waker.get(), self.future.try_lock()) else {
            return self.wake();
        };
        let _runtime = runtime.enter();
        // Out of this task's budget, the wake-up would wait until this thread next yields.
        let once = pin!(unconstrained(poll_fn(|cx| poll(&mut future, cx))));
        if once.poll(&mut Context::from_waker(waker)).is_ready() {
            self.wake();
        }
    }
}

fn poll(slot: &mut Option<BoxFuture<'static, ()>>, cx: &mut Context<'_>) -> Poll<()> {
    if let Some(future) = slot {
        std::task::ready!(future.as_mut().poll(cx));
    }
    *slot = None;
    Poll::Ready(())
}
