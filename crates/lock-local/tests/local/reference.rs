//! Random calls and clock steps, checked against a model that is too simple to be wrong.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, Wake, Waker},
    time::Duration,
};

use fastrand::Rng;
use futures_util::{FutureExt, future::BoxFuture};
use lock_core::{Fence, Inspect, Lease, LockError, Loss, Mode, NameInUse};
use lock_local::{LocalLease, LocalLocker};
use tokio::{
    task::yield_now,
    time::{Instant, sleep},
};

const NAMES: [&str; 3] = ["a", "b", "a name that is too long to be stored inline"];
const TTL_MS: u64 = 8;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Id {
    number: usize,
    shared: bool,
}

impl Id {
    fn mode(self) -> Mode {
        match self.shared {
            true => Mode::Shared,
            false => Mode::Exclusive,
        }
    }
}

/// The model of one name. Time is in milliseconds.
#[derive(Default)]
struct Lock {
    /// Each with its deadline.
    owners: BTreeMap<Id, Option<u64>>,
    queue: VecDeque<Id>,
    highest: Option<Fence>,
}

impl Lock {
    fn fits(&self, id: Id) -> bool {
        self.owners.keys().all(|owner| owner.shared && id.shared)
    }

    fn is_free_for(&self, id: Id) -> bool {
        self.queue.is_empty() && self.fits(id)
    }

    fn pass_on(&mut self, deadline: Option<u64>) {
        while let Some(&next) = self.queue.front().filter(|next| self.fits(**next)) {
            self.queue.pop_front();
            self.owners.insert(next, deadline);
        }
    }

    fn leave(&mut self, id: Id, deadline: Option<u64>) {
        self.queue.retain(|waiter| *waiter != id);
        self.owners.remove(&id);
        self.pass_on(deadline);
    }
}

struct Caller {
    id: Id,
    name: usize,
    state: State,
}

enum State {
    Waiting(BoxFuture<'static, LocalLease>, Arc<Woken>),
    Granted { lease: LocalLease, released: bool },
}

#[derive(Default)]
struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

struct World {
    locker: LocalLocker,
    ttl: Option<u64>,
    start: Instant,
    now: u64,
    locks: [Lock; NAMES.len()],
    callers: Vec<Caller>,
}

impl World {
    fn lifetime(&self) -> Option<u64> {
        self.ttl.map(|ttl| self.now + ttl)
    }

    async fn step_clock(&mut self, millis: u64) {
        sleep(Duration::from_millis(millis)).await;
        for _ in 0..millis {
            self.now += 1;
            let lifetime = self.lifetime();
            for lock in &mut self.locks {
                lock.owners
                    .retain(|_, deadline| *deadline != Some(self.now));
                lock.pass_on(lifetime);
            }
        }
    }

    fn grant(&mut self, id: Id, name: usize, lease: LocalLease) -> State {
        let (lifetime, lock) = (self.lifetime(), &mut self.locks[name]);
        assert!(Some(lease.fence()) > lock.highest, "the fence did not rise");
        lock.owners.insert(id, lifetime);
        lock.highest = Some(lease.fence());
        let released = false;
        State::Granted { lease, released }
    }

    async fn try_acquire(&mut self, id: Id, name: usize) {
        let lease = match id.shared {
            true => self.locker.try_acquire_shared(NAMES[name]).await.unwrap(),
            false => self.locker.try_acquire(NAMES[name]).await.unwrap(),
        };
        assert_eq!(lease.is_some(), self.locks[name].is_free_for(id));
        if let Some(lease) = lease {
            let state = self.grant(id, name, lease);
            self.callers.push(Caller { id, name, state });
        }
    }

    async fn acquire(&mut self, id: Id, name: usize) {
        let waiter = match id.shared {
            true => crate::acquire_shared(&self.locker, NAMES[name]),
            false => crate::acquire(&self.locker, NAMES[name]),
        };
        let state = State::Waiting(waiter, Arc::default());
        self.act(Caller { id, name, state }, false).await;
    }

    /// Polls a waiter, or has a holder extend or `release`.
    async fn act(&mut self, mut caller: Caller, release: bool) {
        let (id, lifetime) = (caller.id, self.lifetime());
        let lock = &mut self.locks[caller.name];
        let owns = lock.owners.contains_key(&id);
        match &mut caller.state {
            State::Waiting(waiter, woken) => {
                woken.0.store(false, Relaxed);
                let waker = Waker::from(Arc::clone(woken));
                let poll = waiter.poll_unpin(&mut Context::from_waker(&waker));
                assert_eq!(poll.is_ready(), owns || lock.is_free_for(id));
                match poll {
                    Poll::Ready(lease) => caller.state = self.grant(id, caller.name, lease),
                    Poll::Pending if lock.queue.contains(&id) => {}
                    Poll::Pending => lock.queue.push_back(id),
                }
            }
            State::Granted { lease, released } if release => {
                *released |= owns;
                assert_eq!(lease.release().await.is_ok(), *released);
                lock.leave(id, lifetime);
            }
            State::Granted { lease, .. } => {
                assert_eq!(lease.extend().await.is_ok(), owns);
                if owns {
                    lock.owners.insert(id, lifetime);
                }
            }
        }
        self.callers.push(caller);
    }

    fn drop_caller(&mut self, caller: Caller) {
        let lifetime = self.lifetime();
        self.locks[caller.name].leave(caller.id, lifetime);
    }

    /// Not done at every step, since asking also makes the locker look at the deadline.
    fn check_loss(&self, caller: &Caller) {
        let State::Granted { lease, released } = &caller.state else {
            return;
        };
        let reason = lease.lost().now_or_never().map(|loss| match loss {
            LockError::NotHeld { reason, .. } => reason,
            other => panic!("{other}"),
        });
        let expected = match self.locks[caller.name].owners.contains_key(&caller.id) {
            true => None,
            false if *released => Some(Loss::Released),
            false => Some(Loss::Expired),
        };
        assert_eq!(reason, expected);
    }

    /// Looking shows the leases that the model counts as owners, and every call that still waits.
    fn check_inspection(&self) {
        let mut expected = Vec::new();
        for (index, (name, lock)) in NAMES.iter().zip(&self.locks).enumerate() {
            let (mut holders, mut waiters) = (Vec::new(), Vec::new());
            for Caller { id, state, .. } in self.callers.iter().filter(|it| it.name == index) {
                match state {
                    State::Granted { lease, .. } if lock.owners.contains_key(id) => {
                        holders.push((Some(lease.fence()), id.mode()));
                    }
                    // One whose hand-over lapsed is in no queue until its next poll.
                    State::Waiting(..)
                        if lock.owners.contains_key(id) || lock.queue.contains(id) =>
                    {
                        waiters.push(id);
                    }
                    _ => {}
                }
            }
            holders.sort();
            let found = self.locker.holders(name).now_or_never().unwrap().unwrap();
            let found: Vec<_> = found.iter().map(|it| (it.fence, it.mode)).collect();
            assert_eq!(found, holders);
            if let Some(owner) = lock.owners.keys().next() {
                let fence = holders.last().and_then(|(fence, _)| *fence);
                expected.push(NameInUse::new(*name, fence, owner.mode(), waiters.len()));
            }
        }
        let mut found = self.locker.snapshot();
        found.sort_by_key(|it| NAMES.iter().position(|name| *name == it.name));
        assert_eq!(found, expected);
    }

    /// Exactly the waiters that have left the queue were woken, and holders know their deadlines.
    fn check(&self) {
        for caller in &self.callers {
            let lock = &self.locks[caller.name];
            match &caller.state {
                State::Waiting(_, woken) => {
                    assert_eq!(woken.0.load(Relaxed), !lock.queue.contains(&caller.id));
                }
                State::Granted { lease, .. } if lock.owners.contains_key(&caller.id) => {
                    let expected = lock.owners[&caller.id].map(Duration::from_millis);
                    let found = lease.deadliner().map(|lease| lease.deadline() - self.start);
                    assert_eq!(found, expected);
                }
                State::Granted { .. } => {}
            }
        }
    }
}

async fn run(seed: u64, ttl: Option<u64>) {
    let mut rng = Rng::with_seed(seed);
    let mut world = World {
        locker: ttl.map_or_else(LocalLocker::without_expiry, |ttl| {
            LocalLocker::new(Duration::from_millis(ttl)).unwrap()
        }),
        ttl,
        start: Instant::now(),
        now: 0,
        locks: Default::default(),
        callers: Vec::new(),
    };
    // From no readers to nearly all, and on fewer names for longer queues.
    let (readers_in_six, names) = (rng.u8(..6), rng.usize(1..=NAMES.len()));
    let longest_step = rng.u64(1..=TTL_MS + 2);
    for number in 0..400 {
        let shared = rng.u8(..6) < readers_in_six;
        let (id, name) = (Id { number, shared }, rng.usize(..names));
        match (rng.u8(..12), rng.choice(0..world.callers.len())) {
            (0 | 1, _) => world.step_clock(rng.u64(1..=longest_step)).await,
            (2, _) => world.try_acquire(id, name).await,
            (3 | 4, _) | (_, None) => world.acquire(id, name).await,
            (5, Some(index)) => world.check_loss(&world.callers[index]),
            (choice, Some(index)) => match world.callers.swap_remove(index) {
                caller if choice < 8 => world.drop_caller(caller),
                caller => world.act(caller, choice == 8).await,
            },
        }
        // Twice: a reaper that is due runs after the first.
        yield_now().await;
        yield_now().await;
        world.check();
        if number % 8 == 0 {
            world.check_inspection();
        }
    }
}

#[tokio::test(start_paused = true)]
async fn random_calls_match_the_reference_model() {
    for seed in 0..400 {
        let ttl = (seed % 5 != 0).then_some(TTL_MS);
        let outcome = tokio::spawn(run(seed, ttl)).await;
        assert!(outcome.is_ok(), "seed {seed} failed");
    }
}
