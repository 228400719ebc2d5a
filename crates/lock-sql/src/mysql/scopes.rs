//! The SQL of scopes. Each holds a named lock, whose name is its token, so that it can be stopped.

use std::{future::pending, sync::Arc, time::Duration};

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use lock_core::LockError;
use sqlx::{MySql, MySqlConnection};

use super::{
    setup::Defaults,
    sql::{
        self, Flavour, IS_READ_ONLY, READ_ONLY, digits, identifier, query, release, spell,
        successes,
    },
};
use crate::{
    error::{failed, is_row_locked},
    leases::{driver::Driver, fault::Fault, rules::Key},
    options::{Isolation, Options},
    scopes::dialect::{Access, Dialect, LockFailure, Position, Record, Resource},
    server::{
        dialect::{Attempt, LockSql, Stamp, Waited},
        isolation,
    },
    token::Token,
};

pub(super) struct MyScopes {
    pub(super) flavour: Flavour,
    database: String,
    /// The table of fence records, in SQL that outlasts a `USE`.
    pub(super) resources: String,
    /// As the pool has it.
    pub(super) autocommit: bool,
    pub(super) isolation: Isolation,
    /// Transactions are serializable only because the binary log cannot record READ COMMITTED.
    /// Their reads then lock rows, and so never see a snapshot.
    is_forced: bool,
}

impl MyScopes {
    pub(super) fn new(database: &str, defaults: &Defaults, options: &Options) -> Self {
        let serializable = defaults.is_serializable();
        let is_forced = defaults.logs_statements()
            && isolation(options, serializable) == Isolation::ReadCommitted;
        Self {
            flavour: defaults.flavour(),
            database: database.to_owned(),
            resources: format!("{}.fenced_lock_resource", identifier(database)),
            autocommit: defaults.is_on("autocommit"),
            isolation: if is_forced {
                Isolation::Serializable
            } else {
                isolation(options, serializable)
            },
            is_forced,
        }
    }

    pub(super) fn find(&self, resource: Resource) -> String {
        format!(
            "SELECT 1 FROM {} WHERE id = x'{resource}' LIMIT 1",
            self.resources
        )
    }
}

fn unmark(scope: Option<Token>) -> Option<String> {
    scope.map(|token| format!("RELEASE_LOCK('{token}')"))
}

#[async_trait]
impl LockSql<MySql> for MyScopes {
    fn mark(&self, scope: Token) -> String {
        format!("DO GET_LOCK('{scope}', 0);")
    }

    fn begin(&self, mark: Option<Token>) -> String {
        // If a deadlock ends the transaction, what follows must not commit piecemeal, and the
        // savepoint's absence shows at the end. If a drop ends it, later writes must fail.
        // The `SET` takes the mark in passing, and its `@@` is for the next transaction alone.
        let off = mark.map(|token| format!("0 * IFNULL(GET_LOCK('{token}', 0), 0)"));
        self.flavour.block(format!(
            "SET @@{tx}_isolation = '{}', SESSION autocommit = {}, SESSION {tx}_read_only = 1;
             START TRANSACTION READ WRITE; SAVEPOINT fenced_lock_whole",
            self.isolation.sql().replace(' ', "-"),
            off.as_deref().unwrap_or("0"),
            tx = self.flavour.tx(),
        ))
    }

    fn after_rollback(&self, scope: Option<Token>) -> Option<String> {
        // sqlx queues no rollback if it has lost count, and the `SET` would then commit.
        Some(format!(
            "ROLLBACK AND NO CHAIN NO RELEASE; SET SESSION {}_read_only = 0, autocommit = {}; DO {}",
            self.flavour.tx(),
            self.autocommit,
            unmark(scope).as_deref().unwrap_or("0")
        ))
    }

    fn session(&self, scope: Token) -> Option<[String; 2]> {
        Some([
            format!("DO GET_LOCK('{scope}', 0)"),
            format!("DO RELEASE_LOCK('{scope}')"),
        ])
    }

    async fn try_lock(
        &self,
        conn: &mut MySqlConnection,
        attempt: &Attempt<'_>,
    ) -> Result<Option<Stamp>, LockFailure> {
        if attempt.key.is_shared() {
            let (operation, source) = ("a shared lock", "MySQL's named locks are exclusive".into());
            return Err(LockError::Unsupported { operation, source }.into());
        }
        let name = attempt.request.name;
        let try_lock = format!(
            "SELECT IF({IS_READ_ONLY}, -1, GET_LOCK({}, 0))",
            spell(attempt.key)
        );
        let tried = query(conn, try_lock).await.and_then(|row| row.int(0, 0));
        match tried
            .map_err(failed("lock", name))
            .map_err(LockFailure::Broken)?
        {
            -1 => Err(Fault::not_primary(&self.database, READ_ONLY)
                .into_error("lock", name)
                .into()),
            won => Ok((won == 1).then(Stamp::default)),
        }
    }

    async fn wait(
        &self,
        conn: &mut MySqlConnection,
        attempt: &Attempt<'_>,
        limit: Duration,
    ) -> sqlx::Result<Waited> {
        let waited = match query(conn, sql::wait(self.flavour, attempt.key, limit)).await {
            Ok(won) if won.is_true(0, 0) => return Ok(Waited::Granted(Stamp::default())),
            Ok(_) => Waited::Ended,
            Err(error) if sql::ended_wait(&error) => Waited::Ended,
            Err(error) if sql::is_deadlock(&error) => {
                // Two waits that start together can both be refused. Random pauses leave one victim.
                query(conn, "DO SLEEP(RAND() / 20)").await?;
                return Ok(Waited::Deadlock(error));
            }
            Err(error) => return Err(error),
        };
        match query(conn, format!("DO {}", release(&[attempt.key]))).await {
            // The interrupt may still be on its way.
            Err(error) if sql::ended_wait(&error) => {
                self.held(conn, &[attempt.key], true).await.map(|_| waited)
            }
            released => released.map(|_| waited),
        }
    }

    fn can_restart(&self, _: Position, _: bool) -> bool {
        true
    }

    /// The rows that this transaction has read are locked, which it did not ask for. InnoDB cannot
    /// see that a holder which waits for one of them is waited for in turn.
    fn hidden_deadlock<'a>(
        &'a self,
        driver: &'a Arc<Driver>,
        attempt: &'a Attempt<'_>,
    ) -> BoxFuture<'a, &'static str> {
        let has_read = matches!(
            attempt.request.position,
            Position::Transaction | Position::Savepoint
        );
        if !(self.is_forced && has_read) {
            return Box::pin(pending());
        }
        let is_stuck = format!(
            "SELECT 1 FROM information_schema.processlist WHERE id = IS_USED_LOCK({})
             AND command IN ('Query', 'Execute') AND time >= 2 AND state IN ('updating', 'update', 'statistics')",
            spell(attempt.key)
        );
        Box::pin(async move {
            loop {
                driver.clock.sleep(Duration::from_millis(500)).await;
                if driver
                    .query(is_stuck.clone())
                    .await
                    .is_ok_and(|rows| rows.len() > 0)
                {
                    return "its holder waits for a row, and under binlog_format=STATEMENT this \
                            transaction has locked the rows that it read; lock before reading";
                }
            }
        })
    }

    async fn confirm(
        &self,
        conn: &mut MySqlConnection,
        attempt: &Attempt<'_>,
    ) -> Result<Option<bool>, Fault> {
        // Elsewhere the read could see an old snapshot, or leave one.
        if self.isolation != Isolation::ReadCommitted
            || attempt.request.position == Position::Session
        {
            query(conn, "DO 0").await?;
            return Ok(None);
        }
        let find = self.find(self.resource(attempt.request.name));
        Ok(Some(query(conn, find).await?.len() > 0))
    }

    async fn raise_aside(&self, driver: &Arc<Driver>, access: Access) -> Result<Record, Fault> {
        match driver
            .query(format!(
                "START TRANSACTION; {}; COMMIT",
                self.try_raise(access)
            ))
            .await
        {
            Ok(rows) if rows.len() == 0 => Ok(Record::Absent),
            Ok(_) => Ok(Record::Raised),
            // It may be the whole table that is locked, by a backup.
            Err(fault) if fault.statement().is_some_and(is_row_locked) => {
                match driver.query(self.find(access.resource)).await {
                    Ok(found) if found.len() == 0 => Ok(Record::Absent),
                    Err(fault) if !fault.statement().is_some_and(is_row_locked) => Err(fault),
                    _ => Ok(Record::Pending),
                }
            }
            Err(fault) => Err(fault),
        }
    }

    async fn held(
        &self,
        conn: &mut MySqlConnection,
        keys: &[Key],
        free: bool,
    ) -> sqlx::Result<Vec<bool>> {
        let look = || digits(keys, |key| format!("IS_USED_LOCK({key}) = CONNECTION_ID()"));
        let ask = format!("SELECT {}", if free { release(keys) } else { look() });
        Ok(successes(query(conn, ask).await?.text(0, 0)))
    }

    fn commit(&self, outer: &[Key], own: &[Key], scope: Option<Token>) -> String {
        // A key is no value for the variable, so the first lock that is not held fails the `SET`.
        let lost = |key: &Key| {
            format!(
                "IF(NOT IS_USED_LOCK({0}) <=> CONNECTION_ID(), {0}, NULL), ",
                spell(*key)
            )
        };
        let lost: String = outer.iter().chain(own).map(lost).collect();
        // Turning `autocommit` on commits, in one statement fewer.
        let commit = if self.autocommit {
            ", autocommit = 1"
        } else {
            "; COMMIT AND NO CHAIN NO RELEASE"
        };
        self.flavour.block(format!(
            "RELEASE SAVEPOINT fenced_lock_whole; SET SESSION {}_read_only = COALESCE({lost}'OFF'){commit}; DO {}, {}",
            self.flavour.tx(),
            release(own),
            unmark(scope).as_deref().unwrap_or("0")
        ))
    }

    fn spell(&self, key: Key) -> String {
        hex::encode(key.hash)
    }

    async fn stop_abandoned(&self, driver: &Arc<Driver>, scope: Token) {
        // Fails once no connection has the token.
        let kill = format!("KILL CONNECTION IFNULL(IS_USED_LOCK('{scope}'), 0)");
        while driver.query(kill.clone()).await.is_ok() {
            driver.clock.sleep(Duration::from_millis(5)).await;
        }
    }
}
