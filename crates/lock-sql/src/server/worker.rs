//! The task that owns a locker's connection.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    mem,
    sync::Arc,
    time::Duration,
};

use lock_core::{Fence, Loss, backend::Stopwatch};
use sqlx::Connection;
use tokio::{
    sync::mpsc,
    time::{Instant, sleep_until, timeout},
};

use super::{
    Batch, Conn, Fault, Server, Shared, Step,
    link::{Claim, Reply, Request, Status},
    lock, open,
};
use crate::engine::{PATIENCE, Slot};

/// For connecting, checking the server and creating the objects.
pub(super) const SETUP_LIMIT: Duration = Duration::from_secs(20);

/// How often the connection is tested while it has leases, so that a close is seen within a second.
const HEARTBEAT: Duration = Duration::from_millis(300);

/// Bounds a statement, and how far a batch can overshoot `max_held` before it gives locks back.
const LARGEST_BATCH: usize = 256;

pub(super) struct Worker<S: Server> {
    shared: Arc<Shared<S>>,
    status: Arc<Status>,
    inbox: mpsc::UnboundedReceiver<Request<S::Key>>,
    /// Requests that were received and did not fit in a batch, oldest first.
    backlog: VecDeque<Request<S::Key>>,
    held: HashMap<S::Key, Held<S::Key>>,
}

struct Held<K> {
    claim: Arc<Claim<K>>,
    fence: Fence,
    since: Stopwatch,
    _slot: Slot,
}

type Taker<K> = (Arc<Claim<K>>, Reply<Option<Fence>>);

/// The callers of one batch.
struct Callers<K> {
    takers: Vec<Taker<K>>,
    drawers: Vec<Reply<Fence>>,
    pingers: Vec<Reply<()>>,
}

impl<S: Server> Worker<S> {
    pub(super) fn new(
        shared: Arc<Shared<S>>,
        status: Arc<Status>,
        inbox: mpsc::UnboundedReceiver<Request<S::Key>>,
    ) -> Self {
        Self {
            shared,
            status,
            inbox,
            backlog: VecDeque::new(),
            held: HashMap::new(),
        }
    }

    pub(super) async fn run(mut self, conn: Option<Conn<S>>) {
        let status = Arc::clone(&self.status);
        let connected = Fault::within(SETUP_LIMIT, self.connect(conn)).await;
        let failure = connected.as_ref().err().cloned();
        *lock(&self.shared.unreachable) = failure.map(|fault| (Instant::now(), fault));
        let (mut conn, memory) = match connected {
            Ok(connected) => connected,
            Err(fault) => return drop(status.end(fault)),
        };
        let served = tokio::select! {
            biased;
            fault = status.ended() => Err(fault),
            served = self.serve(&mut conn, memory) => served,
        };
        // The holders are told before the connection closes and lets others in.
        drop(self);
        if served.is_ok() {
            let _ = timeout(PATIENCE, conn.close()).await;
        }
    }

    /// Serves requests until no locker or lease is left to send any.
    async fn serve(&mut self, conn: &mut Conn<S>, mut memory: S::Memory) -> Result<(), Fault> {
        let mut last_sent = None;
        loop {
            if let Some(last_sent) = last_sent
                && self.backlog.is_empty()
            {
                tokio::select! {
                    biased;
                    request = self.inbox.recv() => match request {
                        Some(request) => self.backlog.push_back(request),
                        None => return Ok(()),
                    },
                    () = sleep_until(last_sent + self.shared.heartbeat(self.held.is_empty())) => {}
                }
            }
            let (batch, mut callers) = self.next_batch();
            let idle = batch.free.is_empty() && callers.is_empty();
            let heartbeat = self.shared.heartbeat(self.held.is_empty());
            if idle && last_sent.is_some_and(|sent: Instant| sent.elapsed() < heartbeat) {
                continue;
            }
            let sent = *last_sent.insert(Instant::now());
            let done = self.exchange(conn, &mut memory, &batch, &mut callers, sent);
            done.await
                .map_err(|fault| self.status.end(fault.after_working()))?;
        }
    }

    async fn connect(&self, conn: Option<Conn<S>>) -> Result<(Conn<S>, S::Memory), Fault> {
        let mut conn = match conn {
            Some(conn) => conn,
            None => open(&self.shared.pool).await?,
        };
        let memory = self
            .shared
            .server
            .prepare(&mut conn, self.shared.timeout)
            .await?;
        self.renew(Instant::now())?;
        Ok((conn, memory))
    }

    /// The server's timeout cannot have started before `sent`. The margin lets holders stop first.
    fn renew(&self, sent: Instant) -> Result<(), Fault> {
        self.status.renew(Some(sent + self.shared.timeout * 4 / 5))
    }

    /// Takes the requests that can go together. Those for one key keep their order.
    fn next_batch(&mut self) -> (Batch<S::Key>, Callers<S::Key>) {
        let (mut keys, mut later) = (HashSet::new(), Vec::new());
        let mut free = Vec::new();
        let mut callers = Callers::default();
        while keys.len() < LARGEST_BATCH
            && let Some(request) = self
                .backlog
                .pop_front()
                .or_else(|| self.inbox.try_recv().ok())
        {
            match request {
                Request::Take(_, reply) if reply.is_closed() => {}
                Request::Take(ref claim, _) | Request::Free(ref claim)
                    if keys.contains(&claim.key) =>
                {
                    later.push(request);
                }
                // The last holder's unlock is always ahead, unless two names have the same key.
                Request::Take(claim, reply) if self.held.contains_key(&claim.key) => {
                    let _ = reply.send(Ok(None));
                }
                Request::Take(claim, reply) => {
                    keys.insert(claim.key);
                    callers.takers.push((claim, reply));
                }
                Request::Free(claim) => {
                    let holder = self.held.get(&claim.key).map(|held| &held.claim);
                    if holder.is_some_and(|holder| Arc::ptr_eq(holder, &claim)) {
                        keys.insert(claim.key);
                        free.push(claim.key);
                    }
                }
                Request::Draw(reply) => callers.drawers.push(reply),
                Request::Ping(reply) => callers.pingers.push(reply),
            }
        }
        later
            .into_iter()
            .rev()
            .for_each(|request| self.backlog.push_front(request));
        let take = callers.takers.iter().map(|(claim, _)| claim.key).collect();
        let draw = !callers.drawers.is_empty();
        (Batch { take, free, draw }, callers)
    }

    /// Runs a batch and answers its callers. An error ends the link, and answers the rest.
    async fn exchange(
        &mut self,
        conn: &mut Conn<S>,
        memory: &mut S::Memory,
        batch: &Batch<S::Key>,
        callers: &mut Callers<S::Key>,
        sent: Instant,
    ) -> Result<(), Fault> {
        let step = S::step(conn, memory, batch).await;
        match &step {
            Ok(step) if step.freed.contains(&false) => {
                return Err(Fault::broken(
                    "the server has lost a lock of this connection",
                ));
            }
            Ok(_) => {}
            // A statement that fails keeps what it had locked, and may not have freed the rest.
            Err(Fault::Statement(_)) => {
                drop(S::unlock(conn, &[&batch.take[..], &batch.free].concat()).await?)
            }
            Err(fault) => return Err(fault.clone()),
        }
        self.renew(sent)?;
        for key in &batch.free {
            if let Some(held) = self.held.remove(key) {
                held.finish::<S>(Loss::Released);
            }
        }
        let Callers {
            takers,
            drawers,
            pingers,
        } = mem::take(callers);
        pingers
            .into_iter()
            .for_each(|reply| drop(reply.send(Ok(()))));
        let fence = step.as_ref().map_err(Fault::clone).and_then(|step| {
            step.fence
                .ok_or_else(|| Fault::broken("no fence was drawn"))
        });
        drawers
            .into_iter()
            .for_each(|reply| drop(reply.send(fence.clone())));

        let mut surplus = Vec::new();
        for (index, (claim, reply)) in takers.into_iter().enumerate() {
            let key = claim.key;
            let answer = match &step {
                Ok(Step { won, .. }) if won.get(index) == Some(&false) => Ok(None),
                Ok(_) => self
                    .hold(claim, &fence)
                    .map(Some)
                    .inspect_err(|_| surplus.push(key)),
                Err(fault) => Err(fault.clone()),
            };
            // A caller that has left has queued its `Free`.
            let _ = reply.send(answer);
        }
        if !surplus.is_empty() {
            S::unlock(conn, &surplus).await?;
        }
        match step {
            // Nothing is lost by starting afresh, which checks the server and its objects again.
            Err(fault) if self.held.is_empty() => Err(fault),
            _ => Ok(()),
        }
    }

    fn hold(
        &mut self,
        claim: Arc<Claim<S::Key>>,
        fence: &Result<Fence, Fault>,
    ) -> Result<Fence, Fault> {
        let held = Held {
            fence: fence.clone()?,
            _slot: self.shared.slots.take().map_err(Fault::broken)?,
            since: Stopwatch::start(),
            claim,
        };
        self.held.insert(held.claim.key, held);
        fence.clone()
    }
}

impl<S: Server> Drop for Worker<S> {
    fn drop(&mut self) {
        self.status.end(Status::stopped());
        for (_, held) in self.held.drain() {
            held.finish::<S>(Loss::ConnectionLost);
        }
    }
}

impl<S: Server> Shared<S> {
    /// The longest that a link stays silent.
    fn heartbeat(&self, holds_nothing: bool) -> Duration {
        let quarter = self.timeout / 4;
        if holds_nothing {
            quarter
        } else {
            quarter.min(HEARTBEAT)
        }
    }
}

impl<K> Held<K> {
    fn finish<S: Server>(self, reason: Loss) {
        // First, so that a caller whose release has returned finds the room free.
        drop(self._slot);
        let reason = self.claim.finish(reason);
        S::EVENTS.ended(&self.claim.name, self.fence, reason, self.since.elapsed());
    }
}

impl<K> Callers<K> {
    fn is_empty(&self) -> bool {
        self.takers.is_empty() && self.drawers.is_empty() && self.pingers.is_empty()
    }
}

impl<K> Default for Callers<K> {
    fn default() -> Self {
        Self {
            takers: Vec::new(),
            drawers: Vec::new(),
            pingers: Vec::new(),
        }
    }
}
