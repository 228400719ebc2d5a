//! A scope's locks on a server. They are on the scope's own connection, so that its work and its
//! locks end together, and the server can see a cycle of waits.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use lock_core::{
    Fence, LockError, Loss, Mode, Result,
    backend::{Events, Stopwatch, Tenure},
};
use sqlx::Database;

use super::{
    dialect::{Attempt, LockSql, Stamp},
    waiting::Wait,
};
use crate::{
    error::Error,
    leases::{
        driver::{Driver, ScopeWatch},
        fault::Fault,
        rules::Key,
    },
    options::PATIENCE,
    room::Slot,
    scopes::{
        Borrowed,
        dialect::{
            Access, Dialect, LockFailure, LockRequest, Locks, Outcome, Position, RECORD_POLL,
            Record,
        },
    },
    token::Token,
};

/// How long a lock waits aside for its fence record, if it must not raise that itself.
const RECORD_PATIENCE: Duration = Duration::from_secs(2);
/// Even a try outwaits another reader, which has the record for one statement.
const READER_PATIENCE: Duration = Duration::from_millis(500);

/// How long a lock behind a pooler waits for the locker's connection to raise its record.
const BACKEND_PATIENCE: Duration = Duration::from_millis(500);

pub(super) struct ServerLocks<DB: Database> {
    driver: Arc<Driver>,
    sql: Arc<dyn LockSql<DB>>,
    longest_wait: Duration,
    token: Token,
    held: BTreeMap<Arc<str>, Held>,
    watch: Arc<ScopeWatch>,
}

struct Held {
    key: Key,
    tenure: Tenure,
    _slot: Option<Slot>,
}

impl<DB: Database> ServerLocks<DB> {
    pub(super) fn enter(
        driver: &Arc<Driver>,
        sql: Arc<dyn LockSql<DB>>,
        longest_wait: Duration,
    ) -> Result<Box<dyn Locks<DB>>> {
        let watch = driver.watch_scope();
        Ok(Box::new(Self {
            watch: Arc::new(watch.map_err(|fault| fault.into_error("begin", None))?),
            driver: Arc::clone(driver),
            sql,
            longest_wait,
            token: Token::new(),
            held: BTreeMap::new(),
        }))
    }

    /// Finds room, a fence and the state of the fence record for a lock that has been granted.
    /// `None` if the wait runs out first.
    async fn admit(
        &self,
        conn: &mut DB::Connection,
        wait: &Wait<'_, DB>,
        slot: &mut Option<Slot>,
        stamp: Stamp,
    ) -> Result<Option<(Fence, Record)>, LockFailure> {
        let (driver, request) = (&self.driver, wait.attempt.request);
        let (name, clock) = (request.name, &driver.clock);
        let refused = |fault: Fault| fault.into_error("lock", name);
        if slot.is_none() && request.position.takes_room() {
            let room = driver.room.take(name, clock.now());
            match clock.within(request.time_left(clock.now()), room).await {
                Some(room) => *slot = Some(room?),
                None => return Ok(None),
            }
        }
        if stamp.wants_refresh {
            let refresher = Arc::clone(driver);
            driver.spawn(async move { drop(refresher.draw().await) });
        }
        let (fence, is_recorded) = match stamp.fence {
            Some((fence, is_recorded)) => (fence, Some(is_recorded)),
            None => {
                // On the locker's connection, since a draw is not durable until it commits.
                let patience = request.time_left(clock.now()).max(PATIENCE);
                let fence = clock.within(patience, driver.draw()).await;
                let fence = fence
                    .unwrap_or_else(|| Err(Fault::silent()))
                    .map_err(refused)?;
                // Had this connection died first, a successor could have drawn a lower fence.
                let confirmed = clock
                    .within(PATIENCE, self.sql.confirm(conn, wait.attempt))
                    .await;
                let confirmed = confirmed.unwrap_or_else(|| Err(Fault::silent()));
                (fence, confirmed.map_err(|fault| wait.broken(fault))?)
            }
        };
        let record = match is_recorded {
            Some(false) => Record::Absent,
            // Scopes can pin all of a pooler's backends, and must not then wait for one more.
            Some(true) if stamp.is_pooled => {
                let raised = clock.within(BACKEND_PATIENCE, self.raise_aside(request, fence));
                raised.await.and_then(Result::ok).unwrap_or(Record::Pending)
            }
            _ => self.raise_aside(request, fence).await.map_err(refused)?,
        };
        Ok(Some((fence, record)))
    }

    /// A record that is locked is left for the scope to wait for, where the server can see a
    /// deadlock. But a savepoint can undo what it raises, and a reader would keep other readers
    /// from the record, so those wait a little first.
    async fn raise_aside(&self, request: &LockRequest<'_>, fence: Fence) -> Result<Record, Fault> {
        let (clock, resource) = (&self.driver.clock, self.sql.resource(request.name));
        let left = request.time_left(clock.now());
        let patience = match (request.mode, request.position) {
            (Mode::Shared, _) => left.clamp(READER_PATIENCE, RECORD_PATIENCE),
            (_, Position::Savepoint) => left.min(RECORD_PATIENCE),
            _ => Duration::ZERO,
        };
        let until = clock.now() + patience;
        loop {
            let record = self
                .sql
                .raise_aside(&self.driver, Access { resource, fence })
                .await?;
            if record != Record::Pending || clock.now() >= until {
                return Ok(record);
            }
            clock.sleep(RECORD_POLL).await;
        }
    }

    /// Frees or looks at the locks of `names`, and ends those that are freed or missing.
    async fn settle(
        &mut self,
        conn: &mut DB::Connection,
        names: &[&str],
        operation: &'static str,
        free: bool,
    ) -> Result<()> {
        let names: Vec<_> = names
            .iter()
            .filter(|name| self.held.contains_key(**name))
            .collect();
        if names.is_empty() {
            return Ok(());
        }
        let keys: Vec<_> = names.iter().map(|name| self.key(name)).collect();
        let (were_held, otherwise) = match self.sql.held(conn, &keys, free).await {
            Ok(were_held) => (were_held, Loss::Released),
            Err(_) => (Vec::new(), Loss::ConnectionLost),
        };
        let mut outcome = Ok(());
        for (index, name) in names.into_iter().enumerate() {
            let was_held = were_held.get(index) == Some(&true);
            if (free || !was_held)
                && let Some(Held { tenure, .. }) = self.held.remove(*name)
            {
                let reason = tenure.end(if was_held { Loss::Released } else { otherwise });
                if !was_held {
                    outcome = outcome.and(Err(tenure.not_held(operation, reason)));
                }
            }
        }
        outcome
    }

    fn key(&self, name: &str) -> Key {
        let held = self.held.get(name);
        held.map_or_else(
            || self.driver.server.key(name, Mode::Exclusive),
            |held| held.key,
        )
    }
}

#[async_trait]
impl<DB: Database> Locks<DB> for ServerLocks<DB> {
    fn dialect(&self) -> &dyn Dialect<DB> {
        &*self.sql
    }

    fn events(&self) -> Events {
        self.driver.server.events()
    }

    fn is_leased(&self, name: &str) -> bool {
        self.driver.holds(self.key(name))
    }

    fn silence(&self) -> BoxFuture<'static, LockError> {
        let silence = self.watch.silence.clone();
        Box::pin(async move {
            silence.cancelled().await;
            Fault::silent().into_error("a transaction or session", None)
        })
    }

    fn mark(&self) -> String {
        self.sql.mark(self.token)
    }

    fn begin(&self, marks: bool) -> String {
        self.sql.begin(marks.then_some(self.token))
    }

    fn after_rollback(&self, is_whole: bool) -> Option<String> {
        self.sql.after_rollback(is_whole.then_some(self.token))
    }

    fn session(&self) -> Option<[String; 2]> {
        self.sql.session(self.token)
    }

    async fn lock(
        &mut self,
        conn: &mut DB::Connection,
        request: &LockRequest<'_>,
        stop: BoxFuture<'_, ()>,
    ) -> Result<Outcome, LockFailure> {
        let (name, waited) = (request.name, Stopwatch::start());
        let attempt = Attempt {
            request,
            key: self.driver.server.key(name, request.mode),
            token: self.token,
            can_restart: self
                .sql
                .can_restart(request.position, !self.held.is_empty()),
        };
        let wait = Wait {
            driver: &self.driver,
            sql: &*self.sql,
            attempt: &attempt,
            longest: self.longest_wait,
        };
        self.driver
            .check_open()
            .map_err(|fault| fault.into_error("lock", name))?;
        if self.held.is_empty() && self.sql.needs_fresh_look(request.position) {
            self.driver
                .ping()
                .await
                .map_err(|fault| fault.into_error("lock", name))?;
        }
        let needs_room_now = request.deadline.is_none() && request.position.takes_room();
        let slot = needs_room_now.then(|| self.driver.room.try_take(name));
        let mut slot = slot.transpose()?;
        let stamp = match wait.try_once(conn).await? {
            Some(stamp) => stamp,
            None if request.deadline.is_none() => return Ok(Outcome::TimedOut),
            None => {
                let mut waiting = self.events().waiting_once(name);
                waiting();
                match wait.run(conn, stop).await? {
                    Ok(stamp) => stamp,
                    Err(outcome) => return Ok(outcome),
                }
            }
        };
        let refusal = match self.admit(conn, &wait, &mut slot, stamp).await {
            // The library never sees the end of a lock that takes no room, so it keeps nothing of it.
            Ok(Some((fence, record))) if slot.is_none() => {
                self.events().granted(name, fence, waited.elapsed());
                return Ok(Outcome::Granted(fence, record));
            }
            Ok(Some((fence, record))) => {
                let name = Arc::from(name);
                let held = Held {
                    key: attempt.key,
                    tenure: Tenure::begin(
                        self.events(),
                        Arc::clone(&name),
                        fence,
                        waited.elapsed(),
                    ),
                    _slot: slot,
                };
                self.held.insert(name, held);
                return Ok(Outcome::Granted(fence, record));
            }
            Err(broken @ LockFailure::Broken(_)) => return Err(broken),
            refusal if !request.position.takes_room() => return refusal.map(|_| Outcome::TimedOut),
            refusal => refusal,
        };
        let freed = self
            .driver
            .clock
            .within(PATIENCE, self.sql.held(conn, &[attempt.key], true))
            .await;
        let freed = freed.ok_or_else(|| wait.broken(Fault::silent()))?;
        freed.map_err(|error| wait.broken(error.into()))?;
        refusal.map(|_| Outcome::TimedOut)
    }

    async fn unlock(&mut self, conn: &mut DB::Connection, names: &[&str]) -> Result<()> {
        self.settle(conn, names, "unlock", true).await
    }

    async fn verify(&mut self, conn: &mut DB::Connection) -> Result<()> {
        let names: Vec<_> = self.held.keys().cloned().collect();
        let names: Vec<_> = names.iter().map(|name| &**name).collect();
        self.settle(conn, &names, "commit", false).await
    }

    async fn commit(
        &mut self,
        conn: &mut DB::Connection,
        own: &[&str],
        is_whole: bool,
    ) -> Result<(), Error> {
        let mut own_keys: Vec<_> = own.iter().map(|name| self.key(name)).collect();
        own_keys.sort_unstable();
        let keys = self.held.values().map(|held| held.key);
        let outer: Vec<_> = keys
            .filter(|key| own_keys.binary_search(key).is_err())
            .collect();
        // One round trip, and sqlx's own commit reports success for an aborted transaction.
        let commit = self
            .sql
            .commit(&outer, &own_keys, is_whole.then_some(self.token));
        let Err(error) = self.sql.query(conn, commit).await else {
            for held in own.iter().filter_map(|name| self.held.remove(*name)) {
                held.tenure.end(Loss::Released);
            }
            return Ok(());
        };
        let message = error.to_string();
        let mut held = self.held.values();
        Err(
            match held.find(|held| message.contains(&self.sql.spell(held.key))) {
                Some(held) => held.tenure.not_held("commit", Loss::Released).into(),
                None => Error::Sqlx(error),
            },
        )
    }

    fn abandon(&mut self, mut conn: Borrowed<DB>, reason: Loss) {
        for held in std::mem::take(&mut self.held).into_values() {
            held.tenure.end(reason);
        }
        // Closing needs no answer, and the server rolls back before it frees the locks.
        conn.sever();
        let (driver, sql, token) = (Arc::clone(&self.driver), Arc::clone(&self.sql), self.token);
        let watch = Arc::clone(&self.watch);
        self.driver.spawn(async move {
            driver
                .clock
                .within(PATIENCE, sql.stop_abandoned(&driver, token))
                .await;
            drop((conn, watch));
        });
    }
}
