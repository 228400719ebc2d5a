//! The course of one `acquire`: its turn in the process, room, the lock, and its fence.

use std::sync::Arc;

use async_trait::async_trait;
use lock_core::{
    Fence, Holder, Lease, LockError, Mode, NameInUse, Result,
    backend::{Events, Stopwatch, Tenure, check_name},
};
use lock_local::{NameQueue, Turn};
use tokio::time::Instant;

use super::{
    claim::{Claim, Grant, Progress},
    driver::Driver,
    fault::Fault,
    holders,
    lease::{ClaimGuard, ServerLease},
};
use crate::{error, leasing::Leasing, room::Slot};

/// A grant that lapses so many times in a row is not going to last.
const ATTEMPTS: usize = 4;

pub(crate) struct ServerLocker {
    driver: Arc<Driver>,
    queue: NameQueue,
}

enum Attempt {
    Granted(Box<dyn Lease>),
    Busy,
    /// The connection ended between the grant and its caller's next poll.
    Lapsed,
}

/// One call's course.
struct Request<'a> {
    name: &'a str,
    mode: Mode,
    waits: bool,
    began: Instant,
    waited: Stopwatch,
}

impl ServerLocker {
    pub(crate) fn new(driver: Arc<Driver>) -> Self {
        let queue = NameQueue::default();
        Self { driver, queue }
    }

    fn request<'a>(&self, name: &'a str, mode: Mode, waits: bool) -> Result<Request<'a>> {
        check_name(name)?;
        let request = Request {
            name,
            mode,
            waits,
            began: self.driver.clock.now(),
            waited: Stopwatch::start(),
        };
        Ok(request)
    }

    async fn attempt(
        &self,
        request: &Request<'_>,
        turn: Turn,
        slot: Slot,
        mut waiting: impl FnMut(),
    ) -> Result<Attempt> {
        let (driver, name) = (&self.driver, request.name);
        let (claim, key) = (
            Claim::new(turn, slot),
            driver.server.key(name, request.mode),
        );
        let id = driver.claim(&claim, key, request.waits, request.began.into_std());
        let guard = ClaimGuard::new(driver, claim, id);

        let mut progress = guard
            .claim
            .until(|now| !matches!(now, Progress::Trying))
            .await;
        if let Progress::Waiting = progress {
            waiting();
            progress = guard
                .claim
                .until(|now| !matches!(now, Progress::Waiting))
                .await;
        }
        let grant = match progress {
            Progress::Won(grant) => grant,
            Progress::Busy => return Ok(Attempt::Busy),
            Progress::Failed(fault) => return Err(fault.into_error("acquire", name)),
            Progress::Trying | Progress::Waiting | Progress::Ended(_) => {
                return Ok(Attempt::Lapsed);
            }
        };
        // A waiter had given up its room. It keeps the lock meanwhile, and so its turn.
        let slot = match guard.claim.has_slot() {
            true => None,
            false => Some(driver.room.take(name, request.began).await?),
        };
        let fence = self.fence(&grant).await;
        let fence = fence.map_err(|fault| fault.into_error("acquire", name))?;
        let Some(fence) = fence.filter(|_| !guard.is_over(&grant)) else {
            return Ok(Attempt::Lapsed);
        };
        let (events, waited) = (driver.server.events(), request.waited.elapsed());
        let tenure = Arc::new(Tenure::begin(events, name.into(), fence, waited));
        guard.claim.attach(&tenure, slot);
        Ok(Attempt::Granted(Box::new(ServerLease {
            guard,
            grant,
            tenure,
        })))
    }

    /// `None` if the lock was lost before the fence was sure to be in order.
    async fn fence(&self, grant: &Grant) -> Result<Option<Fence>, Fault> {
        if grant.fence.is_some() {
            return Ok(grant.fence);
        }
        let fence = self.driver.draw().await?;
        Ok(self.driver.confirm(grant.link).await.ok().map(|()| fence))
    }
}

#[async_trait]
impl Leasing for ServerLocker {
    fn events(&self) -> Events {
        self.driver.server.events()
    }

    async fn acquire(&self, name: &str, mode: Mode) -> Result<Box<dyn Lease>> {
        let request = self.request(name, mode, true)?;
        let mut waiting = self.driver.server.events().waiting_once(name);
        for _ in 0..ATTEMPTS {
            let turn = self.queue.enter_as(name, mode, &mut waiting).await?;
            let slot = self.driver.room.take(name, request.began).await?;
            let attempt = self.attempt(&request, turn, slot, &mut waiting).await?;
            if let Attempt::Granted(lease) = attempt {
                return Ok(lease);
            }
        }
        Err(lapsed(name))
    }

    async fn try_acquire(&self, name: &str, mode: Mode) -> Result<Option<Box<dyn Lease>>> {
        let request = self.request(name, mode, false)?;
        for _ in 0..ATTEMPTS {
            let slot = self.driver.room.try_take(name)?;
            let Some(turn) = self.queue.try_enter_as(name, mode)? else {
                drop(slot);
                // Whoever has the turn may itself be asking a server that cannot answer.
                let answer = self.driver.ping().await.map(|()| None);
                return answer.map_err(|fault| fault.into_error("acquire", name));
            };
            match self.attempt(&request, turn, slot, || ()).await? {
                Attempt::Granted(lease) => return Ok(Some(lease)),
                Attempt::Busy => return Ok(None),
                Attempt::Lapsed => {}
            }
        }
        Err(lapsed(name))
    }

    async fn holders(&self, name: &str) -> Result<Vec<Holder>> {
        check_name(name)?;
        let holders = holders::find(&self.driver, name).await;
        holders.map_err(|fault| fault.into_error("holders", name))
    }

    fn snapshot(&self) -> Vec<NameInUse> {
        self.queue.snapshot()
    }

    async fn ping(&self) -> Result<()> {
        let answer = self.driver.ping().await;
        answer.map_err(|fault| fault.into_error("ping", None))
    }

    fn pool_closed(&self) {
        self.driver.drain(Fault::Broken(error::pool_closed()));
    }

    fn close(&self) {
        self.driver.close();
    }

    async fn closed(&self) {
        self.driver.closed().await;
    }
}

impl Drop for ServerLocker {
    fn drop(&mut self) {
        self.driver.drain(Fault::Broken(error::locker_closed()));
    }
}

fn lapsed(name: &str) -> LockError {
    let cause = "each grant was lost on its way: the server is too slow for `session_timeout`";
    LockError::backend_failed("acquire", name, cause)
}
