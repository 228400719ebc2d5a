//! The callers' end of a locker's own connection.

use std::sync::{Arc, Mutex};

use lock_core::{Fence, Loss};
use lock_local::Turn;
use tokio::{
    runtime::Handle,
    sync::{SetOnce, mpsc, oneshot},
    time::Instant,
};

use super::{Conn, Fault, Server, Shared, lock, worker::Worker};

/// The worker ends, and closes the connection, when the last clone is dropped.
pub(super) struct Link<S: Server> {
    requests: mpsc::UnboundedSender<Request<S::Key>>,
    pub(super) status: Arc<Status>,
}

pub(super) type Reply<T> = oneshot::Sender<Result<T, Fault>>;

pub(super) enum Request<K> {
    Take(Arc<Claim<K>>, Reply<Option<Fence>>),
    /// Frees the lock if this claim won it. The answer is the claim's end.
    Free(Arc<Claim<K>>),
    Draw(Reply<Fence>),
    Ping(Reply<()>),
}

/// One task's claim on a name, from when its turn comes until its lease is over.
pub(super) struct Claim<K> {
    pub(super) key: K,
    pub(super) name: String,
    /// Taken out by whoever ends the claim, which lets the next task in the process ask.
    pub(super) turn: Mutex<Option<Turn>>,
    pub(super) end: SetOnce<Loss>,
}

impl<K> Claim<K> {
    /// Ends the claim, unless it has ended, and says how it has.
    pub(super) fn finish(&self, reason: Loss) -> Loss {
        let _ = self.end.set(reason);
        let turn = lock(&self.turn).take();
        drop(turn);
        self.end.get().copied().unwrap_or(reason)
    }
}

impl<S: Server> Link<S> {
    /// Starts a worker, which connects unless it is given a connection.
    pub(super) fn spawn(shared: &Arc<Shared<S>>, conn: Option<Conn<S>>) -> Self {
        let (requests, inbox) = mpsc::unbounded_channel();
        let status = Arc::new(Status::default());
        let worker = Worker::new(Arc::clone(shared), Arc::clone(&status), inbox);
        // Without a runtime the worker is dropped here, and the link says so.
        if let Ok(runtime) = Handle::try_current() {
            runtime.spawn(worker.run(conn));
        }
        Self { requests, status }
    }

    pub(super) fn send(&self, request: Request<S::Key>) {
        // A worker that has ended holds nothing, and the reply's drop tells the caller.
        let _ = self.requests.send(request);
    }

    pub(super) async fn ask<T>(
        &self,
        request: impl FnOnce(Reply<T>) -> Request<S::Key>,
    ) -> Result<T, Fault> {
        let (reply, answer) = oneshot::channel();
        self.send(request(reply));
        // The worker has this deadline too, but its runtime may be standing still.
        tokio::select! {
            biased;
            answer = answer => answer.unwrap_or_else(|_| Err(self.status.end(Status::stopped()))),
            fault = self.status.ended() => Err(fault),
        }
    }

    pub(super) async fn ping(&self) -> Result<(), Fault> {
        self.ask(Request::Ping).await
    }
}

impl<S: Server> Clone for Link<S> {
    fn clone(&self) -> Self {
        Self {
            requests: self.requests.clone(),
            status: Arc::clone(&self.status),
        }
    }
}

/// Whether a link can still vouch for its locks. Once it cannot, it never can again.
pub(super) struct Status {
    deadline: Mutex<Instant>,
    end: SetOnce<Fault>,
}

impl Default for Status {
    fn default() -> Self {
        Self {
            deadline: Mutex::new(Instant::now() + super::worker::SETUP_LIMIT),
            end: SetOnce::new(),
        }
    }
}

impl Status {
    pub(super) fn stopped() -> Fault {
        Fault::Closed("the runtime of the locker's connection is not running".into())
    }

    pub(super) fn deadline(&self) -> Instant {
        *lock(&self.deadline)
    }

    /// Why the link has ended, if it has. Whoever first sees the deadline pass ends it.
    pub(super) fn fault(&self) -> Option<Fault> {
        self.renew(None).err()
    }

    /// Moves the deadline, unless the link has ended.
    pub(super) fn renew(&self, until: Option<Instant>) -> Result<(), Fault> {
        let mut deadline = lock(&self.deadline);
        if let Some(fault) = self.end.get() {
            return Err(fault.clone());
        }
        if *deadline <= Instant::now() {
            drop(deadline);
            return Err(self.end(Fault::silent()));
        }
        *deadline = until.unwrap_or(*deadline);
        Ok(())
    }

    /// Ends the link, unless it has ended, and says why it has.
    pub(super) fn end(&self, fault: Fault) -> Fault {
        let _ = self.end.set(fault.clone());
        self.end.get().cloned().unwrap_or(fault)
    }

    pub(super) async fn ended(&self) -> Fault {
        loop {
            if let Some(fault) = self.fault() {
                return fault;
            }
            let _ = tokio::time::timeout_at(self.deadline(), self.end.wait()).await;
        }
    }
}
