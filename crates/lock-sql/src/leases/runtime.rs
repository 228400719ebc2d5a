//! The thread on which every locker's own connections run, whatever its callers' runtimes do.

use std::{
    io,
    sync::{Arc, Mutex, Weak},
    thread,
};

use futures_util::future::BoxFuture;
use tokio::{
    runtime::{Builder, Handle},
    sync::oneshot,
    task::JoinSet,
};

use super::fault::Fault;
use crate::{clock::Clock, sync::lock};

/// The thread ends when this is dropped.
pub(crate) struct Runtime {
    handle: Handle,
    _stop: oneshot::Sender<()>,
}

impl Runtime {
    /// The one that is running, or else a new one.
    pub(crate) fn shared() -> io::Result<Arc<Self>> {
        static RUNNING: Mutex<Weak<Runtime>> = Mutex::new(Weak::new());

        let mut running = lock(&RUNNING);
        if let Some(runtime) = running.upgrade() {
            return Ok(runtime);
        }
        // Built on its thread, since a runtime cannot be dropped inside another.
        let (built, handle) = std::sync::mpsc::channel();
        let (stop, stopped) = oneshot::channel();
        let run = move || match Builder::new_current_thread().enable_all().build() {
            Ok(runtime) => {
                let _ = built.send(Ok(runtime.handle().clone()));
                let _ = runtime.block_on(stopped);
            }
            Err(error) => drop(built.send(Err(error))),
        };
        thread::Builder::new()
            .name("fenced-lock".into())
            .spawn(run)?;
        let handle = handle.recv().map_err(io::Error::other)??;
        let runtime = Arc::new(Self {
            handle,
            _stop: stop,
        });
        *running = Arc::downgrade(&runtime);
        Ok(runtime)
    }

    pub(crate) fn handle(&self) -> &Handle {
        &self.handle
    }

    pub(crate) fn clock(&self) -> Clock {
        Clock(Some(self.handle.clone()))
    }

    /// Runs `work` on the thread. Dropping the future stops it.
    pub(crate) async fn run<T: Send + 'static>(
        &self,
        work: BoxFuture<'static, Result<T, Fault>>,
    ) -> Result<T, Fault> {
        let mut task = JoinSet::new();
        task.spawn_on(work, &self.handle);
        match task.join_next().await {
            Some(Ok(outcome)) => outcome,
            Some(Err(panic)) => Err(Fault::broken(panic)),
            None => Err(Fault::ended()),
        }
    }
}
