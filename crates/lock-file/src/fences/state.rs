//! What the ledger says, and the rules by which that changes.

use crate::register::Value;

/// How far a ceiling is put above the counter at most: the number of fences to one sync.
const HEADROOM: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct State {
    /// The highest fence that was reserved.
    pub(super) counter: u64,
    /// How far the counter may go without another sync.
    pub(super) ceiling: u64,
}

impl State {
    /// The state for a locker that has just arrived, and cannot know if the power was lost.
    pub(super) fn lifted(self, floor: u64) -> Self {
        let counter = self.ceiling.max(floor);
        let ceiling = counter;
        Self { counter, ceiling }
    }

    /// The state with up to `wanted` more fences reserved. Neither number passes `clock` for the
    /// sake of speed, so a ledger that starts afresh from the clock starts above this one.
    pub(super) fn reserved(self, wanted: u64, clock: u64) -> Self {
        let room = clock.saturating_sub(self.counter);
        let counter = self.counter.saturating_add(wanted.min(room).max(1));
        let ceiling = if counter <= self.ceiling {
            self.ceiling
        } else {
            counter.max(self.counter + room.min(HEADROOM))
        };
        Self { counter, ceiling }
    }
}

impl Value for State {
    const KIND: &str = "ledger";

    fn from_numbers(counter: u64, ceiling: u64) -> Option<Self> {
        (counter <= ceiling).then_some(Self { counter, ceiling })
    }

    fn numbers(self) -> (u64, u64) {
        (self.counter, self.ceiling)
    }
}
