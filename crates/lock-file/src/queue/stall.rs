//! When a waiter may pass those before it, who may have been stopped.

use std::time::{Duration, Instant};

/// How long a free lock is left for the first waiter, who has only to wake.
const GRACE: Duration = Duration::from_millis(50);

/// How much longer it is left for each further one, who must also notice the stall and sit it out.
const TICKET_GRACE: Duration = Duration::from_millis(400);

/// How much longer still while the queue moves without a grant, as it does when waiters give up.
const CHURN_GRACE: Duration = Duration::from_secs(1);

/// Longer than it takes a waiter to wake, unless something is amiss.
const USUAL_HAND_OFF: Duration = Duration::from_millis(5);

/// For how long a lock has been free without a grant.
#[derive(Default)]
pub(crate) struct Stall(Option<Sightings>);

struct Sightings {
    first: Instant,
    last: Instant,
    ahead: usize,
    /// When `ahead` last fell. Whoever moved up then has had no time to take the lock.
    moved: Instant,
    /// The lock file's record, which every grant to a waiter changes.
    record: Option<u64>,
}

/// What a waiter does that finds the lock free while others are before it.
#[derive(Debug, PartialEq)]
pub(crate) enum Verdict {
    Wait,
    /// So that each of them starts to count, and the first that is awake gets there first.
    WakeAll,
    Overtake,
}

impl Stall {
    pub(crate) fn saw_free(&mut self, record: Option<u64>, ahead: usize, now: Instant) -> Verdict {
        let earlier = self.0.take().filter(|seen| seen.record == record);
        let (first, previous, moved) = match earlier {
            Some(seen) if ahead < seen.ahead => (seen.first, seen.last, now),
            Some(seen) => (seen.first, seen.last, seen.moved),
            None => (now, now, now),
        };
        self.0 = Some(Sightings {
            first,
            last: now,
            ahead,
            moved,
            record,
        });
        let tickets = ahead.saturating_sub(1).try_into().unwrap_or(u32::MAX);
        let grace = GRACE + TICKET_GRACE * tickets;
        // Once it is no usual hand-off, and again in each period of grace.
        let period = |at: Instant| {
            let late = (at - first).checked_sub(USUAL_HAND_OFF)?;
            Some(late.as_nanos() / GRACE.as_nanos())
        };
        if now - moved >= grace || now - first >= grace + CHURN_GRACE {
            Verdict::Overtake
        } else if period(now) > period(previous) {
            Verdict::WakeAll
        } else {
            Verdict::Wait
        }
    }

    /// Other waiters lock the file for an instant when they look. A lock that stays taken is
    /// a holder's, even one that writes no record, such as `flock(1)`.
    pub(crate) fn saw_taken(&mut self, now: Instant) {
        self.0.take_if(|seen| now - seen.last > TICKET_GRACE);
    }
}

#[cfg(test)]
mod tests {
    use super::{Verdict::*, *};

    fn clock() -> impl Fn(u64) -> Instant {
        let start = Instant::now();
        move |ms| start + Duration::from_millis(ms)
    }

    #[test]
    fn each_waiter_ahead_gets_its_grace() {
        let (mut stall, at) = (Stall::default(), clock());
        let verdicts = [0, 4, 5, 54, 849, 850].map(|ms| stall.saw_free(None, 3, at(ms)));
        assert_eq!(verdicts, [Wait, Wait, WakeAll, Wait, WakeAll, Overtake]);
    }

    #[test]
    fn a_waiter_that_has_just_moved_up_is_not_passed_unless_that_goes_on_and_on() {
        let (mut stall, at) = (Stall::default(), clock());
        let looks = [(2, 0), (1, 200), (2, 240), (1, 1049), (1, 1050)];
        let passes = looks.map(|(ahead, ms)| stall.saw_free(None, ahead, at(ms)) == Overtake);
        assert_eq!(passes, [false, false, false, false, true]);
    }

    #[test]
    fn a_grant_starts_the_count_again() {
        let (mut stall, at) = (Stall::default(), clock());
        stall.saw_free(Some(1), 1, at(0));
        assert_eq!(stall.saw_free(Some(2), 1, at(60)), Wait);
    }

    #[test]
    fn a_long_hold_starts_the_count_again_but_a_look_does_not() {
        for (taken, verdict) in [(10, Overtake), (490, Wait)] {
            let (mut stall, at) = (Stall::default(), clock());
            stall.saw_free(None, 1, at(0));
            stall.saw_taken(at(taken));
            assert_eq!(stall.saw_free(None, 1, at(500)), verdict);
        }
    }
}
