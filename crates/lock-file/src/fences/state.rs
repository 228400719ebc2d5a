//! What the ledger says, and the rules by which that changes.

use std::fmt;

use sha2::{Digest, Sha256};

const VERSION: u32 = 1;

/// How far a ceiling is put above the counter at most: the number of fences to one sync.
const HEADROOM: u64 = 1 << 20;

/// Shown as the name of the ledger's one file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct State {
    /// The highest fence that was reserved.
    pub(super) counter: u64,
    /// How far the counter may go without another sync.
    pub(super) ceiling: u64,
}

impl State {
    pub(super) fn parse(name: &str) -> Result<Self, String> {
        let mut numbers = name.strip_prefix('v').unwrap_or_default().split('-');
        let mut next = || numbers.next()?.parse::<u64>().ok();
        match (next(), next(), next()) {
            (Some(version), ..) if version > VERSION.into() => Err(format!(
                "the ledger has the newer format {version}, and this program knows {VERSION}"
            )),
            (_, Some(counter), Some(ceiling))
                if counter <= ceiling && name == (Self { counter, ceiling }).to_string() =>
            {
                Ok(Self { counter, ceiling })
            }
            _ => Err("the ledger is damaged: this is not a valid state".to_owned()),
        }
    }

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

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = format!("v{VERSION}-{}-{}", self.counter, self.ceiling);
        write!(f, "{text}-{}", hex::encode(&Sha256::digest(&text)[..4]))
    }
}
