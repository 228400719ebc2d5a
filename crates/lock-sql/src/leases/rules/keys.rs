//! Which of a locker's claims on one key may go to the server.
//!
//! A server lets a connection take a lock that it has, in either mode and ahead of the queue. So:
//!
//! - No claim goes while an older writer's is not over.
//! - A writer behind readers is not tried. It waits, on a connection that is not theirs, so that
//!   other processes' readers queue behind it too.
//! - The readers on one connection share one lock. One that joins them asks the server only whether
//!   anybody is queued, and the last to go frees it.
//! - Readers with no place in the server's queue go in with one that has a place.

use super::{
    Rules,
    types::{Claim, ClaimState, Id, Key, Link},
};
use lock_core::Mode;

impl Rules {
    /// Whether a lease has `key`, in either mode.
    pub(crate) fn holds(&self, key: Key) -> bool {
        let ids = self
            .claims_on(key, Mode::Exclusive)
            .chain(self.claims_on(key, Mode::Shared));
        let mut claims = ids.filter_map(|id| self.claims.get(&id));
        claims.any(|claim| matches!(claim.state, ClaimState::Held(_)))
    }

    /// The oldest exclusive claim on `key`, which is the only one that can hold it.
    pub(crate) fn first_writer(&self, key: Key) -> Option<Id> {
        self.claims_on(key, Mode::Exclusive).next()
    }

    /// Whether a claim whose caller has not left excludes a new one on `key`.
    pub(super) fn is_taken(&self, key: Key) -> bool {
        let readers = self
            .claims_on(key, Mode::Shared)
            .filter(|_| !key.is_shared());
        let mut rivals = self.claims_on(key, Mode::Exclusive).chain(readers);
        rivals.any(|id| self.claims.get(&id).is_some_and(|claim| !claim.leaving))
    }

    /// Whether `id` is a writer with readers ahead of it.
    pub(super) fn is_behind_readers(&self, id: Id) -> bool {
        let writer = self.claims.get(&id).filter(|claim| !claim.key.is_shared());
        let reader = writer.and_then(|claim| self.claims_on(claim.key, Mode::Shared).next());
        reader.is_some_and(|reader| reader < id)
    }

    /// Lets a claim that is behind go as far as it may.
    pub(super) fn promote(&mut self, id: Id) {
        let Some(claim) = self
            .claims
            .get(&id)
            .filter(|claim| claim.state == ClaimState::Behind)
        else {
            return;
        };
        let writer = self.claims_on(claim.key, Mode::Exclusive).next();
        match (
            writer.is_some_and(|writer| writer < id),
            self.is_behind_readers(id),
        ) {
            (false, false) => self.try_again(id),
            (false, true) if claim.waits => self.missed(id, false, self.now),
            _ => {}
        }
    }

    /// Lets those go on that were behind a claim which is over.
    pub(super) fn promote_after(&mut self, id: Id, claim: &Claim) {
        let writer = self.claims_on(claim.key, Mode::Exclusive).next();
        if !claim.key.is_shared() {
            for reader in self.claims_on(claim.key, Mode::Shared).collect::<Vec<_>>() {
                self.promote(reader);
            }
        }
        let Some(writer) = writer.filter(|writer| *writer > id) else {
            return;
        };
        match self.claims.get(&writer) {
            Some(claim)
                if claim.state == ClaimState::Waiting && !self.is_behind_readers(writer) =>
            {
                self.waiters.remove(writer, claim);
                self.try_again(writer);
            }
            _ => self.promote(writer),
        }
    }

    /// The readers of `key` that have no place in the server's queue.
    pub(super) fn waiting_readers(&self, key: Key) -> impl Iterator<Item = Id> {
        let is_waiting = |id: &Id| {
            self.claims
                .get(id)
                .is_some_and(|claim| claim.state == ClaimState::Waiting)
        };
        self.claims_on(key, Mode::Shared).filter(is_waiting)
    }

    /// Postpones `id` if it is a reader that will go in with another. Its turn would cost them both
    /// that place, and it would be left behind if its poll were under way at the grant.
    pub(super) fn rides_along(&mut self, id: Id) -> bool {
        let key_of = |id| self.claims.get(&id).map(|claim| claim.key);
        let key = key_of(id).filter(|key| key.is_shared() && !self.limits.pooled);
        let waits = self.links.values().filter_map(Link::wait);
        let mut waits = waits.filter(|wait| !wait.interrupted);
        let has_place = key.is_some() && waits.any(|wait| key_of(wait.claim) == key);
        if let Some(claim) = self.claims.get_mut(&id).filter(|_| has_place) {
            self.waiters.postpone(id, claim, self.now);
        }
        has_place
    }

    fn claims_on(&self, key: Key, mode: Mode) -> impl Iterator<Item = Id> {
        let key = key.in_mode(mode);
        self.by_key
            .range((key, Id::MIN)..=(key, Id::MAX))
            .map(|(_, id)| *id)
    }
}
