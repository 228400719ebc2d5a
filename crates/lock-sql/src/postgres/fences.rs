//! Fences that survive a crash without a flush for each.
//!
//! The sequence gives the order, but a crash can rewind it: a value may rest on another session's
//! WAL record that was never flushed. So no value is handed out above a ceiling that has been
//! committed, and each new link lifts the sequence to that ceiling. A crash closes every link.
//!
//! A lift is a read and a `setval`, which could undo a draw in between. So lifts take the advisory
//! lock `(1717923427, 1)`, and draws share it. Its key space is not that of names.

use lock_core::Fence;
use sqlx::{AssertSqlSafe, Executor, PgConnection, Row};

use crate::server::Fault;

/// Draws per flush. Also how many microseconds a lift can put fences ahead of the clock.
const HEADROOM: i64 = 1000;

/// How many microseconds the sequence may fall behind the clock. So the restore of any older dump
/// is noticed, at the price of one lift a second.
const LARGEST_LAG: i64 = 1_000_000;

pub(super) struct Fences {
    /// The sequence's object id, which a restore changes.
    sequence: i64,
    last: i64,
    ceiling: i64,
}

impl Fences {
    /// Lifts the sequence to the ceiling, to both clocks and to `floor`.
    pub(super) async fn lift(conn: &mut PgConnection, floor: i64) -> Result<Self, Fault> {
        let floor = floor.max(Fence::from_clock().into());
        let lift = format!(
            "SELECT pg_advisory_xact_lock(1717923427, 1);
             SELECT 'public.fenced_lock_fence'::regclass::oid::int8,
                 setval('public.fenced_lock_fence', greatest(nextval('public.fenced_lock_fence'),
                     ceiling, {floor}, (extract(epoch FROM clock_timestamp()) * 1000000)::int8))
             FROM public.fenced_lock_state WHERE id = 1"
        );
        let [sequence, last] = second_row(conn, lift).await?;
        Ok(Self {
            sequence,
            last,
            ceiling: 0,
        })
    }

    /// Returns a durable fence for locks that are held, given the value drawn after taking them.
    pub(super) async fn vouch(
        &mut self,
        conn: &mut PgConnection,
        sequence: i64,
        drawn: i64,
    ) -> Result<Fence, Fault> {
        let recent = drawn > i64::from(Fence::from_clock()) - LARGEST_LAG;
        if recent && sequence == self.sequence && drawn > self.last {
            self.last = drawn;
        } else {
            // A dump may have been restored under this link. A lift's result is a fresh draw too.
            *self = Self::lift(conn, self.last.saturating_add(1)).await?;
        }
        if self.last > self.ceiling {
            let ceiling = self.last.saturating_add(HEADROOM);
            let raise = format!(
                "SELECT set_config('synchronous_commit', 'on', true);
                 UPDATE public.fenced_lock_state SET ceiling = greatest(ceiling, {ceiling})
                 WHERE id = 1 RETURNING ceiling"
            );
            [self.ceiling] = second_row(conn, raise).await?;
        }
        Fence::try_from(self.last).map_err(Fault::broken)
    }
}

/// Runs two statements as one transaction, which no stalled client can hold open.
async fn second_row<const N: usize>(
    conn: &mut PgConnection,
    sql: String,
) -> Result<[i64; N], Fault> {
    let rows = conn.fetch_all(AssertSqlSafe(sql)).await?;
    let row = rows
        .get(1)
        .ok_or_else(|| Fault::broken("the table fenced_lock_state has lost its row"))?;
    let mut values = [0; N];
    for (column, value) in values.iter_mut().enumerate() {
        *value = row.try_get(column)?;
    }
    Ok(values)
}
