//! The waiters that have no place in the server's queue. They poll, which wins a key that nobody
//! else is queued for, and take turns at the queue, which wins the others.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use super::types::{Claim, Id, Schedule};

const SHORTEST_POLL: Duration = Duration::from_millis(2);
const LONGEST_POLL: Duration = Duration::from_millis(256);
/// Bounds the polls of any number of waiters at 10,000 keys a second.
const POLL_SPACING: Duration = Duration::from_micros(100);

/// Polling gets this long before a new waiter takes another's place.
const FIRST_TURN_AFTER: Duration = Duration::from_millis(20);
/// A turn that does not win doubles the next, so that one outlasts the queue in the end.
const FIRST_TURN: Duration = Duration::from_millis(100);
const LONGEST_TURN: Duration = Duration::from_secs(8);

pub(super) struct Waiters {
    /// Polls fall on multiples of their interval since this, so that many share a statement.
    epoch: Instant,
    poll_after: Instant,
    by_poll: BTreeSet<(Instant, Id)>,
    by_turn: BTreeSet<(Instant, Id)>,
}

impl Waiters {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            epoch: now,
            poll_after: now,
            by_poll: BTreeSet::new(),
            by_turn: BTreeSet::new(),
        }
    }

    pub(super) fn epoch(&self) -> Instant {
        self.epoch
    }

    pub(super) fn len(&self) -> usize {
        self.by_turn.len()
    }

    /// Adds a claim that has just missed, perhaps at the end of a turn.
    pub(super) fn add(&mut self, id: Id, claim: &mut Claim, had_turn: bool, now: Instant) {
        let schedule = claim.schedule.get_or_insert(Schedule {
            since: now,
            poll_at: now,
            turn_at: now + FIRST_TURN_AFTER,
            turn: FIRST_TURN,
        });
        if had_turn {
            // So those who wait for long holds use two connections at most, however many they are.
            let rest = u32::try_from(self.len() / 2).unwrap_or(u32::MAX);
            schedule.turn_at = schedule
                .turn_at
                .max(now + schedule.turn * rest.clamp(4, 10_000));
            schedule.turn = LONGEST_TURN.min(schedule.turn * 2);
        }
        let interval = ((now - schedule.since) / 8).clamp(SHORTEST_POLL, LONGEST_POLL);
        let interval = (interval.as_millis() as u64).next_power_of_two();
        let elapsed = (now - self.epoch).as_millis() as u64;
        let poll_at = (elapsed + 1).next_multiple_of(interval);
        schedule.poll_at = self.epoch + Duration::from_millis(poll_at);
        self.by_poll.insert((schedule.poll_at, id));
        self.by_turn.insert((schedule.turn_at, id));
    }

    /// Puts off the poll and the turn of a claim that has no need of them for now.
    pub(super) fn postpone(&mut self, id: Id, claim: &mut Claim, now: Instant) {
        self.remove(id, claim);
        if let Some(schedule) = &mut claim.schedule {
            schedule.poll_at = now + LONGEST_POLL;
            schedule.turn_at = schedule.turn_at.max(schedule.poll_at);
            self.by_poll.insert((schedule.poll_at, id));
            self.by_turn.insert((schedule.turn_at, id));
        }
    }

    pub(super) fn remove(&mut self, id: Id, claim: &Claim) {
        if let Some(schedule) = claim.schedule {
            self.by_poll.remove(&(schedule.poll_at, id));
            self.by_turn.remove(&(schedule.turn_at, id));
        }
    }

    /// The waiter whose turn comes next, and when it is due.
    pub(super) fn next_turn(&self) -> Option<(Instant, Id)> {
        self.by_turn.first().copied()
    }

    pub(super) fn next_poll(&self) -> Option<Instant> {
        let (at, _) = self.by_poll.first()?;
        Some(self.poll_after.max(*at))
    }

    /// At most `limit` waiters to poll for now.
    pub(super) fn due_polls(&mut self, limit: usize, now: Instant) -> Vec<Id> {
        if now < self.poll_after {
            return Vec::new();
        }
        let due = self.by_poll.iter().take_while(|(at, _)| *at <= now);
        let due: Vec<_> = due.take(limit).map(|(_, id)| *id).collect();
        if !due.is_empty() {
            self.poll_after = now + SHORTEST_POLL.max(POLL_SPACING * due.len() as u32);
        }
        due
    }
}
