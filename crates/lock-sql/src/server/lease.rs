//! Taking and holding a lease on a server.

use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use lock_core::{Deadliner, Fence, Lease, LockError, Locker, Loss, Result, backend::Stopwatch};
use lock_local::Turn;
use tokio::{sync::SetOnce, time::Instant};

use super::{
    Server, ServerEngine, Shared,
    link::{Claim, Link, Request},
    lock,
};

#[async_trait]
impl<S: Server> Locker for ServerEngine<S> {
    async fn acquire(&self, name: &str) -> Result<Box<dyn Lease>> {
        let (wait, began) = (Stopwatch::start(), Instant::now());
        let mut waiting = S::EVENTS.waiting_once(name);
        loop {
            let turn = self.queue.enter(name, &mut waiting).await?;
            // Or else each waiter of a queue would spend its own timeout on a dead server.
            if let Some((_, fault)) = lock(&self.shared.unreachable)
                .clone()
                .filter(|(at, _)| *at > began)
            {
                return Err(fault.into_error("acquire", Some(name)));
            }
            // A grant can lie unpolled until its link has ended. Its waiter then queues again.
            if let Some(lease) = self
                .poll(self.claimant(turn), &mut waiting)
                .await?
                .announced(wait)
            {
                return Ok(lease);
            }
        }
    }

    async fn try_acquire(&self, name: &str) -> Result<Option<Box<dyn Lease>>> {
        let wait = Stopwatch::start();
        loop {
            let Some(turn) = self.queue.try_enter(name)? else {
                // Whoever has the turn may itself be asking a server that cannot answer.
                let answer = self.ask(|link| async move { link.ping().await }).await;
                return answer
                    .map(|()| None)
                    .map_err(|fault| fault.into_error("acquire", Some(name)));
            };
            let mut claimant = self.claimant(turn);
            let Some(fence) = self.take(&mut claimant).await? else {
                return Ok(None);
            };
            if let Some(lease) = self.lease(claimant, fence, None).announced(wait) {
                return Ok(Some(lease));
            }
        }
    }
}

impl<S: Server> ServerEngine<S> {
    /// Tries for the lock until that succeeds.
    async fn poll(
        &self,
        mut claimant: Claimant<S>,
        waiting: impl FnOnce(),
    ) -> Result<ServerLease<S>> {
        let streak = self.shared.pacing.give_way(&claimant.claim.key).await;
        if let Some(fence) = self.take(&mut claimant).await? {
            return Ok(self.lease(claimant, fence, streak));
        }
        waiting();
        let poller = self.shared.pacing.poller();
        loop {
            poller.pause().await;
            if let Some(fence) = self.take(&mut claimant).await? {
                return Ok(self.lease(claimant, fence, None));
            }
        }
    }

    fn claimant(&self, turn: Turn) -> Claimant<S> {
        let claim = Arc::new(Claim {
            key: self.shared.server.key(turn.name()),
            name: turn.name().to_owned(),
            turn: Mutex::new(Some(turn)),
            end: SetOnce::new(),
        });
        let link = self.link();
        Claimant { claim, link }
    }

    /// One try for the lock.
    async fn take(&self, claimant: &mut Claimant<S>) -> Result<Option<Fence>> {
        let Claimant { claim, link: asked } = claimant;
        let answer = self.ask(|link| {
            *asked = link.clone();
            let claim = Arc::clone(claim);
            async move { link.ask(|reply| Request::Take(claim, reply)).await }
        });
        let answer = answer.await;
        answer.map_err(|fault| fault.into_error("acquire", Some(&claim.name)))
    }

    fn lease(
        &self,
        claimant: Claimant<S>,
        fence: Fence,
        streak: Option<Instant>,
    ) -> ServerLease<S> {
        ServerLease {
            claimant,
            fence,
            shared: Arc::clone(&self.shared),
            streak: streak.unwrap_or_else(Instant::now),
        }
    }
}

/// A claim, and the link on which it was last made. Dropped, it gives up whatever that has won or
/// is about to win.
struct Claimant<S: Server> {
    claim: Arc<Claim<S::Key>>,
    link: Link<S>,
}

impl<S: Server> Claimant<S> {
    /// Queues the unlock, runs `then`, and only after that gives up the turn. Does so once.
    fn give_up(&self, then: impl FnOnce()) {
        let turn = lock(&self.claim.turn).take();
        if turn.is_some() {
            self.link.send(Request::Free(Arc::clone(&self.claim)));
            then();
        }
    }
}

impl<S: Server> Drop for Claimant<S> {
    fn drop(&mut self) {
        self.give_up(|| ());
    }
}

struct ServerLease<S: Server> {
    claimant: Claimant<S>,
    fence: Fence,
    shared: Arc<Shared<S>>,
    /// Since when this locker has held the name with no real gap.
    streak: Instant,
}

impl<S: Server> ServerLease<S> {
    /// The lease for its caller, unless it is already over.
    fn announced(self, wait: Stopwatch) -> Option<Box<dyn Lease>> {
        self.loss().is_none().then(|| {
            S::EVENTS.granted(self.name(), self.fence, wait.elapsed());
            Box::new(self) as _
        })
    }

    /// How the lease has ended, if it has.
    fn loss(&self) -> Option<Loss> {
        let Claimant { claim, link } = &self.claimant;
        let link_lost = || {
            link.status
                .fault()
                .map(|_| claim.finish(Loss::ConnectionLost))
        };
        claim.end.get().copied().or_else(link_lost)
    }

    async fn end(&self) -> Loss {
        let Claimant { claim, link } = &self.claimant;
        tokio::select! {
            biased;
            reason = claim.end.wait() => *reason,
            _ = link.status.ended() => claim.finish(Loss::ConnectionLost),
        }
    }

    fn give_up(&self) {
        let key = self.claimant.claim.key;
        self.claimant
            .give_up(|| self.shared.pacing.released(key, self.streak));
    }

    fn not_held(&self, operation: &'static str, reason: Loss) -> LockError {
        LockError::not_held(operation, self.name(), self.fence, reason)
    }
}

#[async_trait]
impl<S: Server> Lease for ServerLease<S> {
    fn name(&self) -> &str {
        &self.claimant.claim.name
    }

    fn fence(&self) -> Fence {
        self.fence
    }

    fn deadliner(&self) -> Option<&dyn Deadliner> {
        Some(self)
    }

    async fn extend(&self) -> Result<()> {
        let Claimant { claim, link } = &self.claimant;
        let answered = self.loss().is_none() && link.ping().await.is_ok();
        if answered && self.loss().is_none() && lock(&claim.turn).is_some() {
            return Ok(());
        }
        Err(self.not_held("extend", self.end().await))
    }

    async fn release(&self) -> Result<()> {
        self.give_up();
        match self.end().await {
            Loss::Released => Ok(()),
            reason => Err(self.not_held("release", reason)),
        }
    }

    async fn lost(&self) -> LockError {
        self.not_held("hold", self.end().await)
    }
}

impl<S: Server> Deadliner for ServerLease<S> {
    fn deadline(&self) -> Instant {
        self.claimant.link.status.deadline()
    }
}

impl<S: Server> Drop for ServerLease<S> {
    fn drop(&mut self) {
        self.give_up();
    }
}
