//! What follows from a connection's answer, failure or silence.

use std::{
    collections::btree_map::Entry,
    mem,
    time::{Duration, Instant},
};

use lock_core::{Fence, Loss};

use super::{
    Rules,
    types::{Answer, Call, Claim, ClaimState, Effect, Id, Link, LinkId, LinkState, SentBatch},
};
use crate::leases::fault::Fault;

/// How long locked fence tables delay grants before those fail.
const LONGEST_DELAY: Duration = Duration::from_secs(60);
const REOPEN_AFTER: Duration = Duration::from_secs(1);
/// A deadline that is noticed later than this passed while the process was stopped.
const TIMER_SLACK: Duration = Duration::from_millis(500);

impl Rules {
    /// The connection is ready. It may have found that a pooler has come between.
    pub(crate) fn opened(&mut self, id: LinkId, pooled: bool, now: Instant) {
        let Some(link) = self.links.get_mut(&id) else {
            return;
        };
        (link.state, link.sent, link.used) = (LinkState::Idle, now, now);
        self.limits.pooled |= pooled;
        if self.primary == Some(id) {
            self.outage = None;
        }
    }

    /// The connection's job is done. Its answer left the server no sooner than `took` after the
    /// job was sent.
    pub(crate) fn answered(&mut self, id: LinkId, answer: Answer, took: Duration, now: Instant) {
        let lifetime = self.lifetime();
        let Some(link) = self.links.get_mut(&id) else {
            return;
        };
        link.sent += took.min(now - link.sent);
        link.deadline = link.sent + lifetime;
        self.effects.push(Effect::Renewed(id, link.deadline));
        match mem::replace(&mut link.state, LinkState::Idle) {
            LinkState::Batch(batch) => {
                if batch.take.len() + batch.free.len() + batch.pings.len() > 0 {
                    link.used = now;
                }
                self.batch_answered(id, batch, &answer, now);
            }
            LinkState::Wait(wait) => {
                link.used = now;
                let had_turn = wait.turn_ends.is_some();
                match &answer {
                    Answer::Done { won, fence } if won == &[true] => {
                        self.won(wait.claim, id, *fence);
                        self.let_readers_join(wait.claim, id, now);
                    }
                    // A failure reaches the waiter through its polls.
                    _ => self.missed(wait.claim, had_turn, now),
                }
            }
            LinkState::Opening | LinkState::Idle => {}
        }
        // Nothing is lost by starting afresh, which checks the server and its objects again.
        if let Answer::Refused(fault) = answer
            && self.links.get(&id).is_some_and(Link::is_spare)
        {
            self.end_link(id, Loss::ConnectionLost, &fault, now);
            self.open_after = now + REOPEN_AFTER;
        }
    }

    /// The connection could not be made, or can no longer be trusted.
    pub(crate) fn failed(&mut self, id: LinkId, fault: Fault, now: Instant) {
        let Some(link) = self.links.get(&id) else {
            return;
        };
        let (was_opening, is_primary) = (link.is_opening(), self.primary == Some(id));
        if matches!(fault, Fault::Unfit(_)) {
            self.end_everything(Loss::ConnectionLost, &fault);
        } else {
            self.end_link(id, Loss::ConnectionLost, &fault, now);
        }
        if was_opening || !is_primary {
            self.open_after = now + REOPEN_AFTER;
        }
        if was_opening && is_primary {
            self.give_up(fault, now);
        } else if was_opening && self.limits.pooled {
            // No lease can do without a connection of its own.
            if let Some(&claim) = self.untried.first() {
                self.fail(claim, &fault);
            }
        }
    }

    pub(super) fn expire(&mut self, now: Instant) {
        while let Some((&id, link)) = self
            .links
            .iter()
            .find(|(_, link)| link.deadline <= now && !link.is_spare())
        {
            // Otherwise this process stood still, which says nothing of the server.
            let was_ignored = matches!(link.state, LinkState::Batch(_) | LinkState::Wait(_))
                && now - link.sent >= self.lifetime() / 2
                && now - link.deadline <= TIMER_SLACK;
            let is_silent = was_ignored && self.primary == Some(id);
            self.failed(id, Fault::silent(), now);
            if is_silent {
                self.give_up(Fault::silent(), now);
                self.effects.push(Effect::Silent);
            }
        }
    }

    fn batch_answered(&mut self, link: LinkId, batch: SentBatch, answer: &Answer, now: Instant) {
        for id in batch.free {
            if let (Some(link), Some(claim)) = (self.links.get_mut(&link), self.claims.get(&id)) {
                link.held.remove(&id);
                if let Entry::Occupied(mut readers) = link.readers.entry(claim.key) {
                    *readers.get_mut() -= 1;
                    if *readers.get() == 0 {
                        readers.remove();
                    }
                }
            }
            self.effects.push(Effect::Ended(id, Loss::Released));
            self.forget(id);
        }
        let answered = batch.pings.into_iter().map(|id| Effect::Answered(id, None));
        self.effects.extend(answered);

        let outcome = match answer {
            Answer::Done { won, fence } => {
                self.delayed.take_if(|_| fence.is_some());
                Some(Ok((won, *fence)))
            }
            Answer::Delayed(fault) => self.delay(now).then_some(Err(fault)),
            Answer::Refused(fault) => Some(Err(fault)),
        };
        self.calls_retried &= self.primary != Some(link);
        for (id, call) in batch.calls {
            match (call, outcome) {
                (Call::Query(_), _) => {}
                (Call::Ping, _) => self.effects.push(Effect::Answered(id, None)),
                (Call::Draw, None) => drop(self.calls.insert(id, Call::Draw)),
                (Call::Draw, Some(Ok((_, fence)))) => {
                    self.effects.push(Effect::Answered(id, fence))
                }
                (Call::Draw, Some(Err(fault))) => self.fail(id, fault),
            }
        }
        let only_looked = self.limits.pooled && self.primary == Some(link);
        for (id, index) in batch.take.into_iter().zip(batch.places) {
            match outcome {
                None => self.try_again(id),
                Some(Err(fault)) => self.fail(id, fault),
                Some(Ok((won, _))) if won.get(index) != Some(&true) => self.missed(id, false, now),
                Some(Ok(_)) if only_looked => self.try_again(id),
                Some(Ok((_, fence))) => self.won(id, link, fence),
            }
        }
    }

    /// Notes a delay, and says whether it has gone on for too long.
    fn delay(&mut self, now: Instant) -> bool {
        let earlier = self
            .delayed
            .filter(|(_, last)| now - *last < LONGEST_DELAY / 10);
        let first = earlier.map_or(now, |(first, _)| first);
        let too_long = now - first >= LONGEST_DELAY;
        self.delayed = (!too_long).then_some((first, now));
        too_long
    }

    fn won(&mut self, id: Id, link_id: LinkId, fence: Option<Fence>) {
        if let (Some(claim), Some(link)) = (self.claims.get_mut(&id), self.links.get_mut(&link_id))
        {
            claim.state = ClaimState::Held(link_id);
            link.held.insert(id);
            if claim.key.is_shared() {
                *link.readers.entry(claim.key).or_default() += 1;
            }
            match claim.leaving {
                true => link.to_free.push_back(id),
                false => self.effects.push(Effect::Won(id, link_id, fence)),
            }
        }
    }

    /// The readers that had no connection to wait on go in with the one that had.
    fn let_readers_join(&mut self, winner: Id, link: LinkId, now: Instant) {
        let key = self.claims.get(&winner).map(|claim| claim.key);
        if let Some(key) = key.filter(|key| key.is_shared() && !self.limits.pooled) {
            let take: Vec<_> = self.waiting_readers(key).collect();
            if !take.is_empty() {
                self.send_batch(
                    link,
                    SentBatch {
                        take,
                        ..SentBatch::default()
                    },
                    now,
                );
            }
        }
    }

    pub(super) fn missed(&mut self, id: Id, had_turn: bool, now: Instant) {
        match self.claims.get_mut(&id) {
            Some(claim) if claim.waits && !claim.leaving => {
                if claim.schedule.is_none() {
                    self.effects.push(Effect::Waiting(id));
                }
                (claim.state, claim.retried) = (ClaimState::Waiting, false);
                self.waiters.add(id, claim, had_turn, now);
            }
            _ => {
                self.effects.push(Effect::Busy(id));
                self.forget(id);
            }
        }
    }

    /// Ends a connection and its leases. What it had been sent is tried once more on another.
    fn end_link(&mut self, id: LinkId, loss: Loss, fault: &Fault, now: Instant) {
        let Some(link) = self.links.remove(&id) else {
            return;
        };
        self.primary.take_if(|primary| *primary == id);
        for claim in link.held {
            self.effects.push(Effect::Ended(claim, loss));
            self.forget(claim);
        }
        link.pings.into_iter().for_each(|id| self.fail(id, fault));
        match link.state {
            LinkState::Batch(batch) => {
                batch.pings.into_iter().for_each(|id| self.fail(id, fault));
                // A statement that ends every connection that it is sent to must not go round.
                let is_repeat = mem::replace(&mut self.calls_retried, !batch.calls.is_empty());
                for (id, call) in batch.calls {
                    match is_repeat {
                        true => self.fail(id, fault),
                        false => drop(self.calls.insert(id, call)),
                    }
                }
                for id in batch.take {
                    let claim = self.claims.get_mut(&id);
                    match claim.is_some_and(|claim| mem::replace(&mut claim.retried, true)) {
                        true => self.fail(id, fault),
                        false => self.try_again(id),
                    }
                }
            }
            LinkState::Wait(wait) => self.missed(wait.claim, false, now),
            LinkState::Opening | LinkState::Idle => {}
        }
        self.effects.push(Effect::Close(id));
    }

    /// The server is out of reach: fails everyone who is waiting for it. Leases on other
    /// connections last as long as those do.
    fn give_up(&mut self, fault: Fault, now: Instant) {
        let unheld = |(id, claim): (&Id, &Claim)| {
            Some(*id).filter(|_| !matches!(claim.state, ClaimState::Held(_)))
        };
        for id in self.claims.iter().filter_map(unheld).collect::<Vec<_>>() {
            self.effects.push(Effect::Failed(id, fault.clone()));
            self.leave(id);
        }
        for id in mem::take(&mut self.calls).into_keys() {
            self.fail(id, &fault);
        }
        self.outage = Some((now, fault));
    }

    pub(super) fn end_everything(&mut self, loss: Loss, fault: &Fault) {
        let failed = |id| Effect::Failed(id, fault.clone());
        for (id, claim) in mem::take(&mut self.claims) {
            self.waiters.remove(id, &claim);
            self.effects.push(match claim.state {
                ClaimState::Held(_) => Effect::Ended(id, loss),
                _ => failed(id),
            });
        }
        (self.by_key, self.untried, self.primary) = Default::default();
        let calls = mem::take(&mut self.calls);
        self.effects.extend(calls.into_keys().map(failed));
        for (id, link) in mem::take(&mut self.links) {
            self.effects.extend(link.pings.into_iter().map(failed));
            if let LinkState::Batch(batch) = link.state {
                let calls = batch.calls.into_iter().map(|(id, _)| id);
                self.effects.extend(calls.chain(batch.pings).map(failed));
            }
            self.effects.push(Effect::Close(id));
        }
    }
}
