//! A query that is prepared in SQL on the pool's connections. Unlike one that sqlx prepares, it can
//! follow another statement in one round trip, and it costs the server a fifth of the plain text.

use std::sync::Arc;

use futures_util::future::poll_immediate;
use sha2::{Digest, Sha256};
use sqlx::{AssertSqlSafe, Connection, Executor, PgConnection, SqlSafeStr};

use crate::error::has_code;

pub(super) struct Prepared {
    name: String,
    prepare: String,
    /// An empty statement, which a connection has in sqlx's cache once it has been given the query.
    /// sqlx has no other place for what is known of one connection.
    note: Arc<str>,
}

impl Prepared {
    pub(super) fn new(query: &str) -> Self {
        let name = format!("fenced_lock_{:.16}", hex::encode(Sha256::digest(query)));
        Self {
            prepare: format!("PREPARE {name} AS {query};"),
            note: format!("/* {name} */").into(),
            name,
        }
    }

    /// Statements that run the query, to be sent next. `None` on a connection that has prepared
    /// nothing of the application's, since that may be for a reason.
    pub(super) async fn execute(
        &self,
        conn: &mut PgConnection,
        arguments: &[&str],
    ) -> sqlx::Result<Option<String>> {
        let cached = conn.cached_statements_size();
        if cached == 0 {
            return Ok(None);
        }
        let mut note = conn.prepare(AssertSqlSafe(Arc::clone(&self.note)).into_sql_str());
        // A full cache does not grow, and a quick server can answer within one poll.
        let has_waited = match poll_immediate(&mut note).await {
            Some(noted) => noted.map(|_| false),
            None => (&mut note).await.map(|_| true),
        };
        drop(note);
        let is_new = has_waited? || conn.cached_statements_size() != cached;
        let prepare = if is_new { &*self.prepare } else { "" };
        let (name, arguments) = (&self.name, arguments.join(", "));
        Ok(Some(format!("{prepare} EXECUTE {name} ({arguments})")))
    }

    /// Drops the note if `error` says that the server does not have the query after all.
    pub(super) async fn recover(conn: &mut PgConnection, error: &sqlx::Error) -> sqlx::Result<()> {
        if has_code(error, "26000") {
            conn.clear_cached_statements().await?;
        }
        Ok(())
    }
}
