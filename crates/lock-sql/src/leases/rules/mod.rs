//! The rules of leases: synchronous code that is told the time and the server's answers, and says
//! what to do in [`Effect`]s.
//!
//! 1. A claim is one caller's interest in a key. [`keys`] says which of those on one key may
//!    be sent to the server.
//! 2. A claim is forgotten only when the server can hold nothing for it: after a miss, an answered
//!    unlock, or the end of its connection. So a cancelled one leaks nothing.
//! 3. A connection runs one job at a time. The primary runs the batches of tries and polls. The
//!    others wait in the server's queue, and then hold what they won.
//! 4. A connection's deadline counts from a moment before its answer left the server, so it falls
//!    before the server's own timeout. Every input first ends the connections that are past theirs.

mod answers;
mod keys;
mod plan;
#[cfg(test)]
mod tests;
mod types;
mod waiters;

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    time::{Duration, Instant},
};

use lock_core::Loss;
pub(crate) use plan::{LONGEST_LOAN, SETUP_LIMIT};
pub(crate) use types::{Answer, Batch, Call, Effect, Id, Job, Key, Limits, LinkId};
use types::{Claim, ClaimState, Link, LinkState};
use waiters::Waiters;

use super::fault::Fault;

pub(crate) struct Rules {
    limits: Limits,
    now: Instant,
    next_id: u64,
    claims: BTreeMap<Id, Claim>,
    by_key: BTreeSet<(Key, Id)>,
    untried: BTreeSet<Id>,
    waiters: Waiters,
    /// Calls for the primary that have not been sent.
    calls: BTreeMap<Id, Call>,
    /// The last calls met a connection that had closed. A second such failure is reported.
    calls_retried: bool,
    links: BTreeMap<LinkId, Link>,
    primary: Option<LinkId>,
    /// The last time that the server was found out of reach, until the primary connects again.
    outage: Option<(Instant, Fault)>,
    /// After a failure, no connection is opened before this, except for a caller that needs it.
    open_after: Instant,
    /// When the fence tables were first and last found locked, as by a backup.
    delayed: Option<(Instant, Instant)>,
    /// Transactions and sessions, which rely on the primary to notice a silent server.
    scopes: usize,
    life: Life,
    effects: Vec<Effect>,
}

enum Life {
    Open,
    /// It closes, for this reason, once no lease or scope is left.
    Draining(Fault),
    Closed(Fault),
}

impl Rules {
    pub(crate) fn new(limits: Limits, now: Instant) -> Self {
        Self {
            limits,
            now,
            next_id: 0,
            claims: BTreeMap::new(),
            by_key: BTreeSet::new(),
            untried: BTreeSet::new(),
            waiters: Waiters::new(now),
            calls: BTreeMap::new(),
            calls_retried: false,
            links: BTreeMap::new(),
            primary: None,
            outage: None,
            open_after: now,
            delayed: None,
            scopes: 0,
            life: Life::Open,
            effects: Vec::new(),
        }
    }

    /// Applies one input, and gives all that follows from it. `room` is how many more locks the
    /// locker may hold.
    pub(crate) fn step<R>(
        &mut self,
        now: Instant,
        room: usize,
        input: impl FnOnce(&mut Self) -> R,
    ) -> (R, Vec<Effect>) {
        self.now = now;
        self.expire(now);
        let result = input(self);
        // A late answer brings a deadline that has passed.
        self.expire(now);
        self.plan(now, room);
        (result, mem::take(&mut self.effects))
    }

    /// Asks for `key`, for a caller that has wanted it since `began`, and `waits` if it is taken.
    pub(crate) fn claim(&mut self, key: Key, waits: bool, began: Instant) -> Id {
        let id = self.new_id();
        // Or else each waiter of a queue would spend its own timeout on a dead server.
        let outage = self.outage.as_ref().filter(|(at, _)| *at > began);
        if let Some(fault) = self.closed().or(outage.map(|(_, fault)| fault)) {
            self.effects.push(Effect::Failed(id, fault.clone()));
            return id;
        }
        if !waits && self.is_taken(key) {
            self.effects.push(Effect::Busy(id));
            return id;
        }
        self.claims.insert(id, Claim::new(key, waits));
        self.by_key.insert((key, id));
        self.promote(id);
        id
    }

    /// Gives up whatever the claim has won or is about to win.
    pub(crate) fn leave(&mut self, id: Id) {
        let Some(claim) = self.claims.get_mut(&id).filter(|claim| !claim.leaving) else {
            return;
        };
        claim.leaving = true;
        match claim.state {
            ClaimState::Behind | ClaimState::Untried | ClaimState::Waiting => self.forget(id),
            ClaimState::Sent => {}
            ClaimState::Held(link) => {
                if let Some(link) = self.links.get_mut(&link) {
                    link.to_free.push_back(id);
                }
            }
        }
    }

    /// Asks something of the primary.
    pub(crate) fn call(&mut self, call: Call) -> Id {
        let id = self.new_id();
        match self.closed() {
            Some(fault) => self.effects.push(Effect::Failed(id, fault.clone())),
            None => drop(self.calls.insert(id, call)),
        }
        id
    }

    /// Asks for proof that `link` still has its locks.
    pub(crate) fn confirm(&mut self, link: LinkId) -> Id {
        let id = self.new_id();
        match self.links.get_mut(&link) {
            Some(link) => drop(link.pings.insert(id)),
            None => self.effects.push(Effect::Failed(id, Fault::ended())),
        }
        id
    }

    /// Withdraws a call or a confirmation, unless it has been sent.
    pub(crate) fn withdraw(&mut self, id: Id) {
        self.calls.remove(&id);
        for link in self.links.values_mut() {
            link.pings.remove(&id);
        }
    }

    pub(crate) fn enter_scope(&mut self) -> Result<(), Fault> {
        if let Some(fault) = self.closed() {
            return Err(fault.clone());
        }
        self.scopes += 1;
        Ok(())
    }

    pub(crate) fn leave_scope(&mut self) {
        self.scopes = self.scopes.saturating_sub(1);
    }

    /// Closes once no lease or scope is left.
    pub(crate) fn drain(&mut self, reason: Fault) {
        if matches!(self.life, Life::Open) {
            self.life = Life::Draining(reason);
        }
        self.close_if_drained();
    }

    /// Ends every lease and connection, and fails every call from now on.
    pub(crate) fn close(&mut self, reason: Fault) {
        if self.closed().is_none() {
            self.life = Life::Closed(reason.clone());
            self.end_everything(Loss::Closed, &reason);
        }
    }

    pub(crate) fn closed(&self) -> Option<&Fault> {
        match &self.life {
            Life::Closed(reason) => Some(reason),
            Life::Open | Life::Draining(_) => None,
        }
    }

    pub(crate) fn has_scopes(&self) -> bool {
        self.scopes > 0
    }

    fn close_if_drained(&mut self) {
        if let Life::Draining(reason) = &self.life
            && self.scopes == 0
            && self.links.values().all(|link| link.held.is_empty())
        {
            self.close(reason.clone());
        }
    }

    /// How long a connection vouches for its locks. The margin lets holders stop before the server
    /// lets another in.
    fn lifetime(&self) -> Duration {
        self.limits.session_timeout * 4 / 5
    }

    fn new_id(&mut self) -> u64 {
        self.next_id += 1;
        self.next_id
    }

    fn is_leaving(&self, id: Id) -> bool {
        self.claims.get(&id).is_none_or(|claim| claim.leaving)
    }

    fn try_again(&mut self, id: Id) {
        match self.claims.get_mut(&id) {
            Some(claim) if !claim.leaving => {
                claim.state = ClaimState::Untried;
                self.untried.insert(id);
            }
            _ => self.forget(id),
        }
    }

    fn fail(&mut self, id: Id, fault: &Fault) {
        self.effects.push(Effect::Failed(id, fault.clone()));
        self.forget(id);
    }

    fn forget(&mut self, id: Id) {
        if let Some(claim) = self.claims.remove(&id) {
            self.untried.remove(&id);
            self.waiters.remove(id, &claim);
            self.by_key.remove(&(claim.key, id));
            self.promote_after(id, &claim);
        }
    }

    fn is_idle(&self, link: LinkId) -> bool {
        let link = self.links.get(&link);
        link.is_some_and(|link| matches!(link.state, LinkState::Idle))
    }

    /// The connections other than the primary.
    fn others(&self) -> impl Iterator<Item = (LinkId, &Link)> {
        let links = self.links.iter().map(|(id, link)| (*id, link));
        links.filter(|(id, _)| Some(*id) != self.primary)
    }
}
