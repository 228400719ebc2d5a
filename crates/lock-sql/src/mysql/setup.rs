//! Whether a MySQL or MariaDB server can keep the contract, and the objects that it needs for that.

use sqlx::{AssertSqlSafe, Executor, MySqlConnection, Row};

use super::{draw, error_number, select, variable_prefix};
use crate::{engine::foreign_format, server::Fault};

const SCHEMA: &str = include_str!("schema.sql");

pub(super) async fn check_and_create(
    conn: &mut MySqlConnection,
    id: u64,
    mariadb: bool,
) -> Result<(), Fault> {
    let prefix = variable_prefix(mariadb);
    let server = format!(
        "SELECT IFNULL(DATABASE(), ''), CURRENT_USER(),
             CONCAT(@@read_only) NOT IN ('0', 'OFF') OR @@innodb_read_only OR @@{prefix}_read_only"
    );
    let server = select(conn, AssertSqlSafe(server)).await?;
    let (database, user): (&str, &str) =
        (server.try_get_unchecked(0)?, server.try_get_unchecked(1)?);
    let unfit = |why: &str| Err(Fault::unfit(database, why));
    if is_replica(conn).await {
        return unfit(
            "the server is a standby (a replica), whose locks do not exclude the primary's",
        );
    }
    if server.try_get(2)? {
        return unfit("the server or session is read-only, so it cannot record fences");
    }
    if database.is_empty() {
        return unfit("the connection names no database to keep fences in");
    }
    match problem(conn, id).await {
        Ok(None) => Ok(()),
        Ok(Some(why)) => unfit(&why),
        Err(Fault::Statement(error))
            if matches!(
                error.downcast_ref().and_then(error_number),
                Some(1044 | 1142 | 1143)
            ) =>
        {
            let (user, host) = user.rsplit_once('@').unwrap_or((user, "%"));
            let [user, host] = [user, host].map(|part| part.replace('`', "``"));
            let grant =
                |table| format!("GRANT SELECT, INSERT, UPDATE ON {table} TO `{user}`@`{host}`;");
            unfit(&format!(
                "this user cannot create or use the fenced_lock tables ({error}); have an owner run:\n{SCHEMA}{}\n{}",
                grant("fenced_lock_state"),
                grant("fenced_lock_resource"),
            ))
        }
        Err(fault) => Err(fault),
    }
}

/// As far as can be seen: the question needs a privilege that most users lack.
async fn is_replica(conn: &mut MySqlConnection) -> bool {
    let sources = conn
        .fetch_all("SHOW REPLICA STATUS")
        .await
        .unwrap_or_default();
    sources.iter().any(|source| {
        let running = |column| {
            source
                .try_get_unchecked(column)
                .is_ok_and(|state: &str| state == "Yes")
        };
        running("Replica_SQL_Running") || running("Slave_SQL_Running")
    })
}

/// Creates the tables if any is absent, and then looks for what is wrong with them.
async fn problem(conn: &mut MySqlConnection, id: u64) -> Result<Option<String>, Fault> {
    // Even `IF NOT EXISTS` needs the right to create.
    let tables = "SELECT engine = 'InnoDB' FROM information_schema.tables
        WHERE table_schema = DATABASE() AND table_name IN ('fenced_lock_state', 'fenced_lock_resource')";
    let tables = conn.fetch_all(tables).await?;
    if !tables.iter().all(|table| table.try_get(0).unwrap_or(false)) {
        return Ok(Some(
            "a fenced_lock table is not InnoDB, so a fence could repeat or fall".to_owned(),
        ));
    }
    let format = "SELECT format FROM fenced_lock_state WHERE id = 1";
    if tables.len() < 2 || conn.fetch_all(format).await?.is_empty() {
        conn.execute(SCHEMA).await?;
    }
    if let Some(why) = foreign_format(select(conn, format).await?.try_get(0)?) {
        return Ok(Some(why));
    }
    // Lifts the counter, and shows that this user may.
    draw(conn, id).await?;
    Ok(None)
}
