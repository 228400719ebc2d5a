//! Beginning and ending transactions, savepoints and sessions.

use futures_util::future::BoxFuture;
use lock_core::{Lease, LockError, Loss, Result};
use sqlx::{AssertSqlSafe, Connection, Database, SqlSafeStr};
use sqlx_core::transaction::TransactionManager;

use super::{
    fences::Fencing,
    level::{Kind, Level, unusable},
    scope::{Held, Raised, Scope},
};
use crate::error::{Error, failed};

const LEFT_OPEN: &str = "the callback left a transaction of its own open, which is rolled back";

impl<DB: Database> Level<'_, DB> {
    /// Runs `work` in an outermost transaction, which is fenced by `leases`.
    pub(super) async fn transaction<T, E>(
        &mut self,
        leases: &[&dyn Lease],
        work: impl AsyncFnOnce(Level<'_, DB>) -> Result<T, E>,
    ) -> Result<T, E>
    where
        E: From<LockError> + From<sqlx::Error>,
    {
        self.enter("begin")?;
        let (first_own, is_whole) = (self.scope.held.len(), self.depth == 0);
        let fencing = Fencing::new(leases, self.scope.locks.dialect());
        (self.scope.is_fresh, self.scope.veto) = (true, None);
        let mut tried_commit = false;
        let error = 'failed: {
            let open = OpenTransaction(&mut *self);
            let clock = open.0.scope.context.clock.clone();
            let begun = tokio::select! {
                biased;
                begun = open.0.scope.begin(&fencing, is_whole) => begun,
                // This drops a statement half-way, and so gives up the connection.
                error = fencing.lapsed(&clock) => return Err(error.into()),
            };
            if let Err(error) = begun {
                break 'failed error.unpack();
            }
            let outcome = work(open.0.inner(Kind::Transaction)).await;
            // sqlx stops counting the transaction if the work dropped a `begin` of its own half-way.
            if open.0.resume("commit").is_err() || !open.0.scope.conn.is_in_transaction() {
                return outcome.and(Err(unusable("commit").into()));
            }
            let value = match (outcome, open.0.scope.veto.take()) {
                (Ok(value), None) => value,
                (Ok(_), Some(veto)) => break 'failed veto.into(),
                (Err(error), _) => break 'failed error,
            };
            tried_commit = true;
            match open.0.scope.commit(first_own, is_whole).await {
                Ok(()) => drop(open),
                Err(error) => break 'failed error.unpack(),
            }
            // The pool sends what the commit left queued. A session must, before it falls idle.
            let flush = async |scope: &mut Scope<DB>| ping::<DB>(&mut scope.conn).await;
            if is_whole || self.clean_up("commit", flush).await.is_ok() {
                self.leave();
            }
            return Ok(value);
        };
        let undo = async |scope: &mut Scope<DB>| {
            scope
                .after_rollback(first_own, is_whole, tried_commit)
                .await
        };
        let rolled_back = self.clean_up("rollback", undo).await;
        self.conclude(Err(error), rolled_back)
    }

    /// Runs `work` under a savepoint. Plain SQL, since sqlx rolls back the outer transaction when
    /// its own nested `begin` is dropped, and lets later statements commit one by one.
    pub(super) async fn savepoint<T, E>(
        &mut self,
        work: impl AsyncFnOnce(Level<'_, DB>) -> Result<T, E>,
    ) -> Result<T, E>
    where
        E: From<LockError> + From<sqlx::Error>,
    {
        self.enter("savepoint")?;
        let (depth, savepoint) = (self.depth, format!("SAVEPOINT fenced_lock_{}", self.depth));
        self.scope.is_fresh = false;
        self.scope.query(savepoint.clone()).await?;
        let outcome = work(self.inner(Kind::Savepoint)).await;
        if let Err(unusable) = self.resume("savepoint") {
            return outcome.and(Err(unusable.into()));
        }
        let error = match outcome {
            Ok(value) => match self.scope.query(format!("RELEASE {savepoint}")).await {
                Ok(_) => {
                    self.scope.undone_accesses(depth);
                    return self.conclude(Ok(value), Ok(()));
                }
                Err(error) => error.into(),
            },
            Err(error) => error,
        };
        let undo = async |scope: &mut Scope<DB>| scope.roll_back_to(savepoint, depth).await;
        let undone = self.clean_up("rollback", undo).await;
        self.conclude(Err(error), undone)
    }

    /// Runs `work` in a session.
    pub(super) async fn session<T, E>(
        &mut self,
        work: impl AsyncFnOnce(Level<'_, DB>) -> Result<T, E>,
    ) -> Result<T, E>
    where
        E: From<LockError> + From<sqlx::Error>,
    {
        self.enter("session")?;
        let (first_own, mut end) = (self.scope.held.len(), None);
        if let Some([begin, reset]) = self.scope.locks.session().filter(|_| self.depth == 0) {
            self.scope.query(begin).await?;
            end = Some(reset);
        }
        let outcome = work(self.inner(Kind::Session)).await;
        if let Err(unusable) = self.resume("session") {
            return outcome.and(Err(unusable.into()));
        }
        let end = async |scope: &mut Scope<DB>| scope.end_session(first_own, end).await;
        let ended = match self.clean_up("session", end).await {
            Ok(true) => Ok(()),
            Ok(false) => Err(LockError::backend_failed("session", None, LEFT_OPEN)),
            Err(error) => Err(error),
        };
        self.conclude(outcome, ended)
    }
}

impl<DB: Database> Scope<DB> {
    async fn begin(&mut self, fencing: &Fencing<'_>, is_whole: bool) -> Result<(), Error> {
        let mut marks = is_whole;
        for record in fencing.records(self.locks.dialect()) {
            let mark = std::mem::take(&mut marks).then(|| self.locks.mark());
            self.query(mark.unwrap_or_default() + &record).await?;
        }
        begin::<DB>(&mut self.conn, self.locks.begin(marks)).await?;
        Ok(fencing.check(self).await?)
    }

    async fn commit(&mut self, first_own: usize, is_whole: bool) -> Result<(), Error> {
        let own: Vec<_> = self.held[first_own..]
            .iter()
            .map(|held| &*held.name)
            .collect();
        self.locks.commit(&mut self.conn, &own, is_whole).await?;
        self.held.truncate(first_own);
        Ok(())
    }

    async fn after_rollback(
        &mut self,
        first_own: usize,
        is_whole: bool,
        tried_commit: bool,
    ) -> Result<()> {
        let reset = self.locks.after_rollback(is_whole);
        if in_transaction::<DB>(&mut self.conn, reset)
            .await
            .map_err(failed("rollback", None))?
        {
            return Err(LockError::backend_failed("rollback", None, LEFT_OPEN));
        }
        let accesses = self.undone_accesses(0);
        if !accesses.is_empty() {
            let raise = self.locks.dialect().commit_accesses(&accesses);
            self.query(raise).await.map_err(failed("rollback", None))?;
        }
        match self.free(first_own).await {
            // A commit that failed may have freed them.
            Ok(())
            | Err(LockError::NotHeld {
                reason: Loss::Released,
                ..
            }) => {}
            Err(error) => return Err(error),
        }
        // It may also have been stopped in the middle of testing a session's locks.
        if tried_commit && first_own > 0 {
            self.locks.verify(&mut self.conn).await?;
        }
        Ok(())
    }

    async fn roll_back_to(&mut self, savepoint: String, depth: usize) -> Result<()> {
        let undone = self.query(format!("ROLLBACK TO {savepoint}; RELEASE {savepoint}"));
        if let Err(error) = undone.await {
            // The whole transaction has ended. On SQLite this begins one that will roll back, so
            // that the outer work's later statements do not commit one by one.
            let _ = self.query(savepoint).await;
            return Err(failed("rollback", None)(error));
        }
        let is_undone = |held: &&Held| matches!(held.record, Raised::At(at) if at > depth);
        if let Some(held) = self.held.iter().find(is_undone)
            && self.locks.dialect().savepoints_free_records()
        {
            let cause = "a nested transaction's rollback has let its earlier holder back in";
            self.veto
                .get_or_insert(LockError::backend_failed("commit", &*held.name, cause));
        }
        for access in self.undone_accesses(depth) {
            let raised = self.locks.dialect().raise(&mut self.conn, access, false);
            raised.await.map_err(failed("rollback", None))?;
        }
        Ok(())
    }

    /// False if the callback has left a transaction open.
    async fn end_session(&mut self, first_own: usize, reset: Option<String>) -> Result<bool> {
        let left_open = in_transaction::<DB>(&mut self.conn, reset).await;
        if let Ok(true) = left_open {
            return Ok(false);
        }
        // First, since it names the lock that a dead connection has lost.
        self.free(first_own).await?;
        left_open.map(|_| true).map_err(failed("session", None))
    }
}

/// Queues a rollback when it is dropped, which after a commit finds nothing to do. It stands in
/// for sqlx's `Transaction`, whose borrow would keep the connection from leaving the pool.
struct OpenTransaction<'a, 'b, DB: Database>(&'a mut Level<'b, DB>);

impl<DB: Database> Drop for OpenTransaction<'_, '_, DB> {
    fn drop(&mut self) {
        DB::TransactionManager::start_rollback(&mut self.0.scope.conn);
    }
}

/// Through sqlx, so that it knows to make a savepoint of a `begin` that the work calls.
// sqlx's futures are boxed, or the compiler cannot prove a caller's future to be `Send`.
fn begin<DB: Database>(conn: &mut DB::Connection, sql: String) -> BoxFuture<'_, sqlx::Result<()>> {
    let sql = AssertSqlSafe(sql).into_sql_str();
    Box::pin(DB::TransactionManager::begin(conn, Some(sql)))
}

/// Sends whatever is queued, and waits for the answers.
fn ping<DB: Database>(conn: &mut DB::Connection) -> BoxFuture<'_, Result<()>> {
    Box::pin(async { conn.ping().await.map_err(failed("commit", None)) })
}

/// Runs `sql`, if any, and says whether the database then has a transaction open. It also knows of
/// a `BEGIN` that was sent as plain SQL.
fn in_transaction<DB: Database>(
    conn: &mut DB::Connection,
    sql: Option<String>,
) -> BoxFuture<'_, sqlx::Result<bool>> {
    let sql = AssertSqlSafe(sql.unwrap_or_else(|| "SELECT 1".to_owned())).into_sql_str();
    Box::pin(async {
        // sqlx shows the server's status only by checking it after a custom `begin`. It counts an
        // aborted transaction as none, but there the statement fails.
        match conn.begin_with(sql).await {
            Ok(_) | Err(sqlx::Error::InvalidSavePointStatement) => Ok(true),
            Err(sqlx::Error::BeginFailed) => Ok(false),
            Err(error) => Err(error),
        }
    })
}
