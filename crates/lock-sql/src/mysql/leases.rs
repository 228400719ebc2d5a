//! Leases, on a connection of the locker's own.

use std::time::{Duration, Instant};

use async_trait::async_trait;
use lock_core::Fence;
use sqlx::{Connection as _, MySqlConnection};
use tokio::time::sleep;

use super::sql::{
    self, DRAW, Flavour, IS_READ_ONLY, READ_ONLY, digits, fetch, query, release, spell, successes,
};
use crate::{
    error::error_number,
    leases::{
        dialect::{Connection, Reply},
        fault::Fault,
        rules::{Answer, Batch, Key},
    },
    rows::{Rows, Unfinished},
    token::Token,
};

/// Between draws at a table that is locked. MariaDB refuses those at once.
const DELAY: Duration = Duration::from_millis(50);

pub(super) struct Own {
    pub(super) conn: MySqlConnection,
    pub(super) flavour: Flavour,
    pub(super) database: String,
    pub(super) id: i64,
}

impl Own {
    /// Checks the first two columns of `row`.
    fn check_status(&self, rows: &Rows, row: usize) -> Result<(), Fault> {
        if rows.int(row, 0)? != self.id {
            return Err(Fault::moved());
        }
        match rows.is_true(row, 1) {
            true => Err(Fault::not_primary(&self.database, READ_ONLY)),
            false => Ok(()),
        }
    }

    /// The answer to a job whose draw the server has refused, once its locks have been undone.
    fn refusal(&self, error: sqlx::Error) -> Result<Answer, Fault> {
        match error_number(&error) {
            Some(1290 | 1792 | 1836) => Err(Fault::not_primary(&self.database, READ_ONLY)),
            // A lock timeout, a deadlock, a backup's lock or a stray interrupt.
            Some(1205 | 1213 | 1223 | 1317 | 3058) => Ok(Answer::Delayed(error.into())),
            Some(_) => Ok(Answer::Refused(error.into())),
            None => Err(error.into()),
        }
    }
}

/// Reads `ROW_COUNT()` and `LAST_INSERT_ID()` after a draw, from `column` on.
fn fence(rows: &Rows, row: usize, column: usize) -> Result<Fence, Fault> {
    let fence = Fence::try_from(rows.int(row, column + 1)?)
        .ok()
        .filter(|_| rows.is_true(row, column));
    fence.ok_or_else(|| Fault::broken("the table fenced_lock_state has lost its row"))
}

#[async_trait]
impl Connection for Own {
    fn is_pooled(&self) -> bool {
        false
    }

    async fn batch(&mut self, batch: &Batch) -> Result<Reply, Fault> {
        let (status, freed) = (
            format!("SELECT CONNECTION_ID(), {IS_READ_ONLY}"),
            release(&batch.free),
        );
        let only_frees = batch.take.is_empty() && !batch.draw;
        let sql = if only_frees {
            // Releases and heartbeats need none of our tables, and so go on whatever happens to those.
            format!("{status}, {freed}")
        } else if batch.take.is_empty() && batch.free.is_empty() {
            format!("{DRAW}; {status}, NULL, NULL, ROW_COUNT(), LAST_INSERT_ID()")
        } else {
            format!(
                "SET @freed = {freed}, @tried = {}; {DRAW} AND ({} OR INSTR(@tried, '1'));
                 {status}, @freed, @tried, ROW_COUNT(), LAST_INSERT_ID()",
                digits(&batch.take, |key| format!("GET_LOCK({key}, 0)")),
                batch.draw
            )
        };
        let began = Instant::now();
        let answer = match query(&mut self.conn, sql).await {
            Ok(rows) => {
                self.check_status(&rows, 0)?;
                if successes(rows.text(0, 2)).contains(&false) {
                    return Err(Fault::lost_lock());
                }
                // NULL is an interrupted try, which says nothing of the lock.
                if !rows.text(0, 3).is_some_and(|tried| tried.contains('2')) {
                    let won = successes(rows.text(0, 3));
                    let fence = (batch.draw || won.contains(&true)).then(|| fence(&rows, 0, 4));
                    return Ok(Reply::at_once(won, fence.transpose()?));
                }
                Answer::Delayed(Fault::broken("GET_LOCK was interrupted"))
            }
            Err(error) if only_frees => return Err(error.into()),
            Err(error) => self.refusal(error)?,
        };
        if matches!(answer, Answer::Delayed(_)) {
            sleep(DELAY).await;
        }
        // A statement that fails keeps what it had locked, and may not have freed the rest.
        let (took, undo) = (began.elapsed(), release(&batch.take));
        let rows = query(&mut self.conn, format!("{status}, {undo}, {freed}")).await?;
        self.check_status(&rows, 0)?;
        Ok(Reply { answer, took })
    }

    async fn wait(&mut self, key: Key, limit: Duration, token: Token) -> Result<Reply, Fault> {
        let wait = format!(
            "SET @began = UTC_TIMESTAMP(6), @marked = GET_LOCK('{token}', 0); {};
             SET @won = IS_USED_LOCK({}) <=> CONNECTION_ID(), @marked = RELEASE_LOCK('{token}');
             SELECT CONNECTION_ID(), {IS_READ_ONLY}, @won, TIMESTAMPDIFF(MICROSECOND, @began, UTC_TIMESTAMP(6));
             {DRAW} AND @won; SELECT ROW_COUNT(), LAST_INSERT_ID()",
            sql::wait(self.flavour, key, limit),
            spell(key),
        );
        let (began, fetched) = (Instant::now(), fetch(&mut self.conn, wait).await);
        let (rows, is_drawn) = match fetched {
            Ok(rows) => (rows, true),
            // The caller can draw once the table is free, and keeps its turn meanwhile.
            Err(Unfinished {
                rows,
                error: sqlx::Error::Database(_),
            }) if rows.len() > 1 => (rows, false),
            Err(Unfinished { error, .. }) => {
                let answer = match sql::ended_wait(&error) {
                    true => Reply::at_once(vec![false], None).answer,
                    false => self.refusal(error)?,
                };
                let (took, undo) = (began.elapsed(), release(&[key]));
                query(
                    &mut self.conn,
                    format!("DO {undo}, RELEASE_LOCK('{token}')"),
                )
                .await?;
                return Ok(Reply { answer, took });
            }
        };
        self.check_status(&rows, 1)?;
        let won = rows.is_true(1, 2);
        let fence = (won && is_drawn).then(|| fence(&rows, 2, 0)).transpose()?;
        let took = Duration::from_micros(rows.int(1, 3)?.try_into().unwrap_or_default());
        Ok(Reply {
            took,
            ..Reply::at_once(vec![won], fence)
        })
    }

    async fn query(&mut self, sql: &str) -> Result<Rows, Fault> {
        let rows = query(&mut self.conn, sql).await;
        if let Err(sqlx::Error::Database(_)) = rows {
            query(&mut self.conn, "ROLLBACK")
                .await
                .map_err(Fault::broken)?;
        }
        Ok(rows?)
    }

    async fn close(mut self: Box<Self>) {
        if query(&mut self.conn, "DO RELEASE_ALL_LOCKS()")
            .await
            .is_ok()
        {
            let _ = self.conn.close().await;
        }
    }
}
