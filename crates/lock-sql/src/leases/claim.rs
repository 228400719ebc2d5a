//! What the driver and one caller of `acquire` share.

use std::{
    sync::{Arc, Mutex},
    time::Instant,
};

use lock_core::{Fence, Loss, backend::Tenure};
use lock_local::Turn;
use tokio::sync::Notify;

use super::{fault::Fault, rules::LinkId};
use crate::{room::Slot, sync::lock};

/// The deadline of one connection's leases.
pub(super) type Deadline = Arc<Mutex<Instant>>;

pub(super) struct Claim {
    state: Mutex<State>,
    changed: Notify,
}

/// The driver drops the slot and the turn when the claim ends, so that a lost lease that is still
/// kept blocks nobody.
struct State {
    progress: Progress,
    slot: Option<Slot>,
    turn: Option<Turn>,
    tenure: Option<Arc<Tenure>>,
}

#[derive(Clone)]
pub(super) enum Progress {
    Trying,
    Waiting,
    Won(Grant),
    Busy,
    Failed(Fault),
    Ended(Loss),
}

#[derive(Clone)]
pub(super) struct Grant {
    pub(super) link: LinkId,
    pub(super) deadline: Deadline,
    pub(super) fence: Option<Fence>,
}

impl Claim {
    pub(super) fn new(turn: Turn, slot: Slot) -> Arc<Self> {
        let state = State {
            progress: Progress::Trying,
            slot: Some(slot),
            turn: Some(turn),
            tenure: None,
        };
        Arc::new(Self {
            state: Mutex::new(state),
            changed: Notify::new(),
        })
    }

    /// Tells the caller. Two threads can do so out of order, so progress only moves forward.
    pub(super) fn advance(&self, progress: Progress) {
        let mut state = lock(&self.state);
        if progress.stage() <= state.progress.stage() {
            return;
        }
        // A waiter takes no room.
        let slot = (state.slot).take_if(|_| !matches!(progress, Progress::Won(_)));
        let turn = state.turn.take_if(|_| progress.is_over());
        let tenure = state.tenure.take();
        state.progress = progress.clone();
        drop(state);
        // First, so that a caller whose release has returned finds the room free.
        drop(slot);
        if let (Some(tenure), Progress::Ended(loss)) = (tenure, progress) {
            tenure.end(loss);
        }
        drop(turn);
        self.changed.notify_one();
    }

    /// Waits until the progress is one that `is_wanted`.
    pub(super) async fn until(&self, is_wanted: impl Fn(&Progress) -> bool) -> Progress {
        loop {
            let progress = lock(&self.state).progress.clone();
            if is_wanted(&progress) {
                return progress;
            }
            self.changed.notified().await;
        }
    }

    pub(super) fn is_over(&self) -> bool {
        lock(&self.state).progress.is_over()
    }

    pub(super) fn has_slot(&self) -> bool {
        lock(&self.state).slot.is_some()
    }

    /// Makes a lease of a claim that has won. It ends at once if the claim has ended.
    pub(super) fn attach(&self, tenure: &Arc<Tenure>, slot: Option<Slot>) {
        let mut state = lock(&self.state);
        if let Progress::Ended(loss) = state.progress {
            drop(state);
            tenure.end(loss);
        } else {
            state.tenure = Some(Arc::clone(tenure));
            state.slot = slot.or(state.slot.take());
            if let Some(turn) = &state.turn {
                turn.granted(tenure.fence());
                // A writer that comes after a reader waits on the server, where everybody sees it.
                if turn.is_shared() {
                    turn.step_aside();
                }
            }
        }
    }

    /// The connection and the fence of its lease, until a release begins.
    pub(super) fn lease(&self) -> Option<(LinkId, Fence)> {
        let state = lock(&self.state);
        match (&state.progress, &state.tenure, &state.turn) {
            (Progress::Won(grant), Some(tenure), Some(_)) => Some((grant.link, tenure.fence())),
            _ => None,
        }
    }

    /// What lets the next caller in, for one that has told the driver that it is leaving.
    pub(super) fn vacate(&self) -> (Option<Slot>, Option<Turn>) {
        let mut state = lock(&self.state);
        (state.slot.take(), state.turn.take())
    }
}

impl Progress {
    fn stage(&self) -> u8 {
        match self {
            Self::Trying => 0,
            Self::Waiting => 1,
            Self::Won(_) => 2,
            Self::Busy | Self::Failed(_) | Self::Ended(_) => 3,
        }
    }

    pub(super) fn is_over(&self) -> bool {
        self.stage() == 3
    }
}
