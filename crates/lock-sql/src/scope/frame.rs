//! The steps that transactions and sessions share.

use std::{sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use lock_core::{
    Fence, LockError, Loss, Result,
    backend::{FOREVER, check_name},
};
use sqlx::{AssertSqlSafe, Connection, Database, SqlSafeStr};

use super::{Session, Transaction};
use crate::{
    Error,
    engine::{Engine, LockFailure, PATIENCE, ScopeLock, Want},
};

/// What all the levels of one scope share.
pub(super) struct State<DB: Database> {
    pub(super) engine: Arc<dyn Engine<DB>>,
    pub(super) locks: Vec<ScopeLock>,
    pub(super) depth: usize,
}

/// One level's view of its scope.
pub(crate) struct Frame<'a, DB: Database> {
    pub(super) conn: &'a mut DB::Connection,
    pub(super) state: &'a mut State<DB>,
    /// The scope's depth whenever this level can make a call.
    depth: usize,
    first_own: usize,
}

impl<'a, DB: Database> Frame<'a, DB> {
    pub(super) fn new(conn: &'a mut DB::Connection, state: &'a mut State<DB>) -> Self {
        Self {
            depth: state.depth,
            first_own: state.locks.len(),
            conn,
            state,
        }
    }

    pub(super) fn enter(&mut self, operation: &'static str) -> Result<()> {
        if self.state.depth != self.depth {
            return Err(unusable(operation));
        }
        self.state.depth += 1;
        Ok(())
    }

    pub(super) fn leave(&mut self) {
        self.state.depth = self.depth;
    }

    pub(super) async fn lock(&mut self, name: &str, wait: Duration) -> Result<Fence> {
        check_name(name)?;
        if self.holds(name) {
            return Err(LockError::Deadlock {
                name: name.to_owned(),
                source: "this connection already holds it".into(),
            });
        }
        let fence = self.take(name, wait).await?;
        fence.ok_or_else(|| LockError::timed_out(name, wait))
    }

    pub(super) async fn try_lock(&mut self, name: &str) -> Result<Option<Fence>> {
        check_name(name)?;
        if self.holds(name) {
            return Ok(None);
        }
        self.take(name, Duration::ZERO).await
    }

    /// False in an unusable scope, which can vouch for nothing.
    fn holds(&self, name: &str) -> bool {
        self.state.depth == self.depth && self.state.locks.iter().any(|lock| lock.name == name)
    }

    async fn take(&mut self, name: &str, wait: Duration) -> Result<Option<Fence>> {
        self.enter("lock")?;
        let want = Want {
            name,
            wait: wait.min(FOREVER),
            held: &self.state.locks,
        };
        let lock = match self.state.engine.lock(self.conn, want).await {
            Ok(lock) => Ok(lock),
            Err(LockFailure::Refused(error)) => Err(error),
            Err(LockFailure::Broken(error)) => return Err(error),
        };
        self.leave();
        let lock = lock?;
        let fence = lock.as_ref().map(|lock| lock.fence);
        self.state.locks.extend(lock);
        Ok(fence)
    }

    pub(super) async fn unlock(&mut self, name: &str) -> Result<()> {
        check_name(name)?;
        self.enter("unlock")?;
        let mut locks = self.state.locks.iter();
        let found = locks.position(|lock| lock.name == name);
        if let Some(index) = found.filter(|index| *index >= self.first_own) {
            // On top of the stack, and still among this level's own.
            self.state.locks[index..].rotate_left(1);
            let top = self.state.locks.len() - 1;
            patiently("unlock", self.free(top)).await?;
        }
        self.leave();
        Ok(())
    }

    /// Runs `work` in an outermost transaction.
    pub(crate) async fn transaction<T, E>(
        &mut self,
        work: impl AsyncFnOnce(&mut Transaction<'_, DB>) -> Result<T, E>,
    ) -> Result<T, E>
    where
        E: From<LockError> + From<sqlx::Error>,
    {
        self.enter("begin")?;
        let first_own = self.state.locks.len();
        let error = 'failed: {
            // Through sqlx, so that it knows to make a savepoint of a `begin` that the work calls.
            let mut open = match begin::<DB>(self.conn, &*self.state.engine).await {
                Ok(open) => open,
                Err(error) => break 'failed error.into(),
            };
            let outcome = work(&mut Transaction(Frame::new(&mut *open, self.state))).await;
            // sqlx stops counting the transaction if the work dropped a `begin` of its own half-way.
            if self.state.depth != self.depth + 1 || !open.is_in_transaction() {
                return outcome.and(Err(unusable("commit").into()));
            }
            let value = match outcome {
                Ok(value) => value,
                Err(error) => break 'failed error,
            };
            let State { engine, locks, .. } = &*self.state;
            match engine.commit(open, locks, first_own).await {
                Ok(()) => {}
                Err(Error::Lock(error)) => break 'failed error.into(),
                Err(Error::Sqlx(error)) => break 'failed error.into(),
            }
            self.after_commit(first_own).await;
            return Ok(value);
        };
        let rolled_back = patiently("rollback", self.after_rollback(first_own)).await;
        self.conclude(Err(error), rolled_back)
    }

    async fn after_commit(&mut self, first_own: usize) {
        self.state.locks.truncate(first_own);
        // The pool sends what the commit left queued. A session must, before it falls idle.
        if self.depth == 0 || patiently("commit", ping::<DB>(self.conn)).await.is_ok() {
            self.leave();
        }
    }

    async fn after_rollback(&mut self, first_own: usize) -> Result<()> {
        if let Some(reset) = self.state.engine.dialect().after_rollback() {
            self.run(reset).await.map_err(failed("rollback"))?;
        }
        if in_transaction::<DB>(self.conn)
            .await
            .map_err(failed("rollback"))?
        {
            return Err(LockError::backend_failed("rollback", None, LEFT_OPEN));
        }
        match self.free(first_own).await {
            // A commit that failed may have freed them.
            Err(LockError::NotHeld {
                reason: Loss::Released,
                ..
            }) => Ok(()),
            freed => freed,
        }
    }

    /// Runs `work` under a savepoint. Plain SQL, since sqlx rolls back the outer transaction when
    /// its own nested `begin` is dropped, and lets later statements commit one by one.
    pub(super) async fn savepoint<T, E>(
        &mut self,
        work: impl AsyncFnOnce(&mut Transaction<'_, DB>) -> Result<T, E>,
    ) -> Result<T, E>
    where
        E: From<LockError> + From<sqlx::Error>,
    {
        self.enter("savepoint")?;
        let savepoint = format!("SAVEPOINT fenced_lock_{}", self.depth);
        self.run(AssertSqlSafe(savepoint.as_str())).await?;
        let outcome = work(&mut Transaction(Frame::new(self.conn, self.state))).await;
        if self.state.depth != self.depth + 1 {
            return outcome.and(Err(unusable("savepoint").into()));
        }
        let error = match outcome {
            Ok(value) => match self
                .run(AssertSqlSafe(format!("RELEASE {savepoint}")))
                .await
            {
                Ok(()) => return self.conclude(Ok(value), Ok(())),
                Err(error) => error.into(),
            },
            Err(error) => error,
        };
        let undone = patiently("rollback", self.roll_back_to(&savepoint)).await;
        self.conclude(Err(error), undone)
    }

    async fn roll_back_to(&mut self, savepoint: &str) -> Result<()> {
        let undo = format!("ROLLBACK TO {savepoint}; RELEASE {savepoint}");
        let undone = self.run(AssertSqlSafe(undo)).await;
        if undone.is_err() {
            // The whole transaction has ended. On SQLite this begins one that will roll back, so
            // that the outer work's later statements do not commit one by one.
            let _ = self.run(AssertSqlSafe(savepoint)).await;
        }
        undone.map_err(failed("rollback"))
    }

    /// Runs `work` in a session.
    pub(crate) async fn session<T, E: From<LockError>>(
        &mut self,
        work: impl AsyncFnOnce(&mut Session<'_, DB>) -> Result<T, E>,
    ) -> Result<T, E> {
        self.enter("session")?;
        let first_own = self.state.locks.len();
        let outcome = work(&mut Session(Frame::new(self.conn, self.state))).await;
        if self.state.depth != self.depth + 1 {
            return outcome.and(Err(unusable("session").into()));
        }
        let ended = patiently("session", self.end_session(first_own)).await;
        self.conclude(outcome, ended)
    }

    async fn end_session(&mut self, first_own: usize) -> Result<()> {
        let left_open = in_transaction::<DB>(self.conn).await;
        if let Ok(true) = left_open {
            return Err(LockError::backend_failed("session", None, LEFT_OPEN));
        }
        // First, since it names the lock that a dead connection has lost.
        self.free(first_own).await?;
        left_open.map(drop).map_err(failed("session"))
    }

    /// Joins the work's outcome with that of the clean-up, and keeps the scope usable if that worked.
    fn conclude<T, E: From<LockError>>(
        &mut self,
        outcome: Result<T, E>,
        cleaned: Result<()>,
    ) -> Result<T, E> {
        match cleaned {
            Ok(()) => self.leave(),
            Err(error) if outcome.is_ok() => return Err(error.into()),
            Err(error) => self.state.engine.events().failed(&error),
        }
        outcome
    }

    /// Frees the locks from `first` up.
    async fn free(&mut self, first: usize) -> Result<()> {
        let locks = self.state.locks.split_off(first);
        if locks.is_empty() {
            return Ok(());
        }
        self.state.engine.unlock(self.conn, &locks).await
    }

    fn run(&mut self, sql: impl SqlSafeStr) -> BoxFuture<'_, sqlx::Result<()>> {
        self.state
            .engine
            .dialect()
            .run(self.conn, sql.into_sql_str())
    }
}

const LEFT_OPEN: &str = "the callback left a transaction of its own open, which is rolled back";

// sqlx's futures are boxed, or the compiler cannot prove a caller's future to be `Send`.
fn begin<'c, DB: Database>(
    conn: &'c mut DB::Connection,
    engine: &dyn Engine<DB>,
) -> BoxFuture<'c, sqlx::Result<sqlx::Transaction<'c, DB>>> {
    Box::pin(conn.begin_with(engine.dialect().begin()))
}

/// Sends whatever is queued, and waits for the answers.
fn ping<DB: Database>(conn: &mut DB::Connection) -> BoxFuture<'_, Result<()>> {
    Box::pin(async { conn.ping().await.map_err(failed("commit")) })
}

/// Asks the database, which also knows of a `BEGIN` that was sent as plain SQL.
fn in_transaction<DB: Database>(conn: &mut DB::Connection) -> BoxFuture<'_, sqlx::Result<bool>> {
    Box::pin(async {
        // sqlx shows the server's status only by checking it after a custom `begin`. It counts an
        // aborted transaction as none, but there this statement fails.
        match conn.begin_with("SELECT 1").await {
            Ok(_) | Err(sqlx::Error::InvalidSavePointStatement) => Ok(true),
            Err(sqlx::Error::BeginFailed) => Ok(false),
            Err(error) => Err(error),
        }
    })
}

async fn patiently(operation: &'static str, step: impl Future<Output = Result<()>>) -> Result<()> {
    tokio::time::timeout(PATIENCE, step)
        .await
        .unwrap_or_else(|_| {
            let cause = format!("the database did not answer within {PATIENCE:?}");
            Err(LockError::backend_failed(operation, None, cause))
        })
}

fn failed(operation: &'static str) -> impl FnOnce(sqlx::Error) -> LockError {
    move |cause| LockError::backend_failed(operation, None, cause)
}

pub(super) fn unusable(operation: &'static str) -> LockError {
    let cause =
        "an earlier call in this scope was cancelled or failed half-way, so it cannot go on";
    LockError::backend_failed(operation, None, cause)
}
