//! Small pieces of SQL that the other modules share. None has an empty string, which MariaDB can
//! be set to read as NULL.

use std::time::Duration;

use futures_util::future::BoxFuture;
use lock_core::Mode;
use sha2::{Digest, Sha256};
use sqlx::{MySql, MySqlConnection};

use crate::{
    error::error_number,
    leases::rules::Key,
    rows::{Rows, Unfinished},
    server::millis,
};

/// As a primary is when it has been demoted; its successor knows nothing of these locks.
pub(super) const IS_READ_ONLY: &str = "CONCAT(@@read_only) NOT IN ('0', 'OFF')";

pub(super) const READ_ONLY: &str = "the server or session is read-only, so it cannot record fences";

/// Raises the counter, which the commit makes durable. The server's clock is its floor, so that
/// lockers in different databases, which share locks but not counters, share an order. A binary log
/// of statements can replay it.
pub(super) const DRAW: &str =
    "UPDATE fenced_lock_state SET fence = LAST_INSERT_ID(GREATEST(fence + 1,
    TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6)))) WHERE id = 1";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Flavour {
    MySql,
    MariaDb,
}

impl Flavour {
    /// How the names of the variables about transactions begin.
    pub(super) fn tx(self) -> &'static str {
        match self {
            Self::MySql => "transaction",
            Self::MariaDb => "tx",
        }
    }

    /// Runs `statements` as one where that is possible, which spares each an answer of its own.
    pub(super) fn block(self, statements: String) -> String {
        match self {
            Self::MySql => statements,
            Self::MariaDb => format!("BEGIN NOT ATOMIC {statements}; END"),
        }
    }
}

pub(super) fn fetch(
    conn: &mut MySqlConnection,
    sql: impl Into<String>,
) -> BoxFuture<'_, Result<Rows, Unfinished>> {
    Rows::fetch::<MySql>(conn, sql.into())
}

pub(super) fn query(
    conn: &mut MySqlConnection,
    sql: impl Into<String>,
) -> BoxFuture<'_, sqlx::Result<Rows>> {
    let rows = fetch(conn, sql);
    Box::pin(async { Ok(rows.await?) })
}

pub(super) fn key(namespace: &str, name: &str, mode: Mode) -> Key {
    let prefix = Sha256::new().chain_update(namespace).chain_update([0]);
    let hash = prefix.chain_update(name).finalize().into();
    Key { hash, mode }
}

/// For [`Server::holders`](crate::leases::dialect::Server::holders).
/// Without the `PROCESS` privilege, the list has only this user's own connections.
pub(super) fn holders(key: Key) -> [String; 2] {
    let held = format!("(SELECT IS_USED_LOCK({}) AS id LIMIT 1) held", spell(key));
    let detailed = format!(
        "SELECT 0, held.id, user, host FROM {held}
             LEFT JOIN information_schema.processlist USING (id) WHERE held.id IS NOT NULL"
    );
    [
        detailed,
        format!("SELECT 0, id FROM {held} WHERE id IS NOT NULL"),
    ]
}

/// A hash, in hex: the servers cut, fold and refuse names in different ways.
pub(super) fn spell(key: Key) -> String {
    format!("'{}'", hex::encode(key.hash))
}

pub(super) fn identifier(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}

/// An expression that makes a call for each key, and gives `:` and then a digit for each: `1` for
/// success, `0` for failure and `2` for NULL.
pub(super) fn digits(keys: &[Key], call: impl Fn(String) -> String) -> String {
    let calls = keys
        .iter()
        .map(|key| format!(", IFNULL({}, 2)", call(spell(*key))));
    format!("CONCAT(':'{})", calls.collect::<String>())
}

pub(super) fn release(keys: &[Key]) -> String {
    digits(keys, |key| format!("RELEASE_LOCK({key})"))
}

/// Reads the result of [`digits`].
pub(super) fn successes(digits: Option<&str>) -> Vec<bool> {
    let digits = digits.unwrap_or_default().bytes().skip(1);
    digits.map(|digit| digit == b'1').collect()
}

/// A query that waits for `key`. It gives 1 for a grant, and otherwise 0, NULL or an error for
/// which [`ended_wait`] is true.
pub(super) fn wait(flavour: Flavour, key: Key, limit: Duration) -> String {
    let (key, millis) = (spell(key), millis(limit));
    match flavour {
        Flavour::MariaDb => {
            format!(
                "SET STATEMENT max_statement_time = 0 FOR SELECT GET_LOCK({key}, {millis} / 1000)"
            )
        }
        // MySQL rounds the wait to seconds, so the statement's own limit ends it.
        Flavour::MySql => {
            format!(
                "SELECT /*+ MAX_EXECUTION_TIME({millis}) */ GET_LOCK({key}, {})",
                seconds(limit)
            )
        }
    }
}

/// An interrupt or a time limit. Either can strike just after the grant.
pub(super) fn ended_wait(error: &sqlx::Error) -> bool {
    matches!(error_number(error), Some(1317 | 3024))
}

pub(super) fn is_deadlock(error: &sqlx::Error) -> bool {
    matches!(error_number(error), Some(1213 | 3058))
}

pub(super) fn seconds(span: Duration) -> u128 {
    millis(span).div_ceil(1000)
}
