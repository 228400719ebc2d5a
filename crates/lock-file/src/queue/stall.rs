//! When a waiter may pass those before it, who may have been stopped.

use std::time::{Duration, Instant};

/// How long a free lock is left for each waiter that is ahead.
const GRACE: Duration = Duration::from_millis(50);

/// Longer than it takes a waiter to wake, unless something is amiss.
const USUAL_HAND_OFF: Duration = Duration::from_millis(5);

/// For how long a lock has been free without a grant.
#[derive(Default)]
pub(crate) struct Stall(Option<Sightings>);

struct Sightings {
    first: Instant,
    last: Instant,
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
        let first = earlier.map_or(now, |seen| seen.first);
        self.0 = Some(Sightings {
            first,
            last: now,
            record,
        });
        let stalled = now - first;
        if stalled >= GRACE.saturating_mul(ahead.try_into().unwrap_or(u32::MAX)) {
            Verdict::Overtake
        } else if stalled >= USUAL_HAND_OFF {
            Verdict::WakeAll
        } else {
            Verdict::Wait
        }
    }

    /// Other waiters lock the file for an instant when they look. A lock that stays taken is
    /// a holder's, even one that writes no record, such as `flock(1)`.
    pub(crate) fn saw_taken(&mut self, now: Instant) {
        self.0.take_if(|seen| now - seen.last > GRACE);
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
        let verdicts = [0, 4, 5, 149, 150].map(|ms| stall.saw_free(None, 3, at(ms)));
        assert_eq!(verdicts, [Wait, Wait, WakeAll, WakeAll, Overtake]);
    }

    #[test]
    fn a_grant_starts_the_count_again() {
        let (mut stall, at) = (Stall::default(), clock());
        stall.saw_free(Some(1), 1, at(0));
        assert_eq!(stall.saw_free(Some(2), 1, at(60)), Wait);
    }

    #[test]
    fn a_long_hold_starts_the_count_again_but_a_look_does_not() {
        for (taken, verdict) in [(10, Overtake), (90, Wait)] {
            let (mut stall, at) = (Stall::default(), clock());
            stall.saw_free(None, 1, at(0));
            stall.saw_taken(at(taken));
            assert_eq!(stall.saw_free(None, 1, at(100)), verdict);
        }
    }
}
