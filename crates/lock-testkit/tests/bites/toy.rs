//! A small backend with a store, failures and lost locks, into which one flaw can be built.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Mutex, OnceLock},
    time::Duration,
};

use async_trait::async_trait;
use lock_core::{
    Deadliner, Fence, Lease, LockError, Locker, Loss, Mark, MarkStore, Result, SharedLocker,
};
use lock_local::{NameQueue, Turn};
use lock_testkit::{Counts, Fails, Fixture, KeepsMarks, Loses, Shares};
use tokio::{task::yield_now, time::sleep};

pub(crate) const SOUND: u8 = 0;
pub(crate) const REPEATS_A_FENCE: u8 = 1;
pub(crate) const RELEASES_BY_NAME: u8 = 2;
pub(crate) const LEAKS_ON_CANCEL: u8 = 3;
pub(crate) const IGNORES_CASE: u8 = 4;
pub(crate) const TRUSTS_ITS_MEMORY: u8 = 5;
pub(crate) const CALLS_FAILURE_BUSY: u8 = 6;
pub(crate) const KEEPS_ROWS: u8 = 7;
pub(crate) const LOWERS_A_MARK: u8 = 8;
pub(crate) const MARKS_UNFENCED: u8 = 9;
pub(crate) const READS_UNLOCKED: u8 = 10;

#[derive(Default)]
struct Store {
    holders: HashMap<String, Option<Fence>>,
    /// Kept here, so that a lock that is lost gives up its turn too.
    turns: HashMap<Fence, Turn>,
    failing: HashSet<String>,
    last_fence: u64,
    marks: HashMap<String, Mark>,
}

#[derive(Clone)]
pub(crate) struct Toy<const FLAW: u8> {
    store: Arc<Mutex<Store>>,
    queue: NameQueue,
}

impl<const FLAW: u8> Toy<FLAW> {
    fn key(name: &str) -> String {
        match FLAW {
            IGNORES_CASE => name.to_lowercase(),
            _ => name.to_owned(),
        }
    }

    async fn grant(&self, name: &str, turn: Turn) -> Result<Option<Box<dyn Lease>>> {
        let fence = {
            let mut store = self.store.lock().unwrap();
            if store.failing.contains(name) {
                return match FLAW {
                    CALLS_FAILURE_BUSY => Ok(None),
                    _ => Err(LockError::backend_failed("acquire", name, "it is down")),
                };
            }
            store.last_fence += u64::from(FLAW != REPEATS_A_FENCE);
            let fence = Fence::new(store.last_fence).unwrap();
            store.holders.insert(Self::key(name), Some(fence));
            store.turns.insert(fence, turn);
            fence
        };
        // The answer is on its way, and nothing yet would free the lock.
        if FLAW == LEAKS_ON_CANCEL {
            yield_now().await;
        }
        let lease = ToyLease {
            toy: self.clone(),
            name: name.to_owned(),
            fence,
            ended: OnceLock::new(),
        };
        yield_now().await;
        Ok(Some(Box::new(lease)))
    }

    fn holder(&self, name: &str) -> Option<Fence> {
        *self.store.lock().unwrap().holders.get(&Self::key(name))?
    }

    fn free(&self, name: &str) {
        let mut store = self.store.lock().unwrap();
        let holder = match FLAW {
            KEEPS_ROWS => store.holders.insert(Self::key(name), None),
            _ => store.holders.remove(&Self::key(name)),
        };
        if let Some(fence) = holder.flatten() {
            store.turns.remove(&fence);
        }
    }
}

#[async_trait]
impl<const FLAW: u8> Locker for Toy<FLAW> {
    async fn acquire(&self, name: &str) -> Result<Box<dyn Lease>> {
        let turn = self.queue.enter(&Self::key(name), || ()).await?;
        Ok(self.grant(name, turn).await?.unwrap())
    }

    async fn try_acquire(&self, name: &str) -> Result<Option<Box<dyn Lease>>> {
        match self.queue.try_enter(&Self::key(name))? {
            Some(turn) => self.grant(name, turn).await,
            None => Ok(None),
        }
    }
}

#[async_trait]
impl<const FLAW: u8> MarkStore for Toy<FLAW> {
    async fn read_mark(&self, lease: &dyn Lease) -> Result<Option<Mark>> {
        Ok(self.store.lock().unwrap().marks.get(lease.name()).copied())
    }

    async fn raise_mark(&self, lease: &dyn Lease, mark: Mark) -> Result<()> {
        if FLAW != MARKS_UNFENCED {
            lease.extend().await?;
        }
        let marks = &mut self.store.lock().unwrap().marks;
        let stored = marks.entry(lease.name().to_owned()).or_insert(mark);
        if mark > *stored || FLAW == LOWERS_A_MARK {
            *stored = mark;
        }
        Ok(())
    }
}

#[async_trait]
impl SharedLocker for Toy<READS_UNLOCKED> {
    async fn acquire_shared(&self, name: &str) -> Result<Box<dyn Lease>> {
        Ok(self.try_acquire_shared(name).await?.unwrap())
    }

    async fn try_acquire_shared(&self, name: &str) -> Result<Option<Box<dyn Lease>>> {
        Self::create(Duration::MAX).await.try_acquire(name).await
    }
}

struct ToyLease<const FLAW: u8> {
    toy: Toy<FLAW>,
    name: String,
    fence: Fence,
    ended: OnceLock<Loss>,
}

impl<const FLAW: u8> ToyLease<FLAW> {
    fn check(&self, operation: &'static str) -> Result<()> {
        if self.toy.holder(&self.name) == Some(self.fence) {
            return Ok(());
        }
        let reason = *self.ended.get_or_init(|| Loss::ConnectionLost);
        Err(LockError::not_held(
            operation, &self.name, self.fence, reason,
        ))
    }

    fn end(&self) {
        if self.check("release").is_ok() || FLAW == RELEASES_BY_NAME {
            self.ended.get_or_init(|| Loss::Released);
            self.toy.free(&self.name);
        }
    }
}

#[async_trait]
impl<const FLAW: u8> Lease for ToyLease<FLAW> {
    fn name(&self) -> &str {
        &self.name
    }

    fn fence(&self) -> Fence {
        self.fence
    }

    fn deadliner(&self) -> Option<&dyn Deadliner> {
        None
    }

    async fn extend(&self) -> Result<()> {
        match (FLAW, self.ended.get()) {
            (TRUSTS_ITS_MEMORY, None) => Ok(()),
            _ => self.check("extend"),
        }
    }

    async fn release(&self) -> Result<()> {
        yield_now().await;
        self.end();
        match self.ended.get() {
            Some(Loss::Released) => Ok(()),
            _ => self.check("release"),
        }
    }

    async fn lost(&self) -> LockError {
        loop {
            match self.check("hold") {
                Ok(()) => sleep(Duration::from_millis(100)).await,
                Err(loss) => return loss,
            }
        }
    }
}

impl<const FLAW: u8> Drop for ToyLease<FLAW> {
    fn drop(&mut self) {
        self.end();
    }
}

impl<const FLAW: u8> Fixture for Toy<FLAW> {
    const HAS_DEADLINE: bool = false;
    const PAUSE_TIME: bool = true;

    async fn create(_: Duration) -> Self {
        let store = Store {
            last_fence: Fence::from_clock().get(),
            ..Store::default()
        };
        Self {
            store: Arc::new(Mutex::new(store)),
            queue: NameQueue::default(),
        }
    }

    async fn locker(&self) -> impl Locker + 'static {
        self.clone()
    }
}

impl<const FLAW: u8> KeepsMarks for Toy<FLAW> {
    async fn mark_store(&self) -> impl MarkStore + 'static {
        self.clone()
    }
}

impl Shares for Toy<READS_UNLOCKED> {
    async fn shared_locker(&self) -> impl SharedLocker + 'static {
        self.clone()
    }
}

impl<const FLAW: u8> Loses for Toy<FLAW> {
    async fn lose(&self, name: &str) {
        self.free(name);
    }
}

impl<const FLAW: u8> Fails for Toy<FLAW> {
    async fn fail(&self, name: &str) {
        self.store.lock().unwrap().failing.insert(name.to_owned());
    }

    async fn recover(&self, name: &str) {
        self.store.lock().unwrap().failing.remove(name);
    }
}

impl<const FLAW: u8> Counts for Toy<FLAW> {
    async fn entries(&self) -> usize {
        self.store.lock().unwrap().holders.len()
    }
}
