//! Leases as session locks, on a connection straight to the server.

use std::{
    sync::{
        Arc, LazyLock,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use async_trait::async_trait;
use lock_core::Fence;
use sqlx::{AssertSqlSafe, Connection as _, Executor, PgConnection, query_as};

use super::{
    fences::{self, Counter, Draw, Known, StepInputs},
    objects::{Objects, RIVAL},
    setup::Defaults,
    sql::{self, CLIENT_CHECK, IS_READ_ONLY, READ_ONLY, bigint, query, tag},
};
use crate::{
    error::has_code,
    leases::{
        dialect::{Connection, Reply},
        fault::Fault,
        rules::{Answer, Batch, Key},
    },
    rows::Rows,
    server::millis,
    token::Token,
};

/// What all of a locker's connections and scopes share.
pub(super) struct Shared {
    pub(super) database: String,
    pub(super) application_name: String,
    pub(super) objects: Objects,
    pub(super) defaults: Defaults,
    pub(super) timeout: Duration,
    pub(super) counter: Counter,
    /// It never goes back to false: what is safe behind a pooler is safe without one.
    pub(super) is_pooled: AtomicBool,
}

/// The row of [`fences::step`].
pub(super) type StepRow = (
    i32,
    Vec<bool>,
    Vec<bool>,
    Option<i64>,
    i64,
    i64,
    i64,
    bool,
    i64,
);

impl Shared {
    pub(super) fn is_pooled(&self) -> bool {
        self.is_pooled.load(SeqCst)
    }

    /// The settings of a connection of the locker's own, for the `extent` `SESSION` or `LOCAL`.
    pub(super) fn settings(&self, conn: &PgConnection, extent: &str) -> String {
        // Only the ceiling has to be durable, and a stuck statement must not outlast the deadline.
        let lock_wait = millis(Duration::from_secs(1).min(self.timeout / 4));
        let mut settings = format!(
            "SET {extent} statement_timeout = 0; SET {extent} lock_timeout = {lock_wait};
             SET {extent} synchronous_commit = off; SET {extent} client_min_messages = error;
             SET {extent} jit = off; SET {extent} application_name = {}; {}",
            sql::literal(&self.application_name),
            sql::no_transaction_timeout(conn, extent)
        );
        if self.defaults.can_check_client {
            // Seldom, since a waiter is interrupted unless its process has died.
            let interval = millis(CLIENT_CHECK * 10);
            settings += &format!("SET {extent} client_connection_check_interval = {interval};");
        }
        settings
    }

    pub(super) fn read_only(&self) -> Fault {
        Fault::not_primary(&self.database, READ_ONLY)
    }

    /// The outcome of a step that was sent when `known` was.
    pub(super) fn judge(
        &self,
        known: Known,
        row: StepRow,
    ) -> Result<(Vec<bool>, Option<Fence>), Fault> {
        let (_, won, freed, value, ceiling, epoch, server_run, has_rival, _) = row;
        if freed.contains(&false) {
            return Err(Fault::lost_lock());
        }
        if has_rival {
            return Err(Fault::unfit(&self.database, RIVAL));
        }
        let Some(value) = value else {
            return Ok((won, None));
        };
        match self.counter.accept_step(
            known,
            &Draw {
                value,
                ceiling,
                epoch,
            },
            server_run,
        ) {
            Some(fence) => Ok((won, Some(fence))),
            None => Err(Fault::broken(
                "the fenced_lock objects were changed or emptied under a draw",
            )),
        }
    }

    /// The answer to a step that the server has refused, once its locks have been undone.
    pub(super) fn refusal(&self, error: sqlx::Error) -> Result<Answer, Fault> {
        // A lock timeout, a deadlock or a stray cancel.
        let is_passing = ["55P03", "40P01", "57014"]
            .iter()
            .any(|code| has_code(&error, code));
        match error {
            _ if has_code(&error, "25006") => Err(self.read_only()),
            _ if is_passing => Ok(Answer::Delayed(error.into())),
            _ => Ok(Answer::Refused(error.into())),
        }
    }
}

pub(super) struct Direct {
    conn: PgConnection,
    shared: Arc<Shared>,
    pid: i32,
    /// For batches without a shared lock, and with.
    steps: [Arc<str>; 2],
    quick_steps: [Arc<str>; 2],
    quick_until: Instant,
}

/// How long after a whole step the sequence is unlikely to need another.
const QUICK_SPAN: Duration = Duration::from_millis(200);

/// Frees the keys `$2`, of which those in `$6` are shared.
const FREE: &str = "ARRAY(SELECT CASE WHEN k = ANY($6) THEN pg_advisory_unlock_shared(k)
    ELSE pg_advisory_unlock(k) END FROM unnest($2) k)";

/// The keys that somebody is queued for.
const WANTED: &str = "SELECT classid::int8 << 32 | objid::int8 FROM pg_locks
    WHERE locktype = 'advisory' AND objsubid = 1 AND NOT granted
        AND database = (SELECT oid FROM pg_database WHERE datname = current_database())";

fn bigints<'a>(keys: impl IntoIterator<Item = &'a Key>) -> Vec<i64> {
    keys.into_iter().copied().map(bigint).collect()
}

impl Direct {
    pub(super) async fn new(
        mut conn: PgConnection,
        shared: Arc<Shared>,
        primary: bool,
    ) -> Result<Self, Fault> {
        // Readers join on another connection only if they were waiting when it won.
        let may_join = if primary {
            &format!("k NOT IN ({WANTED})")
        } else {
            "true"
        };
        let mixed = format!(
            "ARRAY(SELECT CASE WHEN k = ANY($7) THEN {may_join} WHEN k = ANY($6)
                 THEN pg_try_advisory_lock_shared(k) ELSE pg_try_advisory_lock(k) END FROM unnest($1) k)"
        );
        let exclusive = (
            "ARRAY(SELECT pg_try_advisory_lock(k) FROM unnest($1) k)",
            "ARRAY(SELECT pg_advisory_unlock(k) FROM unnest($2) k)",
        );
        let inputs = [exclusive, (&mixed, FREE)].map(|(won, freed)| {
            let (wanted, epoch, last) = ("$3 OR true = ANY(won)", "$4", "$5");
            StepInputs {
                won,
                freed,
                wanted,
                epoch,
                last,
            }
        });
        let (objects, durability) = (&shared.objects, shared.defaults.durability);
        let steps = inputs
            .each_ref()
            .map(|inputs| fences::step(objects, durability, inputs));
        let quick_steps = inputs.map(|inputs| fences::quick_step(objects, &inputs).into());
        // Prepared in SQL as well, so that they can follow a wait in the same round trip.
        let types = "(int8[], int8[], bool, int8, int8, int8[], int8[])";
        let set_up = format!(
            "{} SET idle_session_timeout = {}; SET default_transaction_isolation = 'read committed';
             SET plan_cache_mode = force_generic_plan;
             PREPARE fenced_lock_0 {types} AS {}; PREPARE fenced_lock_1 {types} AS {};
             SELECT pg_backend_pid()",
            shared.settings(&conn, "SESSION"),
            millis(shared.timeout),
            steps[0],
            steps[1],
        );
        let pid = query(&mut conn, set_up).await?.int(0, 0)? as i32;
        let steps = steps.map(Arc::from);
        let mut this = Self {
            conn,
            shared,
            pid,
            steps,
            quick_steps,
            quick_until: Instant::now(),
        };
        // These also have the statements planned before a caller waits for them.
        this.unlock(&[]).await?;
        if primary {
            let lift = Known {
                epoch: 0,
                ..this.shared.counter.known()
            };
            let row = this
                .step(
                    &Batch {
                        draw: true,
                        ..Batch::default()
                    },
                    lift,
                )
                .await?;
            this.shared.judge(lift, row)?;
        } else {
            query(
                &mut this.conn,
                "EXECUTE fenced_lock_0 ('{}', '{}', false, 0, 0, '{}', '{}')",
            )
            .await?;
        }
        Ok(this)
    }

    fn is_at(&self, pid: i32) -> bool {
        self.pid == pid
    }

    async fn step(&mut self, batch: &Batch, known: Known) -> sqlx::Result<StepRow> {
        let now = Instant::now();
        // A draw that is asked for is there to lift the sequence or raise the ceiling.
        let is_quick = !batch.draw && now < self.quick_until;
        let mut row = self.send(batch, known, is_quick).await?;
        let (pid, won, _, value, ceiling, epoch, ..) = &row;
        let (ceiling, epoch) = (*ceiling, *epoch);
        match value.map(|value| Draw {
            value,
            ceiling,
            epoch,
        }) {
            Some(_) if !is_quick => self.quick_until = now + QUICK_SPAN,
            Some(draw) if !draw.is_near_ceiling() => {}
            Some(draw) if draw.value <= ceiling => self.quick_until = now,
            _ if is_quick && self.is_at(*pid) && won.contains(&true) => {
                self.quick_until = now;
                let draw = Batch {
                    draw: true,
                    ..Batch::default()
                };
                let (_, won, freed, ..) = row;
                row = self.send(&draw, known, false).await?;
                (row.1, row.2) = (won, freed);
            }
            _ => {}
        }
        Ok(row)
    }

    async fn send(&mut self, batch: &Batch, known: Known, is_quick: bool) -> sqlx::Result<StepRow> {
        let shared = bigints(
            batch
                .take
                .iter()
                .chain(&batch.free)
                .filter(|key| key.is_shared()),
        );
        let steps = if is_quick {
            &self.quick_steps
        } else {
            &self.steps
        };
        let sql = Arc::clone(&steps[usize::from(!shared.is_empty())]);
        let step = query_as(AssertSqlSafe(sql))
            .bind(bigints(&batch.take))
            .bind(bigints(&batch.free));
        let mut step = step.bind(batch.draw).bind(known.epoch).bind(known.last);
        if !shared.is_empty() {
            step = step.bind(shared).bind(bigints(&batch.joined));
        }
        step.fetch_one(&mut self.conn).await
    }

    /// Needs none of our objects, so that releases and heartbeats go on whatever happens to those.
    async fn unlock(&mut self, keys: &[Key]) -> Result<Vec<bool>, Fault> {
        static UNLOCK: LazyLock<String> = LazyLock::new(|| {
            format!(
                "SELECT pg_backend_pid(), {IS_READ_ONLY}, {}",
                FREE.replace("$6", "$1")
            )
        });

        let shared = bigints(keys.iter().filter(|key| key.is_shared()));
        let unlock = query_as(UNLOCK.as_str()).bind(shared).bind(bigints(keys));
        match unlock.fetch_one(&mut self.conn).await? {
            (pid, _, _) if !self.is_at(pid) => Err(Fault::moved()),
            (_, true, _) => Err(self.shared.read_only()),
            (_, false, freed) => Ok(freed),
        }
    }

    async fn conclude(
        &mut self,
        began: Instant,
        known: Known,
        step: sqlx::Result<StepRow>,
        touched: impl Iterator<Item = &Key>,
    ) -> Result<Reply, Fault> {
        match step {
            Ok((pid, ..)) if !self.is_at(pid) => Err(Fault::moved()),
            Ok(row) => {
                let took = Duration::from_micros(row.8.try_into().unwrap_or_default());
                let (won, fence) = self.shared.judge(known, row)?;
                let answer = Answer::Done { won, fence };
                Ok(Reply { answer, took })
            }
            // A statement that fails keeps what it had locked, and may not have freed the rest.
            Err(error @ sqlx::Error::Database(_)) => {
                let took = began.elapsed();
                if let Err(fault) = self.unlock(&touched.copied().collect::<Vec<_>>()).await {
                    // The first error is the one that says why the connection has ended.
                    return Err(if let Fault::Unfit(_) = fault {
                        fault
                    } else {
                        error.into()
                    });
                }
                let answer = self.shared.refusal(error)?;
                Ok(Reply { answer, took })
            }
            Err(error) => Err(error.into()),
        }
    }
}

#[async_trait]
impl Connection for Direct {
    fn is_pooled(&self) -> bool {
        false
    }

    async fn batch(&mut self, batch: &Batch) -> Result<Reply, Fault> {
        if batch.take.is_empty() && !batch.draw {
            return match self.unlock(&batch.free).await?.contains(&false) {
                true => Err(Fault::lost_lock()),
                false => Ok(Reply::at_once(Vec::new(), None)),
            };
        }
        let (began, known) = (Instant::now(), self.shared.counter.known());
        let step = self.step(batch, known).await;
        let locked = batch.take.iter().filter(|key| !batch.joined.contains(key));
        self.conclude(began, known, step, locked.chain(&batch.free))
            .await
    }

    async fn wait(&mut self, key: Key, limit: Duration, token: Token) -> Result<Reply, Fault> {
        let (began, known) = (Instant::now(), self.shared.counter.known());
        let keys = format!("'{{{}}}'", bigint(key));
        let wait = format!(
            "{} {}; EXECUTE fenced_lock_{} ({keys}, '{{}}', false, {}, {}, {keys}, '{{}}')",
            tag(token),
            sql::wait(key, limit, true),
            u8::from(key.is_shared()),
            known.epoch,
            known.last,
        );
        let step = step_row(&mut self.conn, wait).await;
        self.conclude(began, known, step, [&key].into_iter()).await
    }

    async fn query(&mut self, sql: &str) -> Result<Rows, Fault> {
        Ok(query(&mut self.conn, sql).await?)
    }

    async fn close(mut self: Box<Self>) {
        if query(&mut self.conn, "SELECT pg_advisory_unlock_all()")
            .await
            .is_ok()
        {
            let _ = self.conn.close().await;
        }
    }
}

/// Runs statements that end in a step.
pub(super) async fn step_row(conn: &mut PgConnection, sql: String) -> sqlx::Result<StepRow> {
    let row = conn.fetch_all(AssertSqlSafe(sql)).await?.pop();
    sqlx::FromRow::from_row(&row.ok_or(sqlx::Error::RowNotFound)?)
}
