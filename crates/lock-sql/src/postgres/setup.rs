//! Whether a PostgreSQL server can keep the contract, and how it is reached.

use sqlx::{Connection, PgConnection, PgPool};
use tokio::time::timeout;

use super::{
    objects::{self, Objects, Problem},
    sql::{CLIENT_CHECK, identifier, literal, query},
};
use crate::{
    error::has_code,
    leases::{connect::open_bare, fault::Fault},
    options::{Options, PATIENCE},
    server::millis,
};

/// What holds for every connection of a pool, as a fresh one shows it.
pub(super) struct Defaults {
    pub(super) serializable: bool,
    /// The `synchronous_commit` at which a ceiling is as durable as the role wants its commits.
    pub(super) durability: &'static str,
    /// Whether the server's platform lets a busy backend notice that its client has closed.
    pub(super) can_check_client: bool,
    /// The settings that the pool's `after_connect` has made, and their values in SQL.
    session: Vec<(String, String)>,
}

impl Defaults {
    pub(super) async fn read(conn: &mut PgConnection) -> sqlx::Result<Self> {
        let settings = "SELECT current_setting('default_transaction_isolation') = 'serializable',
                current_setting('synchronous_commit') IN ('off', 'local');
            SELECT name, setting FROM pg_settings WHERE source = 'session'";
        let rows = query(conn, settings).await?;
        let setting = |row| Some((rows.text(row, 0)?.to_owned(), literal(rows.text(row, 1)?)));
        let check = format!(
            "SET LOCAL client_connection_check_interval = {}; SELECT",
            millis(CLIENT_CHECK)
        );
        Ok(Self {
            serializable: rows.is_true(0, 0),
            durability: if rows.is_true(0, 1) { "local" } else { "on" },
            session: (1..rows.len()).filter_map(setting).collect(),
            can_check_client: query(conn, check).await.is_ok(),
        })
    }

    /// A statement that gives `setting` the value that the pool's connections have.
    pub(super) fn restore(&self, setting: &str) -> String {
        match self.session.iter().find(|(name, _)| name == setting) {
            Some((_, value)) => format!("SET {} = {value};", identifier(setting)),
            None => format!("RESET {setting};"),
        }
    }
}

/// Refuses a server that cannot keep the contract, and prepares the objects on one that can.
/// Returns the name of the database too.
pub(super) async fn check(
    conn: &mut PgConnection,
    options: &Options,
) -> Result<(String, Objects), Fault> {
    let identity = query(conn, "SELECT current_database(), version()").await?;
    let database = identity.text(0, 0).unwrap_or_default();
    let unfit = |why: String| Err(Fault::unfit(database, why));
    if let Some(why) = imitation(identity.text(0, 1).unwrap_or_default()) {
        return unfit(why.to_owned());
    }
    let server = "SELECT pg_is_in_recovery(), current_setting('transaction_read_only')::bool,
        current_setting('server_version_num')::int < 140000";
    let server = query(conn, server).await?;
    if server.is_true(0, 2) {
        return unfit("PostgreSQL before 14 cannot end the locks of a silent client".to_owned());
    } else if server.is_true(0, 0) {
        let why = "the server is a standby, whose locks do not exclude the primary's";
        return Err(Fault::not_primary(database, why));
    } else if server.is_true(0, 1) {
        let why = "the server or session is read-only, so it cannot record fences";
        return Err(Fault::not_primary(database, why));
    }
    match objects::prepare(conn, options).await {
        Ok(objects) => Ok((database.to_owned(), objects)),
        Err(Problem::Unfit(why)) => unfit(why),
        Err(Problem::Failed(error)) => Err(error.into()),
    }
}

/// Why a server with this `version()` is refused, if it only speaks PostgreSQL's protocol.
fn imitation(version: &str) -> Option<&'static str> {
    let why =
        "the server is CockroachDB, whose advisory locks cannot be relied on to exclude anybody";
    version.contains("CockroachDB").then_some(why)
}

/// A quick look that needs no second connection. sqlx sends these settings as it logs in, and a
/// pooler that shares backends has to make them later.
pub(super) async fn may_be_pooled(conn: &mut PgConnection) -> sqlx::Result<bool> {
    let sent = "SELECT count(*) FROM pg_settings
        WHERE name IN ('DateStyle', 'TimeZone', 'client_encoding') AND source = 'client'";
    Ok(query(conn, sent).await?.int(0, 0)? < 3)
}

/// Whether a pooler moves clients between backends, so that two of them would win one session lock.
///
/// This sets nothing and prepares no statement, since both would stay behind on a shared backend.
pub(super) async fn is_pooled(x: &mut PgConnection, pool: &PgPool) -> Result<bool, Fault> {
    async fn pid(conn: &mut PgConnection) -> sqlx::Result<i64> {
        query(conn, "SELECT pg_backend_pid()").await?.int(0, 0)
    }

    let mut y = match open_bare(pool).await.ok_or_else(Fault::silent)? {
        // A limit on backends: a pooler would have let the client in, and had it wait for one.
        Err(error) if has_code(&error, "53300") => return Ok(false),
        opened => opened?,
    };
    let (x_pid, y_pid) = (pid(x).await?, pid(&mut y).await?);
    let mut stable = x_pid != y_pid;
    for _ in 0..3 {
        stable = stable && pid(x).await? == x_pid && pid(x).await? == x_pid;
        if !stable {
            break;
        }
        // While Y pins a backend, X must keep its own. Behind a pooler it may get none at all.
        query(&mut y, "BEGIN").await?;
        stable = pid(&mut y).await? == y_pid
            && timeout(PATIENCE, pid(x)).await.ok().transpose()? == Some(x_pid);
        query(&mut y, "ROLLBACK").await?;
    }
    y.close().await?;
    Ok(!stable)
}

#[cfg(test)]
mod tests {
    #[test]
    fn cockroachdb_is_known_by_its_version() {
        let theirs = "CockroachDB CCL v24.1.0 (x86_64-pc-linux-gnu, built 2024/05/15, go1.22.2)";
        assert!(super::imitation(theirs).is_some());
        assert!(super::imitation("PostgreSQL 15.18 on x86_64-pc-linux-gnu").is_none());
    }
}
