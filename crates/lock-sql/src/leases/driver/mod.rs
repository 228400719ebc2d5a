//! Runs the rules: tells them the time and the answers, and carries out what they say.
//!
//! Any thread may step the rules, under one mutex. Callers are told after it is unlocked. A task
//! for each connection and one for the timer run on the library's runtime.

mod calls;
mod jobs;
mod link;

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Instant,
};

use lock_core::{Fence, backend::FOREVER};
use tokio::{
    sync::{Notify, oneshot},
    time::sleep_until,
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    claim::{Claim, Grant, Progress},
    dialect::Server,
    fault::Fault,
    rules::{Effect, Id, Job, Key, Limits, LinkId, Rules},
    runtime::Runtime,
};
use crate::{clock::Clock, error, room::Room, rows::Rows, sync::lock};
use link::Link;

pub(crate) struct Driver {
    pub(crate) server: Arc<dyn Server>,
    pub(crate) room: Arc<Room>,
    pub(crate) clock: Clock,
    state: Mutex<State>,
    /// The timer has to come sooner than it knows.
    alarm_moved: Notify,
    /// Each keeps the driver, and so the runtime, until it has ended.
    tasks: TaskTracker,
    runtime: Arc<Runtime>,
}

struct State {
    rules: Rules,
    claims: HashMap<Id, Arc<Claim>>,
    calls: HashMap<Id, oneshot::Sender<CallResult>>,
    links: HashMap<LinkId, Arc<Link>>,
    alarm: Option<Instant>,
    /// Cancelled, and replaced, when the server goes silent.
    silence: CancellationToken,
}

type CallResult = Result<(Option<Fence>, Rows), Fault>;

/// Who sends a statement that a step makes ready.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Sender {
    /// Quicker, where the caller is about to wait for the answer.
    ThisThread,
    Runtime,
}

/// What is left to do once the state is unlocked.
enum Deferred {
    Tell(Arc<Claim>, Progress),
    Reply(oneshot::Sender<CallResult>, CallResult),
    Start(Arc<Link>, bool),
    Send(Arc<Link>),
    Wake(Arc<Link>),
    Close(Arc<Link>),
    Silence,
}

/// Keeps the primary connected for a scope, until it is dropped.
pub(crate) struct ScopeWatch {
    driver: Arc<Driver>,
    pub(crate) silence: CancellationToken,
}

impl Driver {
    /// Starts the timer, which ends when the driver is closed. That follows `pool_closed`.
    pub(crate) fn start(
        server: Arc<dyn Server>,
        limits: Limits,
        runtime: Arc<Runtime>,
        pool_closed: impl Future<Output = ()> + Send + 'static,
    ) -> Arc<Self> {
        let state = State {
            rules: Rules::new(limits, Instant::now()),
            claims: HashMap::new(),
            calls: HashMap::new(),
            links: HashMap::new(),
            alarm: None,
            silence: CancellationToken::new(),
        };
        let driver = Arc::new(Self {
            server,
            room: Room::new(limits.max_held, runtime.clock()),
            clock: runtime.clock(),
            state: Mutex::new(state),
            alarm_moved: Notify::new(),
            tasks: TaskTracker::new(),
            runtime,
        });
        driver.tasks.close();
        let timer = Arc::clone(&driver).keep_time(pool_closed);
        driver.tasks.spawn_on(timer, driver.runtime.handle());
        driver
    }

    pub(super) fn claim(
        self: &Arc<Self>,
        claim: &Arc<Claim>,
        key: Key,
        waits: bool,
        began: Instant,
    ) -> Id {
        self.step_state(Sender::ThisThread, |rules, claims, _, _| {
            let id = rules.claim(key, waits, began);
            claims.insert(id, Arc::clone(claim));
            id
        })
    }

    /// Gives up a claim. Its lease still hears how that ends, if `is_heard`.
    pub(super) fn leave(self: &Arc<Self>, id: Id, is_heard: bool, sender: Sender) {
        let _unheard = self.step_state(sender, |rules, claims, _, _| {
            rules.leave(id);
            (!is_heard).then(|| claims.remove(&id))
        });
    }

    /// Ends whatever is past its deadline, without waiting for the timer.
    pub(super) fn catch_up(self: &Arc<Self>) {
        self.step(|_, _| ());
    }

    /// Closes once no lease or scope is left.
    pub(crate) fn drain(self: &Arc<Self>, reason: Fault) {
        self.step(|rules, _| rules.drain(reason));
    }

    pub(crate) fn close(self: &Arc<Self>) {
        self.step(|rules, _| rules.close(Fault::Broken(error::locker_closed())));
    }

    /// Resolves once it is closed, and so are its connections.
    pub(crate) async fn closed(&self) {
        self.tasks.wait().await;
    }

    pub(crate) fn holds(&self, key: Key) -> bool {
        lock(&self.state).rules.holds(key)
    }

    /// The connection and the fence of the exclusive lease on `key`.
    pub(super) fn lease_on(&self, key: Key) -> Option<(LinkId, Fence)> {
        let state = lock(&self.state);
        let claim = Arc::clone(state.claims.get(&state.rules.first_writer(key)?)?);
        drop(state);
        claim.lease()
    }

    /// Resolves, with the reason, once it is closed.
    pub(crate) async fn until_closed(&self) -> Fault {
        self.closed().await;
        self.check_open().err().unwrap_or_else(Fault::ended)
    }

    pub(crate) fn check_open(&self) -> Result<(), Fault> {
        lock(&self.state)
            .rules
            .closed()
            .cloned()
            .map_or(Ok(()), Err)
    }

    pub(crate) fn watch_scope(self: &Arc<Self>) -> Result<ScopeWatch, Fault> {
        let silence = lock(&self.state).silence.clone();
        self.step(|rules, _| rules.enter_scope())?;
        let driver = Arc::clone(self);
        Ok(ScopeWatch { driver, silence })
    }

    /// Runs clean-up that no caller waits for.
    pub(crate) fn spawn(self: &Arc<Self>, work: impl Future<Output = ()> + Send + 'static) {
        let driver = Arc::clone(self);
        self.runtime.handle().spawn(async move {
            work.await;
            drop(driver);
        });
    }

    async fn keep_time(self: Arc<Self>, pool_closed: impl Future<Output = ()>) {
        // A panic on this thread, as of a tracing subscriber, must not leave leases unwatched.
        let _close = CloseOnDrop(&self);
        let mut draining = std::pin::pin!(async {
            pool_closed.await;
            self.drain(Fault::Broken(error::pool_closed()));
            std::future::pending::<()>().await;
        });
        loop {
            let alarm = match &*lock(&self.state) {
                state if state.rules.closed().is_some() => return,
                state => state.alarm.unwrap_or_else(|| Instant::now() + FOREVER),
            };
            tokio::select! {
                () = &mut draining => {}
                () = self.alarm_moved.notified() => {}
                () = sleep_until(alarm.into()) => {
                    lock(&self.state).alarm = None;
                    self.catch_up();
                }
            }
        }
    }

    fn step<R>(self: &Arc<Self>, input: impl FnOnce(&mut Rules, Instant) -> R) -> R {
        self.step_state(Sender::Runtime, |rules, _, _, now| input(rules, now))
    }

    fn step_state<R>(
        self: &Arc<Self>,
        sender: Sender,
        input: impl FnOnce(
            &mut Rules,
            &mut HashMap<Id, Arc<Claim>>,
            &mut HashMap<Id, oneshot::Sender<CallResult>>,
            Instant,
        ) -> R,
    ) -> R {
        let mut guard = lock(&self.state);
        let (state, now) = (&mut *guard, Instant::now());
        let (result, effects) = state.rules.step(now, self.room.free(), |rules| {
            input(rules, &mut state.claims, &mut state.calls, now)
        });
        let deferred = effects
            .into_iter()
            .filter_map(|effect| state.apply(effect, now));
        let deferred: Vec<_> = deferred.collect();
        let wake = state.rules.next_wake(now);
        let is_sooner = wake.is_some_and(|wake| state.alarm.is_none_or(|alarm| wake < alarm));
        if is_sooner {
            state.alarm = wake;
        }
        let is_closed = state.rules.closed().is_some();
        drop(guard);

        if is_sooner || is_closed {
            self.alarm_moved.notify_one();
        }
        for deferred in deferred {
            self.carry_out(deferred, sender);
        }
        result
    }

    fn carry_out(self: &Arc<Self>, deferred: Deferred, sender: Sender) {
        match deferred {
            Deferred::Tell(claim, progress) => claim.advance(progress),
            Deferred::Reply(reply, result) => drop(reply.send(result)),
            Deferred::Start(link, primary) => link.start(self, primary),
            Deferred::Send(link) if sender == Sender::ThisThread => {
                link.task.poll_here(self.runtime.handle());
            }
            Deferred::Send(link) | Deferred::Wake(link) => link.task.wake(),
            Deferred::Close(link) => link.close(),
            Deferred::Silence => self.spawn(Arc::clone(self).tell_scopes_if_silent()),
        }
    }
}

impl State {
    fn apply(&mut self, effect: Effect, now: Instant) -> Option<Deferred> {
        let link = |id| self.links.get(&id).cloned();
        match effect {
            Effect::Open { link: id, primary } => {
                let link = Link::new(id, now);
                self.links.insert(id, Arc::clone(&link));
                Some(Deferred::Start(link, primary))
            }
            Effect::Send(id, mut job) => {
                // A query that was answered before its connection ended must not run again.
                if let Job::Batch(batch) = &mut job {
                    batch.queries.retain(|(id, _)| self.calls.contains_key(id));
                }
                let (link, is_batch) = (link(id)?, matches!(job, Job::Batch(_)));
                link.post(job);
                Some(if is_batch {
                    Deferred::Send(link)
                } else {
                    Deferred::Wake(link)
                })
            }
            Effect::Interrupt(id) => link(id)
                .inspect(|link| link.interrupt())
                .map(Deferred::Wake),
            Effect::Renewed(id, deadline) => {
                *lock(&self.links.get(&id)?.deadline) = deadline;
                None
            }
            Effect::Close(id) => self.links.remove(&id).map(Deferred::Close),
            Effect::Silent => Some(Deferred::Silence),
            Effect::Waiting(id) => self.tell(id, Progress::Waiting),
            Effect::Busy(id) => self.tell(id, Progress::Busy),
            Effect::Won(id, link, fence) => {
                let deadline = Arc::clone(&self.links.get(&link)?.deadline);
                self.tell(
                    id,
                    Progress::Won(Grant {
                        link,
                        deadline,
                        fence,
                    }),
                )
            }
            Effect::Ended(id, loss) => self.tell(id, Progress::Ended(loss)),
            Effect::Answered(id, fence) => {
                let reply = self.calls.remove(&id)?;
                Some(Deferred::Reply(reply, Ok((fence, Rows::default()))))
            }
            Effect::Failed(id, fault) => match self.calls.remove(&id) {
                Some(reply) => Some(Deferred::Reply(reply, Err(fault))),
                None => self.tell(id, Progress::Failed(fault)),
            },
        }
    }

    fn tell(&mut self, id: Id, progress: Progress) -> Option<Deferred> {
        let claim = match progress.is_over() {
            true => self.claims.remove(&id),
            false => self.claims.get(&id).cloned(),
        };
        Some(Deferred::Tell(claim?, progress))
    }
}

impl Drop for ScopeWatch {
    fn drop(&mut self) {
        self.driver.step(|rules, _| rules.leave_scope());
    }
}

struct CloseOnDrop<'a>(&'a Arc<Driver>);

impl Drop for CloseOnDrop<'_> {
    fn drop(&mut self) {
        self.0.close();
    }
}
