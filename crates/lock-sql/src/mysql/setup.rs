//! Whether a MySQL or MariaDB server can keep the contract, and the objects that it needs for that.

use std::time::Duration;

use sqlx::{Executor, MySqlConnection, Row};

use super::sql::{DRAW, Flavour, IS_READ_ONLY, READ_ONLY, identifier, query, seconds};
use crate::{error::error_number, leases::fault::Fault, options::foreign_format, rows::Rows};

const SCHEMA: &str = include_str!("schema.sql");

/// The defaults that could hide, garble or refuse the rows of the first query.
const READABLE: &str = "SET SESSION sql_select_limit = 18446744073709551615,
    max_join_size = 18446744073709551615, character_set_results = utf8mb4,
    character_set_connection = utf8mb4";

/// The server's variables, as a fresh connection of the pool has them.
pub(super) struct Defaults(Rows);

impl Defaults {
    pub(super) async fn read(conn: &mut MySqlConnection) -> sqlx::Result<Self> {
        // Unlike `@@name`, this is no error for a variable that the server lacks.
        let variables = "SHOW VARIABLES WHERE variable_name IN ('version', 'autocommit', 'log_bin',
            'sql_log_bin', 'binlog_format', 'tx_isolation', 'transaction_isolation', 'tx_read_only',
            'transaction_read_only', 'innodb_read_only', 'innodb_snapshot_isolation', 'wsrep_on',
            'group_replication_group_name', 'group_replication_single_primary_mode',
            'tidb_txn_mode')";
        query(conn, format!("{READABLE}; {variables}"))
            .await
            .map(Self)
    }

    fn get(&self, name: &str) -> Option<&str> {
        let row = (0..self.0.len()).find(|row| self.0.text(*row, 0) == Some(name))?;
        self.0.text(row, 1)
    }

    pub(super) fn is_on(&self, name: &str) -> bool {
        self.get(name) == Some("ON")
    }

    pub(super) fn flavour(&self) -> Flavour {
        match self
            .get("version")
            .is_some_and(|version| version.contains("MariaDB"))
        {
            true => Flavour::MariaDb,
            false => Flavour::MySql,
        }
    }

    pub(super) fn is_serializable(&self) -> bool {
        self.get(&format!("{}_isolation", self.flavour().tx())) == Some("SERIALIZABLE")
    }

    /// InnoDB then refuses writes at READ COMMITTED.
    pub(super) fn logs_statements(&self) -> bool {
        self.is_on("log_bin")
            && self.is_on("sql_log_bin")
            && self.get("binlog_format") == Some("STATEMENT")
    }

    /// Replaces every default that the locker's own statements could depend on.
    pub(super) fn settings(&self, timeout: Duration) -> String {
        let own = match self.flavour() {
            // A table that a backup has locked must not keep the heartbeats waiting.
            Flavour::MariaDb => {
                "max_statement_time = 0, idle_transaction_timeout = 0, lock_wait_timeout = 0"
            }
            Flavour::MySql => "max_execution_time = 0, lock_wait_timeout = 1",
        };
        format!(
            "{READABLE}, {}, sql_safe_updates = 0, timestamp = DEFAULT, innodb_lock_wait_timeout = 1,
                 wait_timeout = {}, {own}",
            self.for_writes(),
            seconds(timeout),
        )
    }

    /// Those of the [`settings`](Self::settings) that making the tables needs too.
    fn for_writes(&self) -> String {
        let snapshots = self
            .get("innodb_snapshot_isolation")
            .map(|_| ", innodb_snapshot_isolation = OFF");
        format!(
            "sql_mode = 'STRICT_ALL_TABLES,NO_ENGINE_SUBSTITUTION', autocommit = 1,
                 completion_type = NO_CHAIN, {}_isolation = 'REPEATABLE-READ'{}",
            self.flavour().tx(),
            snapshots.unwrap_or_default()
        )
    }
}

/// Why a server with these variables is refused, if its named locks do not reach every writer.
fn cluster<'a>(get: impl Fn(&str) -> Option<&'a str>) -> Option<&'static str> {
    let is_in_group = get("group_replication_group_name").is_some_and(|name| !name.is_empty());
    if get("version").is_some_and(|version| version.contains("TiDB"))
        || get("tidb_txn_mode").is_some()
    {
        Some(
            "the server is TiDB, whose named locks cannot be relied on to last or to be served in order",
        )
    } else if get("wsrep_on") == Some("ON") {
        Some(
            "the server is a node of a Galera cluster, whose other nodes would grant the same names",
        )
    } else if is_in_group && get("group_replication_single_primary_mode") == Some("OFF") {
        Some(
            "the server is in multi-primary group replication, whose other members would grant the same names",
        )
    } else {
        None
    }
}

/// Refuses a server that cannot keep the contract, and prepares the tables on one that can.
/// Returns the name of the database.
pub(super) async fn check(
    conn: &mut MySqlConnection,
    defaults: &Defaults,
) -> Result<String, Fault> {
    let server = query(conn, "SELECT DATABASE(), CURRENT_USER()").await?;
    let database = server.text(0, 0).unwrap_or_default();
    let unfit = |why: &str| Err(Fault::unfit(database, why.to_owned()));
    if let Some(why) = cluster(|name| defaults.get(name)) {
        return unfit(why);
    }
    if is_replica(conn).await {
        let why = "the server is a standby (a replica), whose locks do not exclude the primary's";
        return Err(Fault::not_primary(database, why));
    }
    let read_only = ["innodb_read_only", "tx_read_only", "transaction_read_only"];
    if read_only.iter().any(|name| defaults.is_on(name))
        || query(conn, format!("SELECT {IS_READ_ONLY}"))
            .await?
            .is_true(0, 0)
    {
        return Err(Fault::not_primary(database, READ_ONLY));
    }
    if database.is_empty() {
        return unfit("the connection names no database to keep fences in");
    }
    query(conn, format!("SET SESSION {}", defaults.for_writes())).await?;
    match problem(conn).await {
        Ok(None) => Ok(database.to_owned()),
        Ok(Some(why)) => unfit(&why),
        Err(error) if matches!(error_number(&error), Some(1044 | 1142 | 1143)) => {
            let user = server.text(0, 1).unwrap_or_default();
            let (user, host) = user.rsplit_once('@').unwrap_or((user, "%"));
            let [user, host] = [user, host].map(identifier);
            let grant =
                |table| format!("GRANT SELECT, INSERT, UPDATE ON {table} TO {user}@{host};");
            unfit(&format!(
                "this user cannot create or use the fenced_lock tables ({error}); have an owner run:\n{SCHEMA}{}\n{}",
                grant("fenced_lock_state"),
                grant("fenced_lock_resource"),
            ))
        }
        Err(error) => Err(error.into()),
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
async fn problem(conn: &mut MySqlConnection) -> sqlx::Result<Option<String>> {
    // Even `IF NOT EXISTS` needs the right to create.
    let tables = "SELECT engine = 'InnoDB' FROM information_schema.tables
        WHERE table_schema = DATABASE() AND table_name IN ('fenced_lock_state', 'fenced_lock_resource')";
    let tables = query(conn, tables).await?;
    if !(0..tables.len()).all(|table| tables.is_true(table, 0)) {
        return Ok(Some(
            "a fenced_lock table is not InnoDB, so a fence could repeat or fall".to_owned(),
        ));
    }
    let format = "SELECT format FROM fenced_lock_state WHERE id = 1";
    if tables.len() < 2 || query(conn, format).await?.len() == 0 {
        query(conn, SCHEMA).await?;
    }
    if let Some(why) = foreign_format(query(conn, format).await?.int(0, 0)?) {
        return Ok(Some(why));
    }
    // Shows that this user may draw, without waiting for a backup to let it.
    query(
        conn,
        format!("PREPARE fenced_lock FROM \"{DRAW}\"; DEALLOCATE PREPARE fenced_lock"),
    )
    .await?;
    Ok(None)
}

#[cfg(test)]
mod tests {
    fn refusal(variables: &[(&'static str, &'static str)]) -> &'static str {
        let get = |name: &str| Some(variables.iter().find(|(known, _)| *known == name)?.1);
        super::cluster(get).unwrap_or("accepted")
    }

    #[test]
    fn clusters_are_known_by_their_variables() {
        let group = (
            "group_replication_group_name",
            "aaaaaaaa-bbbb-cccc-dddd-eeeeeeeeeeee",
        );
        let single = |is_on| ("group_replication_single_primary_mode", is_on);
        assert!(refusal(&[("version", "8.0.11-TiDB-v8.5.0")]).contains("TiDB"));
        assert!(refusal(&[("wsrep_on", "ON")]).contains("Galera"));
        assert!(refusal(&[group, single("OFF")]).contains("multi-primary"));
        assert_eq!(
            refusal(&[group, single("ON"), ("wsrep_on", "OFF")]),
            "accepted"
        );
        assert_eq!(refusal(&[(group.0, ""), single("OFF")]), "accepted");
    }
}
