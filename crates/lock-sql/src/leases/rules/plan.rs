//! What each connection does next.

use std::{
    collections::BTreeMap,
    mem,
    time::{Duration, Instant},
};

use super::{
    Rules,
    types::{
        Batch, Call, ClaimState, Effect, Id, Job, Key, Link, LinkId, LinkState, SentBatch, SentWait,
    },
};
use lock_core::Mode;

/// How often a connection that has leases is tested, so that a close is seen within a second.
const HEARTBEAT: Duration = Duration::from_millis(300);
/// For connecting, checking the server and creating the objects.
pub(crate) const SETUP_LIMIT: Duration = Duration::from_secs(20);
/// The least time that a connection without leases has for an answer.
const SHORTEST_PATIENCE: Duration = Duration::from_secs(2);
/// A connection other than the primary is closed after so long unused.
const IDLE_LIMIT: Duration = Duration::from_secs(5);

/// Bounds a statement.
const LARGEST_BATCH: usize = 256;
const MOST_QUERIES: usize = 8;

/// A waiter does not take another's place while a connection for it is this new.
const OPENING_GRACE: Duration = Duration::from_millis(500);
/// A connection that has other uses is lent only if it has been quiet, and its borrower has
/// waited, for this long.
const LEND_AFTER: Duration = Duration::from_millis(250);
/// Nothing can interrupt a wait on the primary. And the server takes a connection that waits with
/// leases for one client, so that it can see a deadlock where there is none.
pub(crate) const LONGEST_LOAN: Duration = Duration::from_millis(400);
/// A waiter whose turn has grown to this is starving, and risks that on any other connection.
const STARVING_TURN: Duration = Duration::from_millis(1600);
/// So that PostgreSQL's next look for a deadlock does not meet the same one.
const REST_AFTER_LOAN: Duration = Duration::from_millis(2500);
/// How often to look again at a waiter that is due and cannot be served yet.
const RECHECK: Duration = Duration::from_millis(25);

impl Rules {
    pub(super) fn plan(&mut self, now: Instant, room: usize) {
        self.close_if_drained();
        if self.closed().is_some() {
            return;
        }
        if self.primary.is_none() && self.primary_is_due().is_some_and(|at| at <= now) {
            self.primary = Some(self.open(true, now));
        }
        let mut after = 0;
        while let Some((&link, _)) = self.links.range(after..).next() {
            self.keep_busy(link, now, room);
            after = link + 1;
        }
        self.queue_waiters(now);
        self.open_more(now);
        self.give_a_turn(now);
    }

    /// When the rules next have to be told the time, if nothing else happens.
    pub(crate) fn next_wake(&self, now: Instant) -> Option<Instant> {
        let links = self.links.iter().map(|(id, link)| match link.state {
            LinkState::Idle => self.idle_until(*id, link),
            _ => link.deadline,
        });
        let reopen = self.primary_is_due().filter(|_| self.primary.is_none());
        let turn = self.waiters.next_turn().map(|(at, _)| at);
        let held_up = Some(now).filter(|_| self.limits.pooled && !self.untried.is_empty());
        let retries = [self.waiters.next_poll(), turn, reopen, held_up];
        let wakes = links.chain(retries.into_iter().flatten());
        wakes
            .map(|at| if at > now { at } else { now + RECHECK })
            .min()
    }

    fn primary_is_due(&self) -> Option<Instant> {
        let asked = !self.untried.is_empty() || !self.calls.is_empty();
        let relied_on = self.scopes > 0 || self.waiters.len() > 0 || self.others().any(is_waiting);
        match self.closed() {
            None if asked => Some(self.waiters.epoch()),
            None if relied_on => Some(self.open_after),
            _ => None,
        }
    }

    fn open(&mut self, primary: bool, now: Instant) -> LinkId {
        let link = self.new_id();
        self.links
            .insert(link, Link::opening(now, now + SETUP_LIMIT));
        self.effects.push(Effect::Open { link, primary });
        link
    }

    /// When an idle connection needs a heartbeat, or is closed if it is spare.
    fn idle_until(&self, id: LinkId, link: &Link) -> Instant {
        let quarter = self.limits.session_timeout / 4;
        let is_primary = self.primary == Some(id);
        // A connection that waits cannot see the server turn read-only, so the primary does.
        let lends = |other: (LinkId, &Link)| is_waiting(other) && !other.1.held.is_empty();
        if !link.held.is_empty() || is_primary && self.others().any(lends) {
            link.sent + quarter.min(HEARTBEAT)
        } else if is_primary {
            link.sent + quarter
        } else {
            link.used + quarter.min(IDLE_LIMIT)
        }
    }

    /// Sends the connection whatever is ready for it, or ends a wait that is in the way.
    fn keep_busy(&mut self, id: LinkId, now: Instant, room: usize) {
        let Some(link) = self.links.get(&id) else {
            return;
        };
        let is_primary = self.primary == Some(id);
        match &link.state {
            LinkState::Wait(wait) if !is_primary => {
                let has_work = link.to_free.len() + link.pings.len() > 0;
                if has_work || self.is_leaving(wait.claim) {
                    self.interrupt(id, now);
                }
            }
            LinkState::Idle => {
                let (is_due, is_spare) = (self.idle_until(id, link) <= now, link.is_spare());
                let batch = self.gather(id, now, room);
                if !batch.is_empty() || is_due && (is_primary || !is_spare) {
                    self.send_batch(id, batch, now);
                } else if is_due && (self.waiters.len() == 0 || self.free_places() == 0) {
                    self.links.remove(&id);
                    self.effects.push(Effect::Close(id));
                }
            }
            _ => {}
        }
    }

    fn gather(&mut self, id: LinkId, now: Instant, room: usize) -> SentBatch {
        let mut batch = SentBatch::default();
        let Some(link) = self.links.get_mut(&id) else {
            return batch;
        };
        let frees = link.to_free.len().min(LARGEST_BATCH);
        batch.free.extend(link.to_free.drain(..frees));
        batch.pings.extend(mem::take(&mut link.pings));
        if self.primary != Some(id) {
            if self.limits.pooled && link.held.is_empty() {
                batch.take.extend(self.untried.pop_first());
            }
            return batch;
        }

        let mut queries = 0;
        while queries < MOST_QUERIES
            && let Some((id, call)) = self.calls.pop_first()
        {
            queries += usize::from(matches!(call, Call::Query(_)));
            batch.calls.push((id, call));
        }
        // A poll has taken no room, so there are no more of them than could be granted.
        batch.take = self.waiters.due_polls(room.min(LARGEST_BATCH / 2), now);
        batch.take.retain(|id| !self.rides_along(*id));
        while !self.limits.pooled
            && batch.take.len() < LARGEST_BATCH
            && let Some(id) = self.untried.pop_first()
        {
            batch.take.push(id);
        }
        batch
    }

    pub(super) fn send_batch(&mut self, link: LinkId, mut sent: SentBatch, now: Instant) {
        let mut batch = Batch::default();
        let readers = |rules: &Self, key| rules.links.get(&link)?.readers.get(&key).copied();
        let mut leaving = BTreeMap::new();
        for claim in sent.free.iter().filter_map(|id| self.claims.get(id)) {
            let is_last = !claim.key.is_shared() || {
                let leaving = leaving.entry(claim.key).or_insert(0);
                *leaving += 1;
                Some(*leaving) == readers(self, claim.key)
            };
            batch.free.extend(is_last.then_some(claim.key));
        }
        let mut places = BTreeMap::new();
        for id in mem::take(&mut sent.take) {
            let Some(key) = self.mark_sent(id) else {
                continue;
            };
            if self.is_behind_readers(id) {
                self.missed(id, false, now);
            } else if key.is_shared() && batch.free.contains(&key) {
                self.try_again(id);
            } else {
                let mut add = || {
                    batch.joined.extend(readers(self, key).map(|_| key));
                    batch.take.push(key);
                    batch.take.len() - 1
                };
                let place = if key.is_shared() {
                    *places.entry(key).or_insert_with(add)
                } else {
                    add()
                };
                sent.take.push(id);
                sent.places.push(place);
            }
        }
        for (id, call) in &sent.calls {
            match call {
                Call::Ping => {}
                Call::Draw => batch.draw = true,
                Call::Query(sql) => batch.queries.push((*id, sql.clone())),
            }
        }
        self.send(link, LinkState::Batch(sent), Job::Batch(batch), now);
    }

    fn send_wait(&mut self, link: LinkId, claim: Id, limit: Duration, now: Instant) {
        let schedule = self.claims.get(&claim).and_then(|claim| claim.schedule);
        let due = schedule.filter(|schedule| schedule.turn_at <= now);
        let wait = SentWait {
            claim,
            turn_ends: due.map(|schedule| now + schedule.turn),
            interrupted: false,
        };
        if let Some(key) = self.mark_sent(claim) {
            self.send(link, LinkState::Wait(wait), Job::Wait { key, limit }, now);
        }
    }

    fn mark_sent(&mut self, id: Id) -> Option<Key> {
        let claim = self.claims.get_mut(&id)?;
        self.waiters.remove(id, claim);
        claim.state = ClaimState::Sent;
        Some(claim.key)
    }

    fn send(&mut self, id: LinkId, state: LinkState, job: Job, now: Instant) {
        let patience = self.patience();
        let Some(link) = self.links.get_mut(&id) else {
            return;
        };
        if link.held.is_empty() {
            link.deadline = match job {
                Job::Batch(_) => now + patience,
                Job::Wait { limit, .. } => now + limit + patience,
            };
        }
        (link.state, link.sent) = (state, now);
        self.effects.push(Effect::Send(id, job));
    }

    fn patience(&self) -> Duration {
        self.lifetime().max(SHORTEST_PATIENCE)
    }

    pub(super) fn interrupt(&mut self, id: LinkId, now: Instant) {
        let Some(link) = self.links.get_mut(&id) else {
            return;
        };
        if let LinkState::Wait(wait) = &mut link.state
            && !mem::replace(&mut wait.interrupted, true)
        {
            // If the interrupt is lost, closing the connection ends the wait too.
            if link.held.is_empty() {
                link.deadline = link.deadline.min(now + SHORTEST_PATIENCE);
            }
            self.effects.push(Effect::Interrupt(id));
        }
    }

    /// How many more waits may run at once.
    fn free_places(&self) -> usize {
        let places = (self.limits.max_connections - 1).max(self.limits.pooled.into());
        places.saturating_sub(self.others().filter(|link| is_waiting(*link)).count())
    }

    /// Gives each spare connection a waiter, for as long as no other is due.
    fn queue_waiters(&mut self, now: Instant) {
        while let Some((_, claim)) = self.waiters.next_turn()
            && self.free_places() > 0
        {
            let spare = self.others().find(|(_, link)| link.is_spare());
            let Some(link) = spare.map(|(id, _)| id) else {
                return;
            };
            self.send_wait(link, claim, self.limits.longest_wait, now);
        }
    }

    fn open_more(&mut self, now: Instant) {
        let pooled = self.limits.pooled;
        let tries = if pooled { self.untried.len() } else { 0 };
        // The primary has checked the server, and must not lose the last connection to another.
        let primary = self.primary.and_then(|id| self.links.get(&id));
        if tries + self.waiters.len() == 0 || primary.is_none_or(Link::is_opening) {
            return;
        }
        let may_open = now >= self.open_after;
        let waits = self.waiters.len().min(self.free_places()) * usize::from(may_open);
        let opening = self.others().filter(|(_, link)| link.is_opening()).count();
        let for_leases = self.limits.max_held * usize::from(pooled);
        let most = self.limits.max_connections.saturating_add(for_leases);
        let more = (tries + waits).saturating_sub(opening);
        for _ in 0..more.min(most.saturating_sub(self.links.len())) {
            self.open(false, now);
        }
    }

    /// Finds a place in the server's queue for the waiter that is due, one at a time.
    fn give_a_turn(&mut self, now: Instant) {
        let claim = loop {
            match self.waiters.next_turn().filter(|(at, _)| *at <= now) {
                Some((_, claim)) if self.rides_along(claim) => {}
                Some((_, claim)) => break claim,
                None => return,
            }
        };
        let coming = |(_, link): (_, &Link)| match &link.state {
            LinkState::Opening => now < link.sent + OPENING_GRACE,
            LinkState::Wait(wait) => wait.interrupted,
            _ => false,
        };
        if self.others().any(coming) {
            return;
        }
        // The newest wait has the least to lose.
        let waits = self.others().filter(|(_, link)| link.held.is_empty());
        let waits = waits.filter_map(|(id, link)| {
            let is_over = link.wait()?.turn_ends.is_none_or(|end| end <= now);
            Some((is_over, link.sent, id))
        });
        match waits.max() {
            Some((true, _, link)) => self.interrupt(link, now),
            Some((false, ..)) => {}
            None if self.limits.pooled => {}
            None => self.lend(claim, now),
        }
    }

    /// Every connection has leases or is the primary, so a waiter borrows one for a short wait.
    fn lend(&mut self, claim: Id, now: Instant) {
        let schedule = self.claims.get(&claim).and_then(|claim| claim.schedule);
        let Some(schedule) = schedule.filter(|schedule| now >= schedule.since + LEND_AFTER) else {
            return;
        };
        let lender = if self.others().any(|(_, link)| !link.is_opening()) {
            let quiet =
                |(id, link): &(LinkId, &Link)| self.is_idle(*id) && now >= link.used + LEND_AFTER;
            self.others().find(quiet).map(|(id, _)| id)
        } else {
            self.primary.filter(|id| self.is_idle(*id))
        };
        let key = self
            .claims
            .get(&claim)
            .map(|claim| claim.key.in_mode(Mode::Shared));
        if let Some(id) = lender
            && let Some(link) = self.links.get_mut(&id)
            && key.is_some_and(|key| !link.readers.contains_key(&key))
            && now >= link.lend_after
        {
            let is_primary = self.primary == Some(id);
            // The server's timeout does not run during a wait, so leave time for a heartbeat.
            let mut limit = schedule.turn.min(self.limits.session_timeout / 4);
            if is_primary || schedule.turn < STARVING_TURN {
                limit = limit.min(LONGEST_LOAN);
            }
            if is_primary {
                link.lend_after = now + limit * 5;
            }
            self.send_wait(id, claim, limit, now);
            if let Some(schedule) = self
                .claims
                .get_mut(&claim)
                .and_then(|claim| claim.schedule.as_mut())
            {
                schedule.turn_at = now + REST_AFTER_LOAN;
            }
        }
    }
}

fn is_waiting((_, link): (LinkId, &Link)) -> bool {
    link.wait().is_some()
}

impl SentBatch {
    fn is_empty(&self) -> bool {
        self.take.len() + self.free.len() + self.pings.len() + self.calls.len() == 0
    }
}
