//! Small pieces of SQL that the other modules share.

use std::time::Duration;

use futures_util::future::BoxFuture;
use lock_core::Mode;
use sha2::{Digest, Sha256};
use sqlx::{PgConnection, Postgres, postgres::PgAdvisoryLock};

use crate::{
    leases::rules::Key,
    rows::{Rows, Unfinished},
    server::millis,
    token::Token,
};

/// Whether the server takes no writes, whatever the transaction has chosen.
pub(super) const IS_READ_ONLY: &str =
    "(pg_is_in_recovery() OR current_setting('default_transaction_read_only')::bool)";

pub(super) const READ_ONLY: &str =
    "the server is a standby or read-only, so it cannot record fences or exclude a primary's locks";

/// How often a backend that is busy or waiting looks whether its client has closed.
pub(super) const CLIENT_CHECK: Duration = Duration::from_millis(50);

pub(super) fn fetch(
    conn: &mut PgConnection,
    sql: impl Into<String>,
) -> BoxFuture<'_, Result<Rows, Unfinished>> {
    Rows::fetch::<Postgres>(conn, sql.into())
}

pub(super) fn query(
    conn: &mut PgConnection,
    sql: impl Into<String>,
) -> BoxFuture<'_, sqlx::Result<Rows>> {
    let rows = fetch(conn, sql);
    Box::pin(async { Ok(rows.await?) })
}

pub(super) fn key(namespace: &str, name: &str, mode: Mode) -> Key {
    let mut hash = [0; 32];
    if namespace.is_empty() {
        // A lock made from a string always has a `bigint` key.
        let bigint = PgAdvisoryLock::new(name).key().as_bigint();
        hash[..8].copy_from_slice(&bigint.unwrap_or_default().to_le_bytes());
    } else {
        let prefix = Sha256::new().chain_update(namespace).chain_update([0]);
        hash[..8].copy_from_slice(&prefix.chain_update(name).finalize()[..8]);
    }
    Key { hash, mode }
}

pub(super) fn bigint(key: Key) -> i64 {
    let [a, b, c, d, e, f, g, h, ..] = key.hash;
    i64::from_le_bytes([a, b, c, d, e, f, g, h])
}

/// Quoted, or the lowest key would be read as a `numeric`.
pub(super) fn spell(key: Key) -> String {
    format!("'{}'::int8", bigint(key))
}

/// A call of an advisory lock function, such as `pg_advisory_unlock`, on `key` in its mode.
pub(super) fn call(function: &str, key: Key) -> String {
    let mode = if key.is_shared() { "_shared" } else { "" };
    format!("{function}{mode}({})", spell(key))
}

pub(super) fn identifier(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// Means the same whatever `standard_conforming_strings` is.
pub(super) fn literal(text: &str) -> String {
    format!("E'{}'", text.replace('\\', "\\\\").replace('\'', "''"))
}

/// Begins a statement, by which `pg_stat_activity` then knows it.
pub(super) fn tag(token: Token) -> String {
    format!("/* {token} */")
}

/// Waits for `key`, as a lock of the transaction, so that a rollback settles a timeout or a cancel
/// that races the grant. Those are errors, unless it is `quiet`: then a try must tell the outcome.
pub(super) fn wait(key: Key, limit: Duration, quiet: bool) -> String {
    let (lock, limit) = (call("pg_advisory_xact_lock", key), millis(limit));
    let wait = match quiet {
        false => format!("SELECT WHERE {lock} IS NULL"),
        true => format!(
            "DO $$ BEGIN PERFORM {lock};
             EXCEPTION WHEN lock_not_available OR query_canceled THEN NULL; END $$"
        ),
    };
    format!("SET LOCAL statement_timeout = 0; SET LOCAL lock_timeout = {limit}; {wait}")
}

/// Lifts PostgreSQL 17's limit on the length of the transaction.
pub(super) fn no_transaction_timeout(conn: &PgConnection, extent: &str) -> String {
    match conn.server_version_num() >= Some(170_000) {
        true => format!("SET {extent} transaction_timeout = 0;"),
        false => String::new(),
    }
}
