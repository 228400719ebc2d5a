//! The task that looks at deadlines when nobody else does.
//!
//! A runtime can stop, or stand still, at any time without our being told. So each runtime that
//! has waiters runs the task too, and any one of them is enough. With one runtime there is one.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use tokio::{
    runtime::{Handle, Id},
    sync::Notify,
};

use crate::{clock::Clock, owner::NEVER, shard::Shard, table::Table};

/// The locker's end. Dropping it ends the tasks.
pub(crate) struct Reaper(Arc<Shared>);

struct Shared {
    shards: Vec<Arc<Shard>>,
    clock: Clock,
    /// Each task's runtime, and the bell that wakes it.
    tasks: Mutex<Vec<(Id, Arc<Notify>)>>,
}

impl Reaper {
    pub(crate) fn new(shards: &[Arc<Shard>], clock: Clock) -> Self {
        Self(Arc::new(Shared {
            shards: shards.to_vec(),
            clock,
            tasks: Mutex::default(),
        }))
    }

    /// Starts the task on the current runtime, if there is one and it has none.
    pub(crate) fn run_here(&self) {
        let Ok(runtime) = Handle::try_current() else {
            return;
        };
        let mut tasks = self.0.tasks();
        if tasks.iter().any(|(id, _)| *id == runtime.id()) {
            return;
        }
        let bell = Arc::new(Notify::new());
        tasks.push((runtime.id(), Arc::clone(&bell)));
        // A runtime that is shutting down drops the task within `spawn`.
        drop(tasks);
        let shared = Arc::downgrade(&self.0);
        runtime.spawn(Task { shared, bell }.run());
    }

    /// Has the tasks look again at when they are due.
    #[cold]
    pub(crate) fn call(&self) {
        self.run_here();
        self.0.ring();
    }
}

impl Shared {
    fn tasks(&self) -> MutexGuard<'_, Vec<(Id, Arc<Notify>)>> {
        self.tasks.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn ring(&self) {
        // Waking a task can drop it, which takes the list's lock; so one at a time, unlocked. From
        // the back, because a removal moves the later ones forward.
        let count = self.tasks().len();
        for index in (0..count).rev() {
            let bell = self.tasks().get(index).map(|(_, bell)| Arc::clone(bell));
            bell.inspect(|bell| bell.notify_one());
        }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.ring();
    }
}

struct Task {
    shared: Weak<Shared>,
    bell: Arc<Notify>,
}

impl Task {
    async fn run(self) {
        while let Some(shared) = self.shared.upgrade() {
            let due = shared.shards.iter().map(|shard| shard.reap()).min();
            let clock = shared.clock;
            drop(shared);
            tokio::select! {
                () = self.bell.notified() => {}
                () = clock.sleep_until(due.filter(|due| *due != NEVER)) => {}
            }
        }
    }
}

impl Drop for Task {
    /// The runtime has shut down: the next grant starts the task on its own.
    fn drop(&mut self) {
        if let Some(shared) = self.shared.upgrade() {
            shared
                .tasks()
                .retain(|(_, bell)| !Arc::ptr_eq(bell, &self.bell));
            for shard in &shared.shards {
                shard.with_table(Table::forget_reaper);
            }
        }
    }
}
