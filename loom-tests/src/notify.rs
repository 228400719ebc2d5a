//! The part of tokio's `Notify` that the locker uses, over a loom mutex.
//!
//! 1. `notify_one` wakes the future that has waited longest. If none waits, it stores one permit,
//!    which the next future takes at its first poll.
//! 2. `notify_waiters` completes every future that was made before it, polled or not, and stores
//!    no permit.
//! 3. A future that `notify_one` chose passes that on if it is dropped unfinished.

use std::{
    collections::BTreeMap,
    mem::take,
    pin::Pin,
    task::{Context, Poll, Waker},
};

use loom::sync::Mutex;

#[derive(Default)]
pub(crate) struct Notify(Mutex<State>);

#[derive(Default)]
struct State {
    permit: bool,
    broadcasts: usize,
    arrivals: usize,
    waiting: BTreeMap<usize, Waker>,
    chosen: Vec<usize>,
}

impl Notify {
    pub(crate) fn new() -> Self {
        Self::default()
    }

    pub(crate) fn notified(&self) -> Notified<'_> {
        Notified {
            notify: self,
            broadcasts: self.0.lock().unwrap().broadcasts,
            arrival: None,
        }
    }

    pub(crate) fn notify_one(&self) {
        let mut state = self.0.lock().unwrap();
        let Some((arrival, waker)) = state.waiting.pop_first() else {
            state.permit = true;
            return;
        };
        state.chosen.push(arrival);
        drop(state);
        waker.wake();
    }

    pub(crate) fn notify_waiters(&self) {
        let mut state = self.0.lock().unwrap();
        state.broadcasts += 1;
        let waiting = take(&mut state.waiting);
        drop(state);
        waiting.into_values().for_each(Waker::wake);
    }
}

pub(crate) struct Notified<'a> {
    notify: &'a Notify,
    broadcasts: usize,
    /// From the first poll until it finishes.
    arrival: Option<usize>,
}

impl Future for Notified<'_> {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let mut state = self.notify.0.lock().unwrap();
        let notified = state.broadcasts != self.broadcasts
            || match self.arrival {
                Some(arrival) => state.chosen.contains(&arrival),
                None => take(&mut state.permit),
            };
        if notified {
            self.arrival = None;
            return Poll::Ready(());
        }
        state.arrivals += 1;
        let arrival = *self.arrival.get_or_insert(state.arrivals);
        state.waiting.insert(arrival, cx.waker().clone());
        Poll::Pending
    }
}

impl Drop for Notified<'_> {
    fn drop(&mut self) {
        let Some(arrival) = self.arrival else { return };
        let mut state = self.notify.0.lock().unwrap();
        state.waiting.remove(&arrival);
        if state.chosen.contains(&arrival) {
            drop(state);
            self.notify.notify_one();
        }
    }
}
