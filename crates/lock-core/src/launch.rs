//! Starting background jobs so that one that is given up early costs its runtime nothing.
//!
//! A runtime frees a task only when it gets to run it, so a busy caller that spawned and aborted
//! one for each job would pile them up. Jobs wait in a batch instead, and one task for the whole
//! batch spawns those that are still wanted.

use std::{
    cell::Cell,
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
};

use tokio::runtime::{Handle, Id};

/// Something to run as a task. It is dropped unrun if its runtime shuts down first.
pub(crate) trait Job: Send {
    fn is_wanted(&self) -> bool;

    /// Spawns the task on the current runtime.
    fn spawn(self: Box<Self>);
}

/// The jobs that wait for one launching task, which owns this. `None` once that has run.
struct Batch(Mutex<Option<Vec<Box<dyn Job>>>>);

thread_local! {
    /// The last batch that this thread opened, and its runtime.
    static OPEN: Cell<Option<(Id, Weak<Batch>)>> = const { Cell::new(None) };
}

/// Has `runtime` spawn `job` soon, unless it is no longer wanted by then.
pub(crate) fn launch(runtime: &Handle, job: Box<dyn Job>) {
    let open = OPEN.try_with(Cell::take).ok().flatten();
    let open = open.filter(|(id, _)| *id == runtime.id());
    let batch = match open.and_then(|(_, batch)| batch.upgrade()) {
        Some(batch) => match batch.join(job) {
            Ok(()) => batch,
            Err(job) => Batch::open(runtime, job),
        },
        None => Batch::open(runtime, job),
    };
    // A thread that is exiting has no next job to remember it for.
    let _ = OPEN.try_with(|open| open.set(Some((runtime.id(), Arc::downgrade(&batch)))));
}

impl Batch {
    fn open(runtime: &Handle, job: Box<dyn Job>) -> Arc<Self> {
        let batch = Arc::new(Self(Mutex::new(Some(vec![job]))));
        let launched = Arc::clone(&batch);
        runtime.spawn(async move {
            let jobs = launched.jobs().take().unwrap_or_default();
            let wanted = jobs.into_iter().filter(|job| job.is_wanted());
            wanted.for_each(Job::spawn);
        });
        batch
    }

    /// Gives the job back if the batch has been launched.
    fn join(&self, job: Box<dyn Job>) -> Result<(), Box<dyn Job>> {
        let Some(jobs) = &mut *self.jobs() else {
            return Err(job);
        };
        if jobs.len() == jobs.capacity() {
            jobs.retain(|job| job.is_wanted());
            // As much room again, so that each sweep is paid for by the pushes before it.
            jobs.reserve(jobs.len());
        }
        jobs.push(job);
        Ok(())
    }

    fn jobs(&self) -> MutexGuard<'_, Option<Vec<Box<dyn Job>>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
