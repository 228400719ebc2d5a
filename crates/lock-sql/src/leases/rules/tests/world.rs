//! A model of a server and a network, which checks the rules of several lockers as it runs them.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use fastrand::Rng;
use lock_core::{Fence, Loss, Mode};

use crate::leases::{
    fault::Fault,
    rules::{Answer, Call, Effect, Id, Job, Key, Limits, LinkId, Rules},
};

const TIMEOUT: Duration = Duration::from_secs(4);
const TICK: Duration = Duration::from_millis(2);

/// A locker, and one of its connections.
type Conn = (usize, LinkId);

#[derive(Default)]
pub(super) struct Backend {
    is_primary: bool,
    is_open: bool,
    /// Its job, and when that was sent, until the server takes it up.
    inbox: Option<(Job, Instant)>,
    /// Its answer, and the time that the job took, until the network delivers it.
    outbox: Option<(Answer, Duration)>,
    /// The key that it is queued for, when that was asked, and until when.
    queued: Option<(Key, Instant, Instant)>,
    is_interrupted: bool,
    /// Nothing gets through to it any more, a close included.
    pub(super) is_cut_off: bool,
    is_dead: bool,
    idle_since: Option<Instant>,
}

/// What one caller knows.
pub(super) struct Caller {
    key: Key,
    since: Instant,
    /// The connection of its lease, and when it will release that.
    lease: Option<(LinkId, Instant)>,
    has_left: bool,
}

pub(super) struct World {
    pub(super) random: Rng,
    pub(super) now: Instant,
    pub(super) limits: Limits,
    pub(super) lockers: Vec<Rules>,
    pub(super) callers: BTreeMap<(usize, Id), Caller>,
    pub(super) backends: BTreeMap<Conn, Backend>,
    deadlines: BTreeMap<Conn, Instant>,
    pub(super) holders: BTreeSet<(Key, Conn)>,
    queue: Vec<(Key, Conn)>,
    counter: u64,
    highest: BTreeMap<Key, Fence>,
    pub(super) has_faults: bool,
    pub(super) hold: Duration,
    /// Who was granted a lease, and after how long a wait.
    pub(super) grants: Vec<(usize, Duration)>,
}

pub(super) fn key(n: u8) -> Key {
    Key {
        hash: [n; 32],
        mode: Mode::Exclusive,
    }
}

fn conflict(a: Key, b: Key) -> bool {
    a.hash == b.hash && !(a.is_shared() && b.is_shared())
}

impl World {
    pub(super) fn new(seed: u64, lockers: usize, max_connections: usize, pooled: bool) -> Self {
        let now = Instant::now();
        let limits = Limits {
            session_timeout: TIMEOUT,
            max_connections,
            max_held: 8,
            longest_wait: Duration::from_secs(60),
            pooled,
        };
        Self {
            random: Rng::with_seed(seed),
            now,
            limits,
            lockers: (0..lockers).map(|_| Rules::new(limits, now)).collect(),
            callers: BTreeMap::new(),
            backends: BTreeMap::new(),
            deadlines: BTreeMap::new(),
            holders: BTreeSet::new(),
            queue: Vec::new(),
            counter: 0,
            highest: BTreeMap::new(),
            has_faults: false,
            hold: Duration::from_millis(10),
            grants: Vec::new(),
        }
    }

    fn step(&mut self, locker: usize, input: impl FnOnce(&mut Rules, Instant)) {
        let now = self.now;
        let ((), effects) = self.lockers[locker].step(now, 8, |rules| input(rules, now));
        self.carry_out(locker, effects);
    }

    pub(super) fn claim(&mut self, locker: usize, key: Key, waits: bool) -> Id {
        let now = self.now;
        let (id, effects) = self.lockers[locker].step(now, 8, |rules| rules.claim(key, waits, now));
        let caller = Caller {
            key,
            since: now,
            lease: None,
            has_left: false,
        };
        self.callers.insert((locker, id), caller);
        self.carry_out(locker, effects);
        id
    }

    pub(super) fn leave(&mut self, (locker, id): (usize, Id)) {
        match self.callers.get_mut(&(locker, id)) {
            Some(caller) if caller.lease.is_some() => caller.has_left = true,
            _ => drop(self.callers.remove(&(locker, id))),
        }
        self.step(locker, |rules, _| rules.leave(id));
    }

    fn carry_out(&mut self, locker: usize, effects: Vec<Effect>) {
        for effect in effects {
            match effect {
                Effect::Open { link, primary } => {
                    let backend = Backend {
                        is_primary: primary,
                        ..Backend::default()
                    };
                    self.backends.insert((locker, link), backend);
                }
                Effect::Send(link, job) => {
                    let backend = self.backends.get_mut(&(locker, link)).unwrap();
                    let is_idle = backend.outbox.is_none() && backend.queued.is_none();
                    assert!(backend.is_open && is_idle && backend.inbox.is_none());
                    (backend.inbox, backend.is_interrupted) = (Some((job, self.now)), false);
                }
                Effect::Interrupt(link) => {
                    let backend = self.backends.get_mut(&(locker, link)).unwrap();
                    assert!(!backend.is_primary, "nothing can interrupt the primary");
                    backend.is_interrupted = true;
                }
                Effect::Renewed(link, deadline) => {
                    self.deadlines.insert((locker, link), deadline);
                }
                Effect::Close(link) => {
                    let mut leases = self.callers.iter().filter(|((of, _), _)| *of == locker);
                    let is_on_it = |caller: &Caller| caller.lease.is_some_and(|(on, _)| on == link);
                    assert!(
                        !leases.any(|(_, caller)| is_on_it(caller)),
                        "a holder was not told"
                    );
                    if !self.backends[&(locker, link)].is_cut_off {
                        self.kill((locker, link));
                        self.backends.remove(&(locker, link));
                    }
                }
                Effect::Won(id, link, fence) => self.grant((locker, id), link, fence),
                Effect::Ended(id, loss) => {
                    let caller = self.callers.remove(&(locker, id));
                    assert!(loss == Loss::Released || self.has_faults);
                    assert!(loss != Loss::Released || caller.is_none_or(|caller| caller.has_left));
                }
                Effect::Failed(id, _) => {
                    assert!(self.has_faults);
                    self.callers.remove(&(locker, id));
                }
                Effect::Busy(id) => drop(self.callers.remove(&(locker, id))),
                Effect::Silent => assert!(self.has_faults),
                Effect::Waiting(_) | Effect::Answered(..) => {}
            }
        }
    }

    fn grant(&mut self, (locker, id): (usize, Id), link: LinkId, fence: Option<Fence>) {
        let caller = self
            .callers
            .get_mut(&(locker, id))
            .expect("a caller that has not left");
        caller.lease = Some((link, self.now + self.hold));
        self.grants.push((locker, self.now - caller.since));
        // The answer of a connection that has just died can be overtaken by the next grant.
        if self.holders.contains(&(caller.key, (locker, link))) {
            let earlier = self
                .highest
                .iter()
                .filter(|(key, _)| conflict(**key, caller.key));
            assert!(
                earlier.map(|(_, fence)| *fence).max() < fence,
                "a fence fell"
            );
            let highest = self.highest.entry(caller.key).or_insert(fence.unwrap());
            *highest = fence.unwrap().max(*highest);
        }
    }

    fn kill(&mut self, conn: Conn) {
        let backend = self.backends.get_mut(&conn).unwrap();
        (backend.is_dead, backend.inbox, backend.queued) = (true, None, None);
        self.queue.retain(|(_, queued)| *queued != conn);
        self.holders.retain(|(_, holder)| *holder != conn);
        self.serve_queue();
    }

    fn unlock(&mut self, conn: Conn, key: Key) {
        assert!(
            self.holders.remove(&(key, conn)),
            "it freed what it did not hold"
        );
        self.serve_queue();
    }

    /// Whether nobody excludes `key` who holds it, or is among the `first` in the queue.
    fn is_free(&self, key: Key, first: usize) -> bool {
        let mut ahead = self.holders.iter().chain(&self.queue[..first]);
        !ahead.any(|(other, _)| conflict(*other, key))
    }

    fn serve_queue(&mut self) {
        while let Some(place) = (0..self.queue.len()).find(|n| self.is_free(self.queue[*n].0, *n)) {
            let (key, conn) = self.queue.remove(place);
            self.holders.insert((key, conn));
            self.end_wait(conn, true);
        }
    }

    fn end_wait(&mut self, conn: Conn, won: bool) {
        let (_, sent, _) = self.backends.get_mut(&conn).unwrap().queued.take().unwrap();
        self.answer(conn, vec![won], sent);
    }

    fn answer(&mut self, conn: Conn, won: Vec<bool>, sent: Instant) {
        self.counter += 1;
        let (fence, backend) = (
            Fence::new(self.counter),
            self.backends.get_mut(&conn).unwrap(),
        );
        backend.outbox = Some((Answer::Done { won, fence }, self.now - sent));
        backend.idle_since = Some(self.now);
    }

    fn try_lock(&mut self, conn: Conn, key: Key, keeps: bool) -> bool {
        let has = |mode| self.holders.contains(&(key.in_mode(mode), conn));
        assert!(
            !has(Mode::Exclusive) && !has(Mode::Shared),
            "the server would grant it twice"
        );
        let is_free = self.is_free(key, self.queue.len());
        if is_free && keeps {
            self.holders.insert((key, conn));
        }
        is_free
    }

    fn serve(&mut self, conn: Conn, job: Job, sent: Instant) {
        match job {
            Job::Batch(batch) => {
                batch.free.iter().for_each(|key| self.unlock(conn, *key));
                if self.has_faults && self.random.u8(..50) == 0 {
                    let answer = [Answer::Delayed, Answer::Refused][self.random.usize(..2)];
                    let backend = self.backends.get_mut(&conn).unwrap();
                    backend.outbox = Some((answer(Fault::ended()), Duration::ZERO));
                    backend.idle_since = Some(self.now);
                    return;
                }
                let keeps = !(self.limits.pooled && self.backends[&conn].is_primary);
                let won = batch
                    .take
                    .iter()
                    .map(|key| match batch.joined.contains(key) {
                        true => {
                            assert!(self.holders.contains(&(*key, conn)), "it joined nobody");
                            !self.backends[&conn].is_primary || self.is_free(*key, self.queue.len())
                        }
                        false => self.try_lock(conn, *key, keeps),
                    });
                let won = won.collect();
                self.answer(conn, won, sent);
            }
            Job::Wait { key, .. } if self.try_lock(conn, key, true) => {
                self.answer(conn, vec![true], sent)
            }
            Job::Wait { key, limit } => {
                self.queue.push((key, conn));
                let backend = self.backends.get_mut(&conn).unwrap();
                (backend.queued, backend.idle_since) = (Some((key, sent, self.now + limit)), None);
            }
        }
    }

    /// Lets one connection take its next step, on the server or on the network.
    fn advance(&mut self, conn @ (locker, link): Conn) {
        let (now, pooled) = (self.now, self.limits.pooled);
        let Some(backend) = self.backends.get_mut(&conn) else {
            return;
        };
        let is_interrupted = backend.is_interrupted && !backend.is_cut_off;
        if let Some((key, ..)) = backend
            .queued
            .filter(|(.., until)| is_interrupted || *until <= now)
        {
            self.queue.retain(|queued| *queued != (key, conn));
            self.end_wait(conn, false);
            self.serve_queue();
        } else if backend.is_cut_off {
            if backend
                .idle_since
                .is_some_and(|since| now - since >= TIMEOUT)
            {
                self.kill(conn);
            }
        } else if let Some((answer, took)) = backend.outbox.take() {
            self.step(locker, |rules, now| rules.answered(link, answer, took, now));
        } else if backend.is_dead {
            if backend.inbox.is_some() || self.random.u8(..20) == 0 {
                self.step(locker, |rules, now| rules.failed(link, Fault::ended(), now));
            }
        } else if !std::mem::replace(&mut backend.is_open, true) {
            self.step(locker, |rules, now| rules.opened(link, pooled, now));
        } else if let Some((job, sent)) = backend.inbox.take() {
            self.serve(conn, job, sent);
        }
    }

    fn tick(&mut self) {
        let wakes: Vec<_> = self
            .lockers
            .iter()
            .map(|rules| rules.next_wake(self.now))
            .collect();
        assert!(
            wakes.iter().flatten().all(|wake| *wake > self.now),
            "the timer would spin"
        );
        self.now += TICK;
        for (locker, wake) in wakes.into_iter().enumerate() {
            // The rules are told the time only when they have asked to be.
            if wake.is_some_and(|wake| wake <= self.now) {
                self.step(locker, |_, _| ());
            }
        }
        for conn in self.backends.keys().copied().collect::<Vec<_>>() {
            if self.random.u8(..4) > 0 {
                self.advance(conn);
            }
        }
        let is_due = |caller: &Caller| caller.lease.is_some_and(|(_, until)| until <= self.now);
        let due = self
            .callers
            .iter()
            .filter(|(_, caller)| is_due(caller) && !caller.has_left);
        for caller in due.map(|(caller, _)| *caller).collect::<Vec<_>>() {
            self.leave(caller);
        }
        self.check();
    }

    fn check(&self) {
        for ((locker, _), caller) in self.callers.iter().filter(|(_, caller)| !caller.has_left) {
            let Some((link, _)) = caller.lease else {
                continue;
            };
            let (conn, backend) = ((*locker, link), &self.backends[&(*locker, link)]);
            assert!(
                self.deadlines[&conn] + TICK > self.now,
                "a lease outlived its deadline"
            );
            // Only a close that it has yet to see can take a lock from a lease.
            let is_held = self.holders.contains(&(caller.key, conn));
            assert!(
                is_held || backend.is_dead && !backend.is_cut_off,
                "two holders"
            );
        }
        let most =
            self.limits.max_connections + usize::from(self.limits.pooled) * self.limits.max_held;
        assert!(self.lockers.iter().all(|rules| rules.links.len() <= most));
    }

    pub(super) fn run_for(&mut self, span: Duration, mut each_tick: impl FnMut(&mut Self)) {
        let until = self.now + span;
        while self.now < until {
            each_tick(self);
            self.tick();
        }
    }

    /// Whether the queue in the process would hold back a caller for `key`. Readers leave that at
    /// their grant.
    pub(super) fn has_caller(&self, locker: usize, key: Key) -> bool {
        let mut callers = self.callers.iter().filter(|(_, caller)| !caller.has_left);
        callers.any(|((of, _), caller)| {
            *of == locker
                && conflict(caller.key, key)
                && !(caller.key.is_shared() && caller.lease.is_some())
        })
    }

    pub(super) fn act_at_random(&mut self) {
        let (locker, key) = (
            self.random.usize(..self.lockers.len()),
            key(self.random.u8(..6)),
        );
        let key = key.in_mode([Mode::Exclusive, Mode::Shared][self.random.usize(..2)]);
        self.hold = Duration::from_millis(1 << self.random.u8(..11));
        let conn = self.random.choice(self.backends.keys().copied());
        let conn = conn.filter(|conn| self.has_faults && !self.backends[conn].is_cut_off);
        match (self.random.u16(..1000), conn) {
            (0..150, _) if !self.has_caller(locker, key) => {
                let waits = self.random.bool();
                self.claim(locker, key, waits);
            }
            (150..190, _) => {
                let caller = self.random.choice(self.callers.keys().copied());
                caller.into_iter().for_each(|caller| self.leave(caller));
            }
            (190..200, _) => self.step(locker, |rules, _| _ = rules.call(Call::Draw)),
            (200..204, Some(conn)) => self.kill(conn),
            (204, Some(conn)) if !self.backends[&conn].is_dead => {
                self.backends.get_mut(&conn).unwrap().is_cut_off = true;
            }
            _ => {}
        }
    }
}
