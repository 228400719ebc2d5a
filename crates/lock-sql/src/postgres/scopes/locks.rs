//! The SQL of scopes' locks.
//!
//! A scope's lock is a session lock, which a rollback to a savepoint leaves alone. Behind a pooler,
//! and in the caller's own transaction, it is a lock of the transaction.

use std::{future::pending, sync::Arc, time::Duration};

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use lock_core::LockError;
use sqlx::{PgConnection, Postgres};

use super::{PgScopes, records::bytea};
use crate::postgres::{
    fences::{self, Draw, Known, SERVER_RUN},
    prepared::Prepared,
    sql::{self, CLIENT_CHECK, IS_READ_ONLY, bigint, call, fetch, literal, query, spell, tag},
};
use crate::{
    error::{failed, has_code},
    leases::{driver::Driver, fault::Fault, rules::Key},
    options::Isolation,
    rows::{Rows, Unfinished},
    scopes::dialect::{Access, Dialect, LockFailure, Position, Record},
    server::dialect::{Attempt, LockSql, Stamp, Waited},
    token::Token,
};

const SAVEPOINT: &str = "SAVEPOINT fenced_lock";
const UNDO: &str = "ROLLBACK TO fenced_lock; RELEASE fenced_lock";

impl PgScopes {
    /// Drops a fresh transaction's snapshot and identity.
    fn begin_again(&self) -> String {
        format!("ROLLBACK AND CHAIN; {}", self.set("LOCAL"))
    }

    fn ends_with_transaction(&self, attempt: &Attempt<'_>) -> bool {
        self.pooled || attempt.request.position == Position::Callers
    }

    fn try_call(&self, attempt: &Attempt<'_>) -> String {
        let kind = if self.ends_with_transaction(attempt) {
            "_xact"
        } else {
            ""
        };
        call(&format!("pg_try_advisory{kind}_lock"), attempt.key)
    }

    /// Runs `first`, a statement that gives one row, and then the draw. That is a statement of its
    /// own, so that it looks for the record with a snapshot from after the lock.
    async fn and_draw(
        &self,
        conn: &mut PgConnection,
        attempt: &Attempt<'_>,
        first: &str,
    ) -> sqlx::Result<(Rows, Stamp)> {
        let is_session = attempt.request.position == Position::Session;
        let id = bytea(self.resource(attempt.request.name));
        // Only under the lock: a draw can give the transaction an id, which would hold up vacuum for
        // the whole wait.
        let mut wanted = call("pg_try_advisory_xact_lock", attempt.key);
        if is_session {
            // A transaction that was begun in plain SQL would keep the draw's own locks.
            wanted = format!("CASE WHEN now() = statement_timestamp() THEN {wanted} END");
        }
        let prepared = match self.pooled {
            true => None,
            false => self.draw.execute(conn, &[&id, &wanted]).await?,
        };
        let mut draw = prepared.unwrap_or_else(|| fences::draw(&self.shared.objects, &id, &wanted));
        if !is_session {
            draw = format!("{SAVEPOINT}; {draw}; {UNDO}");
        }
        let known = self.shared.counter.known();
        let rows = match fetch(conn, format!("{} {first}; {draw}", tag(attempt.token))).await {
            Ok(rows) => rows,
            // As after `SET ROLE`, or at a locked table. The locker's own connection can draw.
            Err(Unfinished {
                rows,
                error: error @ sqlx::Error::Database(_),
            }) if rows.len() == 1 => {
                if !is_session {
                    query(conn, UNDO).await?;
                }
                Prepared::recover(conn, &error).await?;
                rows
            }
            Err(unfinished) => return Err(unfinished.error),
        };
        let stamp = self.stamp(known, &rows).unwrap_or_default();
        let is_pooled = self.pooled;
        Ok((rows, Stamp { is_pooled, ..stamp }))
    }

    fn stamp(&self, known: Known, rows: &Rows) -> Option<Stamp> {
        let [value, ceiling, epoch, clock] = [0, 1, 2, 3].map(|column| rows.int(1, column).ok());
        let draw = Draw {
            value: value?,
            ceiling: ceiling?,
            epoch: epoch?,
        };
        let lags = draw.lags(clock?);
        // Scopes can pin all of a pooler's backends, and must not then wait for one more.
        let fence = self
            .shared
            .counter
            .accept(known, &draw)
            .filter(|_| self.pooled || !lags)?;
        Some(Stamp {
            fence: Some((fence, rows.is_true(1, 4))),
            wants_refresh: lags || draw.is_near_ceiling(),
            is_pooled: self.pooled,
        })
    }
}

/// Whether this backend holds `key`. It takes every partition of the server's lock table.
fn is_held(key: Key) -> String {
    format!(
        "EXISTS (SELECT FROM pg_locks WHERE pid = pg_backend_pid() AND locktype = 'advisory'
             AND objsubid = 1 AND (classid::int8 << 32 | objid::int8) = {})",
        spell(key)
    )
}

fn unsupported(operation: &'static str, why: &'static str) -> LockFailure {
    let source = why.into();
    LockError::Unsupported { operation, source }.into()
}

#[async_trait]
impl LockSql<Postgres> for PgScopes {
    fn begin(&self, _: Option<Token>) -> String {
        format!(
            "BEGIN ISOLATION LEVEL {}; {}",
            self.isolation.sql(),
            self.set("LOCAL")
        )
    }

    fn after_rollback(&self, _: Option<Token>) -> Option<String> {
        None
    }

    fn session(&self, _: Token) -> Option<[String; 2]> {
        let restore = |(name, _): &(&str, u128)| self.shared.defaults.restore(name);
        let texts = || {
            [
                self.set("SESSION"),
                self.settings.iter().map(restore).collect(),
            ]
        };
        (!self.pooled).then(texts)
    }

    fn needs_fresh_look(&self, position: Position) -> bool {
        position == Position::Session && !self.pooled
    }

    async fn try_lock(
        &self,
        conn: &mut PgConnection,
        attempt: &Attempt<'_>,
    ) -> Result<Option<Stamp>, LockFailure> {
        let refuses_snapshot = match attempt.request.position {
            Position::Session if self.shared.is_pooled() => {
                let why =
                    "a transaction-mode pooler keeps no session; use a lease or a transaction";
                return Err(unsupported("a session's lock", why));
            }
            Position::Savepoint if self.pooled => {
                let why = "behind a transaction-mode pooler its rollback would free the lock; \
                           lock in the outermost transaction";
                return Err(unsupported("a lock in a nested transaction", why));
            }
            position => position == Position::Callers,
        };
        let snapshot = match refuses_snapshot {
            true => "WHEN current_setting('transaction_isolation') = 'repeatable read' THEN 3",
            false => "",
        };
        let try_lock = format!(
            "SELECT CASE WHEN {IS_READ_ONLY} THEN 2 {snapshot} WHEN {} THEN 1 END",
            self.try_call(attempt)
        );
        let tried = self.and_draw(conn, attempt, &try_lock).await;
        let name = attempt.request.name;
        let (rows, stamp) = tried
            .map_err(failed("lock", name))
            .map_err(LockFailure::Broken)?;
        match rows.text(0, 0) {
            None => Ok(None),
            Some("1") => Ok(Some(stamp)),
            Some("2") => Err(self.shared.read_only().into_error("lock", name).into()),
            Some(_) => {
                let why = "its snapshot would hide the last holder's writes; use READ COMMITTED";
                Err(unsupported("a lock in a REPEATABLE READ transaction", why))
            }
        }
    }

    async fn wait(
        &self,
        conn: &mut PgConnection,
        attempt: &Attempt<'_>,
        limit: Duration,
    ) -> sqlx::Result<Waited> {
        // sqlx does not know of a `BEGIN` that was sent as plain SQL.
        let before = "SELECT now() <> statement_timestamp(),
            current_setting('statement_timeout'), current_setting('lock_timeout')";
        let before = query(conn, before).await?;
        let (begin, undo) = match attempt.request.position {
            Position::Session if !before.is_true(0, 0) => (
                format!("BEGIN; {}", sql::no_transaction_timeout(conn, "LOCAL")),
                "ROLLBACK",
            ),
            Position::FreshTransaction if attempt.can_restart => {
                (format!("{} {SAVEPOINT};", self.begin_again()), UNDO)
            }
            _ => (format!("{SAVEPOINT};"), UNDO),
        };
        // The undo keeps a session lock, and drops the settings. For another lock, it is the reverse.
        let end = match self.ends_with_transaction(attempt) {
            false => undo.to_owned(),
            true => {
                let [statement, lock] = [1, 2].map(|n| literal(before.text(0, n).unwrap_or("0")));
                format!(
                    "SET LOCAL statement_timeout = {statement}; SET LOCAL lock_timeout = {lock};
                     RELEASE fenced_lock"
                )
            }
        };
        // The caller's transaction goes on after a dropped wait, with nobody to undo an error.
        let is_quiet = attempt.request.position == Position::Callers;
        let (tag, wait) = (tag(attempt.token), sql::wait(attempt.key, limit, is_quiet));
        let wait = format!(
            "{tag} {begin} {wait}; SELECT {}; {end}",
            self.try_call(attempt)
        );
        let error = match query(conn, wait).await {
            Ok(won) if won.is_true(0, 0) => {
                return Ok(Waited::Granted(
                    self.and_draw(conn, attempt, "SELECT").await?.1,
                ));
            }
            Ok(_) => return Ok(Waited::Ended),
            Err(error) if has_code(&error, "55P03") => {
                return query(conn, undo).await.map(|_| Waited::Ended);
            }
            Err(error) if has_code(&error, "40P01") || has_code(&error, "57014") => error,
            Err(error) => return Err(error),
        };
        // An interrupt can come just after the grant.
        let (unlock, is_held) = (
            call("pg_advisory_unlock", attempt.key),
            is_held(attempt.key),
        );
        query(conn, format!("{undo}; SELECT {unlock} WHERE {is_held}")).await?;
        Ok(if has_code(&error, "40P01") {
            Waited::Deadlock(error)
        } else {
            Waited::Ended
        })
    }

    fn can_restart(&self, position: Position, holds_others: bool) -> bool {
        match position {
            Position::Session => true,
            Position::FreshTransaction => !(self.pooled && holds_others),
            Position::Transaction | Position::Savepoint | Position::Callers => false,
        }
    }

    fn hidden_deadlock<'a>(
        &'a self,
        _: &'a Arc<Driver>,
        _: &'a Attempt<'_>,
    ) -> BoxFuture<'a, &'static str> {
        Box::pin(pending())
    }

    async fn confirm(
        &self,
        conn: &mut PgConnection,
        attempt: &Attempt<'_>,
    ) -> Result<Option<bool>, Fault> {
        // So that the work's snapshot is taken after the lock.
        let is_fresh = attempt.request.position == Position::FreshTransaction && !self.pooled;
        let again = is_fresh && self.isolation != Isolation::ReadCommitted;
        let again = if again {
            self.begin_again()
        } else {
            String::new()
        };
        let run = query(conn, format!("SELECT {SERVER_RUN}; {again}"))
            .await?
            .int(0, 0)?;
        match run == self.shared.counter.known().server_run {
            true => Ok(None),
            false => Err(Fault::broken(
                "the pool and the locker are connected to different servers",
            )),
        }
    }

    async fn raise_aside(&self, driver: &Arc<Driver>, access: Access) -> Result<Record, Fault> {
        self.raise_on(driver, access).await
    }

    async fn held(
        &self,
        conn: &mut PgConnection,
        keys: &[Key],
        free: bool,
    ) -> sqlx::Result<Vec<bool>> {
        // Only the end of its transaction frees a lock behind a pooler.
        if self.pooled {
            return Ok(vec![true; keys.len()]);
        }
        let ask = |key: &Key| match free {
            true => format!("SELECT {};", call("pg_advisory_unlock", *key)),
            false => format!("SELECT {};", is_held(*key)),
        };
        let rows = query(conn, keys.iter().map(ask).collect::<String>()).await?;
        Ok((0..rows.len()).map(|row| rows.is_true(row, 0)).collect())
    }

    fn commit(&self, outer: &[Key], own: &[Key], _: Option<Token>) -> String {
        // The cast fails unless the lock was held.
        let check = |key: Key, is_held: String| {
            let lost = format!("'lost {}'", bigint(key));
            format!("SELECT (CASE WHEN {is_held} THEN '1' ELSE {lost} END)::int;")
        };
        // Only an unlock tells cheaply whether a lock is held, so a lock of the transaction covers
        // it until the commit. A session's is taken again in the same expression.
        let unlock = |key: &Key, then: String| {
            let [cover, free] = ["pg_try_advisory_xact_lock", "pg_advisory_unlock"]
                .map(|function| call(function, *key));
            let unlock = format!("CASE WHEN NOT {cover} THEN false WHEN {free} THEN {then} END");
            check(*key, if self.pooled { is_held(*key) } else { unlock })
        };
        let outer = outer
            .iter()
            .map(|key| unlock(key, call("pg_try_advisory_lock", *key)));
        let own = own.iter().map(|key| unlock(key, "true".to_owned()));
        match outer.chain(own).collect::<String>() {
            // In an aborted transaction every statement fails but the commit.
            checks if checks.is_empty() => {
                "SET CONSTRAINTS ALL IMMEDIATE; COMMIT AND CHAIN".to_owned()
            }
            checks => checks + "COMMIT AND CHAIN",
        }
    }

    fn spell(&self, key: Key) -> String {
        bigint(key).to_string()
    }

    async fn stop_abandoned(&self, driver: &Arc<Driver>, _: Token) {
        // The backend sees for itself that its client has closed.
        driver.clock.sleep(CLIENT_CHECK * 3).await;
    }
}
