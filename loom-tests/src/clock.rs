//! A clock that moves only when a model moves it, which is a step that loom schedules.

use std::{
    future::{pending, poll_fn},
    mem::take,
    sync::LazyLock,
    task::{Poll, Waker},
    time::Duration,
};

use loom::sync::Mutex;
use tokio::time::Instant;

use crate::owner::Tick;

loom::lazy_static! {
    static ref TIME: Mutex<(Tick, Vec<Waker>)> = Mutex::default();
}

#[derive(Clone, Copy)]
pub(crate) struct Clock;

impl Clock {
    pub(crate) fn start() -> Self {
        Self
    }

    pub(crate) fn now(&self) -> Tick {
        TIME.lock().unwrap().0
    }

    pub(crate) fn is_near(&self, _: Tick) -> bool {
        true
    }

    pub(crate) fn set(&self, now: Tick) {
        let mut time = TIME.lock().unwrap();
        time.0 = now;
        let sleepers = take(&mut time.1);
        drop(time);
        sleepers.into_iter().for_each(Waker::wake);
    }

    pub(crate) fn instant(&self, tick: Tick) -> Instant {
        static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
        *EPOCH + Duration::from_nanos(tick.unsigned_abs())
    }

    pub(crate) async fn sleep_until(&self, tick: Option<Tick>) {
        let Some(tick) = tick else {
            return pending().await;
        };
        let sleep = poll_fn(|cx| {
            let (now, sleepers) = &mut *TIME.lock().unwrap();
            if *now >= tick {
                return Poll::Ready(());
            }
            sleepers.push(cx.waker().clone());
            Poll::Pending
        });
        sleep.await;
    }
}
