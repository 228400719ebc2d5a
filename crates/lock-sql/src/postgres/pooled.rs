//! Leases behind a transaction-mode pooler, which may hand a backend on with its session's locks
//! and settings. So nothing here outlasts a transaction, and no statement is prepared.
//!
//! A lease is an open transaction with a lock, on a connection of its own. Its fence is drawn on
//! the primary, since a draw can give a transaction an id, which would hold up vacuum.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use async_trait::async_trait;
use sqlx::{Connection as _, PgConnection};

use super::{
    fences::{self, Known, StepInputs},
    leases::{Shared, step_row},
    sql::{self, IS_READ_ONLY, call, query, tag},
};
use crate::{
    leases::{
        dialect::{Connection, Reply},
        fault::Fault,
        rules::{Answer, Batch, Key},
    },
    rows::Rows,
    scopes::dialect::list,
    server::millis,
    token::Token,
};

pub(super) struct Pooled {
    conn: PgConnection,
    shared: Arc<Shared>,
    primary: bool,
    /// Begins a transaction that ends with its statements.
    settings: String,
    /// The backend and the transaction that hold this connection's lease.
    holder: Option<String>,
}

const HOLDER: &str = "pg_backend_pid() || ' ' || date_part('epoch', now())";

impl Pooled {
    pub(super) async fn new(
        conn: PgConnection,
        shared: Arc<Shared>,
        primary: bool,
    ) -> Result<Self, Fault> {
        let settings = shared.settings(&conn, "LOCAL");
        let mut this = Self {
            settings: format!("SET LOCAL TRANSACTION ISOLATION LEVEL READ COMMITTED; {settings}"),
            conn,
            shared,
            primary,
            holder: None,
        };
        if primary {
            let lift = Known {
                epoch: 0,
                ..this.shared.counter.known()
            };
            if let Answer::Refused(fault) = this.look(&[], true, lift).await? {
                return Err(fault);
            }
        }
        Ok(this)
    }

    /// Says which of `keys` are free, and draws a fence if one is wanted.
    async fn look(&mut self, keys: &[Key], draw: bool, known: Known) -> Result<Answer, Fault> {
        let tries = list(keys, |key| call("pg_try_advisory_xact_lock", *key));
        let inputs = StepInputs {
            won: &format!("ARRAY[{tries}]::bool[]"),
            freed: "'{}'::bool[]",
            wanted: &draw.to_string(),
            epoch: &format!("'{}'::int8", known.epoch),
            last: &format!("{}::int8", known.last),
        };
        let step = fences::step(
            &self.shared.objects,
            self.shared.defaults.durability,
            &inputs,
        );
        match step_row(&mut self.conn, format!("{} {step}", self.settings)).await {
            Ok(row) => {
                let (won, fence) = self.shared.judge(known, row)?;
                Ok(Answer::Done { won, fence })
            }
            Err(error @ sqlx::Error::Database(_)) => self.shared.refusal(error),
            Err(error) => Err(error.into()),
        }
    }

    /// Begins a lease's transaction, runs `wait`, and tries for the lock.
    async fn take(&mut self, key: Key, tag: &str, wait: &str) -> Result<Reply, Fault> {
        let take = format!(
            "{tag} BEGIN; {} SET LOCAL idle_in_transaction_session_timeout = {}; {wait};
             SELECT {HOLDER}, {IS_READ_ONLY}, {},
                 (date_part('epoch', clock_timestamp() - statement_timestamp()) * 1e6)::int8",
            self.settings,
            millis(self.shared.timeout),
            call("pg_try_advisory_xact_lock", key)
        );
        let began = Instant::now();
        let answer = match query(&mut self.conn, take).await {
            Ok(row) if row.is_true(0, 1) => return Err(self.shared.read_only()),
            Ok(row) if row.is_true(0, 2) => {
                self.holder = row.text(0, 0).map(str::to_owned);
                let took = Duration::from_micros(row.int(0, 3)?.try_into().unwrap_or_default());
                return Ok(Reply {
                    took,
                    ..Reply::at_once(vec![true], None)
                });
            }
            Ok(_) => Reply::at_once(vec![false], None).answer,
            Err(error @ sqlx::Error::Database(_)) => self.shared.refusal(error)?,
            Err(error) => return Err(error.into()),
        };
        let took = began.elapsed();
        query(&mut self.conn, "ROLLBACK").await?;
        Ok(Reply { answer, took })
    }

    /// Checks that the lease's transaction, if any, is still the one that is open, and then runs `end`.
    async fn confirm(&mut self, end: &str) -> Result<Reply, Fault> {
        let row = query(
            &mut self.conn,
            format!("SELECT {HOLDER}, {IS_READ_ONLY}; {end}"),
        )
        .await?;
        match &self.holder {
            Some(holder) if row.text(0, 0) != Some(holder) => Err(Fault::moved()),
            _ if row.is_true(0, 1) => Err(self.shared.read_only()),
            _ => Ok(Reply::at_once(Vec::new(), None)),
        }
    }
}

#[async_trait]
impl Connection for Pooled {
    fn is_pooled(&self) -> bool {
        true
    }

    async fn batch(&mut self, batch: &Batch) -> Result<Reply, Fault> {
        if self.primary && (batch.draw || !batch.take.is_empty()) {
            let answer = self
                .look(&batch.take, batch.draw, self.shared.counter.known())
                .await?;
            return Ok(Reply {
                answer,
                took: Duration::ZERO,
            });
        }
        match (batch.take.first(), batch.free.first()) {
            (Some(key), _) => self.take(*key, "", "").await,
            (None, Some(_)) => self
                .confirm("ROLLBACK")
                .await
                .inspect(|_| self.holder = None),
            (None, None) => self.confirm("").await,
        }
    }

    async fn wait(&mut self, key: Key, limit: Duration, token: Token) -> Result<Reply, Fault> {
        self.take(key, &tag(token), &sql::wait(key, limit, true))
            .await
    }

    async fn query(&mut self, sql: &str) -> Result<Rows, Fault> {
        Ok(query(&mut self.conn, format!("{} {sql}", self.settings)).await?)
    }

    async fn close(mut self: Box<Self>) {
        if self.holder.is_none() || query(&mut self.conn, "ROLLBACK").await.is_ok() {
            let _ = self.conn.close().await;
        }
    }
}
