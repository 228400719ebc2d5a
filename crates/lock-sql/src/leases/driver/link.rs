//! What the driver and the task of one connection share.

use std::{
    future::poll_fn,
    sync::{Arc, Mutex},
    task::Poll,
    time::Instant,
};

use crate::{
    leases::{
        claim::Deadline,
        rules::{Job, LinkId},
        task::SharedTask,
    },
    sync::lock,
};

pub(super) struct Link {
    pub(super) id: LinkId,
    pub(super) deadline: Deadline,
    pub(super) task: Arc<SharedTask>,
    /// Whoever changes it wakes the task.
    inbox: Mutex<Inbox>,
}

#[derive(Default)]
struct Inbox {
    job: Option<Job>,
    interrupted: bool,
    closed: bool,
}

impl Link {
    pub(super) fn new(id: LinkId, now: Instant) -> Arc<Self> {
        Arc::new(Self {
            id,
            deadline: Arc::new(Mutex::new(now)),
            task: Arc::default(),
            inbox: Mutex::default(),
        })
    }

    pub(super) fn post(&self, job: Job) {
        let mut inbox = lock(&self.inbox);
        (inbox.job, inbox.interrupted) = (Some(job), false);
    }

    pub(super) fn interrupt(&self) {
        lock(&self.inbox).interrupted = true;
    }

    pub(super) fn close(&self) {
        lock(&self.inbox).closed = true;
        self.task.wake();
    }

    pub(super) async fn next_job(&self) -> Job {
        self.next(|inbox| inbox.job.take()).await
    }

    pub(super) async fn interrupted(&self) {
        self.next(|inbox| inbox.interrupted.then_some(())).await;
    }

    async fn next<T>(&self, take: impl Fn(&mut Inbox) -> Option<T>) -> T {
        poll_fn(|_| take(&mut lock(&self.inbox)).map_or(Poll::Pending, Poll::Ready)).await
    }

    /// `None` if the rules close the connection first.
    pub(super) async fn unless_closed<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            () = self.next(|inbox| inbox.closed.then_some(())) => None,
            done = work => Some(done),
        }
    }
}
