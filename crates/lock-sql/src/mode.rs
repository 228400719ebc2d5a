use lock_core::Result;
use lock_local::{NameQueue, Turn};

/// How a lock is held.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Mode {
    Exclusive,
    Shared,
}

impl Mode {
    /// Waits for the turn at `name` among the callers in this process.
    pub(crate) async fn enter(
        self,
        queue: &NameQueue,
        name: &str,
        waiting: impl FnMut(),
    ) -> Result<Turn> {
        match self {
            Self::Exclusive => queue.enter(name, waiting).await,
            Self::Shared => queue.enter_shared(name, waiting).await,
        }
    }

    pub(crate) fn try_enter(self, queue: &NameQueue, name: &str) -> Result<Option<Turn>> {
        match self {
            Self::Exclusive => queue.try_enter(name),
            Self::Shared => queue.try_enter_shared(name),
        }
    }
}
