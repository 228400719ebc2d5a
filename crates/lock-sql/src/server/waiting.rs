//! A scope's wait in the server's queue.

use std::{sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use lock_core::{Cause, LockError};
use sqlx::Database;

use super::dialect::{Attempt, LockSql, Stamp, Waited};
use crate::{
    error,
    leases::{dialect::IndexBuilds, driver::Driver, fault::Fault, rules::LONGEST_LOAN},
    options::PATIENCE,
    scopes::dialect::{LockFailure, Outcome},
    token::Token,
};

/// A cycle is real only if it lasts. Two waits that start together can both be refused, and a wait
/// can be caught with an index build that it is about to make way for, or with a connection that
/// is lent to a waiter.
const REAL_DEADLOCK: Duration = LONGEST_LOAN.saturating_add(Duration::from_millis(200));
/// How often a transaction tries for its name while it must not block.
const POLL: Duration = Duration::from_millis(50);
/// So many polls in a row may hold up an index build, in case the name is about to come.
const POLLS_IN_THE_WAY: usize = 30;

pub(super) struct Wait<'a, DB: Database> {
    pub(super) driver: &'a Arc<Driver>,
    pub(super) sql: &'a dyn LockSql<DB>,
    pub(super) attempt: &'a Attempt<'a>,
    pub(super) longest: Duration,
}

enum Stop {
    Asked,
    IndexBuild,
    Deadlock(&'static str),
}

impl<DB: Database> Wait<'_, DB> {
    pub(super) async fn try_once(
        &self,
        conn: &mut DB::Connection,
    ) -> Result<Option<Stamp>, LockFailure> {
        let tried = self.sql.try_lock(conn, self.attempt);
        let tried = self.driver.clock.within(PATIENCE, tried).await;
        tried.unwrap_or_else(|| Err(self.broken(Fault::silent())))
    }

    /// Waits for the lock. `Err` has how the wait ended without it.
    pub(super) async fn run(
        &self,
        conn: &mut DB::Connection,
        mut stop: BoxFuture<'_, ()>,
    ) -> Result<Result<Stamp, Outcome>, LockFailure> {
        // When a deadlock was first reported, and how long the server took to see it.
        let (clock, mut suspected) = (&self.driver.clock, None);
        loop {
            let (began, left) = (clock.now(), self.attempt.request.time_left(clock.now()));
            if left.is_zero() {
                return Ok(Err(Outcome::TimedOut));
            }
            let limit = left.min(self.longest);
            let (waited, stopped) = self.in_queue(conn, limit, &mut stop).await?;
            match (waited, stopped) {
                (Waited::Granted(stamp), _) => return Ok(Ok(stamp)),
                (_, Some(Stop::Asked)) => return Ok(Err(Outcome::Stopped)),
                (_, Some(Stop::Deadlock(why))) => return Err(self.deadlock(why)),
                (_, Some(Stop::IndexBuild)) => {
                    if let Some(stamp) = self.poll_beside_builds(conn).await? {
                        return Ok(Ok(stamp));
                    }
                }
                (Waited::Deadlock(cause), None) => {
                    let (now, took) = (clock.now(), clock.now() - began);
                    suspected.take_if(|(_, first)| took > *first + REAL_DEADLOCK / 2);
                    if now - suspected.get_or_insert((now, took)).0 >= REAL_DEADLOCK {
                        return Err(self.deadlock(cause));
                    }
                }
                (Waited::Ended, None) if clock.now() - began < limit.mul_f32(0.9) => {
                    let cause = "the wait was cancelled on the server";
                    return Err(LockError::backend_failed("lock", self.name(), cause).into());
                }
                (Waited::Ended, None) => suspected = None,
            }
        }
    }

    async fn in_queue(
        &self,
        conn: &mut DB::Connection,
        limit: Duration,
        asked: &mut BoxFuture<'_, ()>,
    ) -> Result<(Waited, Option<Stop>), LockFailure> {
        let (driver, token) = (self.driver, self.attempt.token);
        // A build that finds a transaction blocked waits for its end, so one that cannot begin
        // again has to leave the queue before the build looks.
        let is_in_the_way = |builds| match builds {
            IndexBuilds::None => false,
            IndexBuilds::Running => !self.attempt.can_restart,
            IndexBuilds::Blocked => true,
        };
        let stop = async {
            tokio::select! {
                () = asked => Stop::Asked,
                () = driver.until_in_the_way(token, is_in_the_way) => Stop::IndexBuild,
                why = self.sql.hidden_deadlock(driver, self.attempt) => Stop::Deadlock(why),
            }
        };
        let wait = driver.interruptible(token, self.sql.wait(conn, self.attempt, limit), stop);
        let unfinished = InterruptOnDrop(driver, token);
        let waited = tokio::select! {
            biased;
            waited = driver.clock.within(limit + PATIENCE, wait) => waited,
            closed = driver.until_closed() => return Err(self.broken(closed)),
        };
        std::mem::forget(unfinished);
        let (waited, stopped) = waited.ok_or_else(|| self.broken(Fault::silent()))?;
        Ok((waited.map_err(|error| self.broken(error.into()))?, stopped))
    }

    /// Tries for the lock, without blocking, for as long as an index is being built.
    async fn poll_beside_builds(
        &self,
        conn: &mut DB::Connection,
    ) -> Result<Option<Stamp>, LockFailure> {
        let (clock, mut in_the_way) = (&self.driver.clock, 0);
        while !self.attempt.can_restart && !self.attempt.request.time_left(clock.now()).is_zero() {
            if let Some(stamp) = self.try_once(conn).await? {
                return Ok(Some(stamp));
            }
            match self.driver.index_builds(self.attempt.token).await {
                IndexBuilds::None => break,
                IndexBuilds::Running => in_the_way = 0,
                IndexBuilds::Blocked if in_the_way < POLLS_IN_THE_WAY => in_the_way += 1,
                IndexBuilds::Blocked => {
                    return Err(self.deadlock("an index build waits for this transaction to end"));
                }
            }
            clock.sleep(POLL).await;
        }
        Ok(None)
    }

    fn name(&self) -> &str {
        self.attempt.request.name
    }

    fn deadlock(&self, cause: impl Into<Cause>) -> LockFailure {
        error::deadlock(self.name(), cause).into()
    }

    pub(super) fn broken(&self, fault: Fault) -> LockFailure {
        LockFailure::Broken(fault.into_error("lock", self.name()))
    }
}

/// Ends a wait whose future is dropped, since its connection may be kept, or go back to a pool.
struct InterruptOnDrop<'a>(&'a Arc<Driver>, Token);

impl Drop for InterruptOnDrop<'_> {
    fn drop(&mut self) {
        let (driver, token) = (Arc::clone(self.0), self.1);
        let Ok(watch) = driver.watch_scope() else {
            return;
        };
        self.0.spawn(async move {
            // The wait may not have reached the server yet.
            for pause in [0, 5, 50, 500] {
                driver.clock.sleep(Duration::from_millis(pause)).await;
                let found = driver.query(driver.server.interrupt(token)).await;
                if found.is_err() || found.is_ok_and(|rows| rows.is_true(0, 0)) {
                    break;
                }
            }
            drop(watch);
        });
    }
}
