//! Who has a name or waits for it, in which mode, and until when.

use lock_core::Fence;
pub(crate) use lock_core::Mode;

/// Nanoseconds since the locker was built: half the size of an `Instant`, and fits an atomic.
pub(crate) type Tick = i64;

/// The deadline of a lease that cannot expire.
pub(crate) const NEVER: Tick = Tick::MAX;

/// `Fence::from_clock` is at most `1 << 62`, which leaves centuries of grants below this.
pub(crate) const FIRST_TICKET: u64 = 3 << 61;

/// A lease's fence or a waiter's ticket, with its mode in the lowest bit. One word keeps an entry in
/// the cache line of its mutex.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Owner(u64);

impl Owner {
    #[inline(always)]
    pub(crate) fn new(fence_or_ticket: u64, mode: Mode) -> Self {
        Self(fence_or_ticket << 1 | mode as u64)
    }

    #[inline(always)]
    pub(crate) fn is_shared(self) -> bool {
        self.0 & 1 == Mode::Shared as u64
    }

    pub(crate) fn mode(self) -> Mode {
        match self.is_shared() {
            true => Mode::Shared,
            false => Mode::Exclusive,
        }
    }

    /// `None` for a ticket.
    pub(crate) fn fence(self) -> Option<Fence> {
        Fence::new(self.0 >> 1).filter(|fence| fence.get() < FIRST_TICKET)
    }
}
