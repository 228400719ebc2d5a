//! Fences that survive a crash without a flush for each.
//!
//! The sequence gives the order, but a crash can rewind it: a value may rest on another session's
//! WAL record that was never flushed. So no value is handed out above a ceiling that has been
//! committed, and none is trusted until this locker has lifted the sequence to that ceiling in the
//! current *epoch*, which every start, recovery or restore of the server changes.
//!
//! A lift is a read and a `setval`, which could undo a draw in between. So lifts take the advisory
//! lock `(1717923427, 1)`, and draws share it. Its key space is not that of names.
//!
//! The sequence is also kept within a second of the server's clock, so that the restore of any
//! older dump is noticed.

use std::sync::Mutex;

use lock_core::Fence;

use super::objects::Objects;
use crate::sync::lock;

/// Draws per flush. Also how many microseconds a lift can put fences ahead of the clock.
const HEADROOM: i64 = 1000;
const LARGEST_LAG: i64 = 1_000_000;

/// Identifies one run of a server. The position of the last recovery changes when a backend's
/// crash restarts the others, which the time of the start does not.
pub(super) const SERVER_RUN: &str = "((date_part('epoch', pg_postmaster_start_time()) * 1e6)::int8
    # coalesce(pg_last_wal_replay_lsn() - '0/0', 0)::int8)";

const CLOCK: &str = "(date_part('epoch', clock_timestamp()) * 1e6)::int8";

/// What a locker has learnt from its draws.
#[derive(Default)]
pub(super) struct Counter(Mutex<Known>);

/// A draw is judged by what was known before it was sent.
#[derive(Clone, Copy, Default)]
pub(super) struct Known {
    pub(super) epoch: i64,
    pub(super) server_run: i64,
    pub(super) last: i64,
}

/// A value of the sequence, and the facts that came with it.
pub(super) struct Draw {
    pub(super) value: i64,
    pub(super) ceiling: i64,
    pub(super) epoch: i64,
}

impl Counter {
    pub(super) fn known(&self) -> Known {
        *lock(&self.0)
    }

    /// The fence of a [`step`], which has lifted the sequence if that was needed.
    pub(super) fn accept_step(&self, before: Known, draw: &Draw, server_run: i64) -> Option<Fence> {
        let fence = self.accept(
            Known {
                epoch: draw.epoch,
                ..before
            },
            draw,
        )?;
        let mut known = lock(&self.0);
        (known.epoch, known.server_run) = (draw.epoch, server_run);
        Some(fence)
    }

    /// The fence of a [`draw`], if it can be trusted.
    pub(super) fn accept(&self, before: Known, draw: &Draw) -> Option<Fence> {
        let is_sound =
            draw.epoch == before.epoch && before.last < draw.value && draw.value <= draw.ceiling;
        let fence = Fence::try_from(draw.value).ok().filter(|_| is_sound)?;
        let mut known = lock(&self.0);
        known.last = known.last.max(draw.value);
        Some(fence)
    }
}

impl Draw {
    pub(super) fn lags(&self, clock: i64) -> bool {
        self.value < clock.saturating_sub(LARGEST_LAG)
    }

    pub(super) fn is_near_ceiling(&self) -> bool {
        self.ceiling.saturating_sub(self.value) < HEADROOM / 4
    }
}

fn epoch(objects: &Objects) -> String {
    format!("({SERVER_RUN} # ({}::oid::int8 << 24))", objects.sequence)
}

fn next_value(objects: &Objects) -> String {
    format!(
        "CASE WHEN pg_advisory_xact_lock_shared(1717923427, 1) IS NOT NULL THEN nextval({}) END",
        objects.sequence
    )
}

/// A scope's draw, which gives a value if one is `wanted`, the ceiling, the epoch, the clock, and
/// whether the record `id` exists. It keeps lifts waiting until its transaction or savepoint ends.
/// An older snapshot could show an old ceiling.
pub(super) fn draw(objects: &Objects, id: &str, wanted: &str) -> String {
    let (next, epoch) = (next_value(objects), epoch(objects));
    let Objects {
        state, resource, ..
    } = objects;
    format!(
        "SELECT CASE WHEN current_setting('transaction_isolation') = 'read committed'
                 AND NOT current_setting('transaction_read_only')::bool AND {wanted} THEN {next} END,
             ceiling, {epoch}, {CLOCK}, EXISTS (SELECT FROM {resource} WHERE id = {id})
         FROM {state} WHERE id = 1"
    )
}

/// The inputs of a [`step`], as SQL.
pub(super) struct StepInputs<'a> {
    /// An array that tries locks.
    pub(super) won: &'a str,
    /// An array that frees locks.
    pub(super) freed: &'a str,
    /// Whether to draw. It may refer to `won`.
    pub(super) wanted: &'a str,
    pub(super) epoch: &'a str,
    pub(super) last: &'a str,
}

impl StepInputs<'_> {
    fn tried(&self, objects: &Objects) -> String {
        format!(
            "SELECT {} AS won, {} AS freed, {} AS epoch, {CLOCK} AS clock,
                 (SELECT ceiling FROM {} WHERE id = 1) AS ceiling",
            self.won,
            self.freed,
            epoch(objects),
            objects.state
        )
    }

    /// Whether the sequence can be drawn from as it is.
    fn needs_no_lift(&self, objects: &Objects, lag: i64) -> String {
        format!(
            "epoch = {} AND pg_sequence_last_value({}) >= greatest({}, clock - {lag})",
            self.epoch, objects.sequence, self.last
        )
    }
}

fn step_row(objects: &Objects, value: &str, ceiling: &str) -> String {
    format!(
        "SELECT pg_backend_pid(), won, freed, {value}, coalesce({ceiling}, 0), epoch, {SERVER_RUN}, {},
             (date_part('epoch', clock_timestamp() - statement_timestamp()) * 1e6)::int8",
        objects.has_rival
    )
}

/// One statement that tries and frees locks, then draws a fence, lifting the sequence and
/// committing a higher ceiling at the level `durability` if need be. It must commit at once.
pub(super) fn step(objects: &Objects, durability: &str, inputs: &StepInputs<'_>) -> String {
    let (wanted, known, last) = (inputs.wanted, inputs.epoch, inputs.last);
    let (sequence, state) = (&objects.sequence, &objects.state);
    let (tried, next, low) = (inputs.tried(objects), next_value(objects), HEADROOM / 2);
    let needs_no_lift = inputs.needs_no_lift(objects, LARGEST_LAG / 2);
    let row = step_row(objects, "value", "(SELECT ceiling FROM raised), ceiling");
    format!(
        "WITH tried AS MATERIALIZED ({tried}), drawn AS MATERIALIZED (
             SELECT *, CASE WHEN NOT ({wanted}) THEN NULL WHEN {needs_no_lift} THEN {next}
                 WHEN pg_advisory_xact_lock(1717923427, 1) IS NOT NULL
                 THEN setval({sequence}, greatest(nextval({sequence}), {last} + 1, clock,
                     CASE WHEN epoch <> {known} THEN ceiling + 1 END)) END AS value
             FROM tried
         ), raised AS (
             UPDATE {state} s SET ceiling = greatest(s.ceiling, value + {HEADROOM}) FROM drawn
             WHERE s.id = 1 AND value + {low} > drawn.ceiling
             RETURNING s.ceiling, set_config('synchronous_commit', '{durability}', true)
         )
         {row} FROM drawn"
    )
}

/// A cheaper [`step`], for when one has just drawn. It neither lifts nor raises, so its value can be
/// missing or above the ceiling.
pub(super) fn quick_step(objects: &Objects, inputs: &StepInputs<'_>) -> String {
    let value = format!(
        "CASE WHEN ({}) AND {} THEN {} END",
        inputs.wanted,
        inputs.needs_no_lift(objects, LARGEST_LAG),
        next_value(objects)
    );
    let (row, tried) = (step_row(objects, &value, "ceiling"), inputs.tried(objects));
    format!("{row} FROM ({tried} OFFSET 0) tried")
}
