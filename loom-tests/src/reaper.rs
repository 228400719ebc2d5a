//! The reaper without its runtime: a model runs its loop, or one step of it, on a thread.

use crate::{
    clock::Clock,
    owner::NEVER,
    shard::Shard,
    sync::{Arc, Notify},
};

loom::lazy_static! {
    static ref BELL: Notify = Notify::new();
}

pub(crate) struct Reaper;

impl Reaper {
    pub(crate) fn new(_: &[Arc<Shard>], _: Clock) -> Self {
        Self
    }

    pub(crate) fn run_here(&self) {}

    pub(crate) fn call(&self) {
        BELL.notify_one();
    }

    /// Like the real task, this looks again only when it is called or due.
    pub(crate) async fn run(shard: &Shard) {
        loop {
            let due = Some(shard.reap()).filter(|due| *due != NEVER);
            tokio::select! {
                biased;
                () = BELL.notified() => {}
                () = Clock.sleep_until(due) => {}
            }
        }
    }
}
