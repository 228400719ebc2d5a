//! The SQL of the records in which scopes check fences.

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use sqlx::{MySql, MySqlConnection};

use super::{
    scopes::MyScopes,
    sql::{Flavour, query},
};
use crate::{
    error::is_row_locked,
    options::Isolation,
    rows::Rows,
    scopes::dialect::{Access, Dialect, Record, list},
};

impl MyScopes {
    /// Raises a record, or fails if it is locked. It gives a row if there is one.
    pub(super) fn try_raise(&self, Access { resource, fence }: Access) -> String {
        let table = &self.resources;
        format!(
            "SELECT 1 FROM {table} WHERE id = x'{resource}' FOR UPDATE NOWAIT;
             UPDATE {table} SET fence = GREATEST(fence, {fence}) WHERE id = x'{resource}'"
        )
    }
}

#[async_trait]
impl Dialect<MySql> for MyScopes {
    fn query<'c>(
        &self,
        conn: &'c mut MySqlConnection,
        sql: String,
    ) -> BoxFuture<'c, sqlx::Result<Rows>> {
        query(conn, sql)
    }

    fn row_lock(&self, shared: bool) -> Option<&'static str> {
        Some(match (shared, self.flavour) {
            (false, _) => "FOR UPDATE",
            (true, Flavour::MySql) => "FOR SHARE",
            (true, Flavour::MariaDb) => "LOCK IN SHARE MODE",
        })
    }

    fn commit_accesses(&self, accesses: &[Access]) -> String {
        let commit = if self.autocommit {
            ""
        } else {
            "; COMMIT AND NO CHAIN NO RELEASE"
        };
        upsert(&self.resources, accesses) + commit
    }

    fn lock_records(&self, accesses: &[Access]) -> String {
        // One at a time, or the optimizer may scan a small table, and lock every row.
        let lock = |access: &Access| {
            format!(
                "SELECT fence FROM {} WHERE id = x'{}' LIMIT 1 FOR UPDATE",
                self.resources, access.resource
            )
        };
        accesses.iter().map(lock).collect::<Vec<_>>().join("; ")
    }

    async fn check(
        &self,
        conn: &mut MySqlConnection,
        access: Access,
        is_ours: bool,
    ) -> sqlx::Result<i64> {
        let check = format!(
            "{}; {}",
            upsert(&self.resources, &[access]),
            self.lock_records(&[access])
        );
        // At the other levels this read would take a snapshot or a shared lock, before the wait.
        let can_look = is_ours && self.isolation == Isolation::ReadCommitted;
        if can_look && query(conn, self.find(access.resource)).await?.len() > 0 {
            return query(conn, check).await?.int(0, 0);
        }
        // Two that wait for another's new row deadlock if it rolls back. The gate admits one. Whoever
        // has the row may come here again, and must not then be kept long.
        let gate = format!("'fenced_lock_resource {:.40}'", access.resource.to_string());
        let patience = if can_look {
            "@@innodb_lock_wait_timeout"
        } else {
            "1"
        };
        let open = format!("DO RELEASE_LOCK({gate})");
        match query(
            conn,
            format!("DO GET_LOCK({gate}, {patience}); {check}; {open}"),
        )
        .await
        {
            Ok(rows) => rows.int(0, 0),
            Err(error) => query(conn, open).await.and(Err(error)),
        }
    }

    async fn raise(
        &self,
        conn: &mut MySqlConnection,
        access: Access,
        waits: bool,
    ) -> sqlx::Result<Record> {
        let raise = if waits {
            upsert(&self.resources, &[access])
        } else {
            self.try_raise(access)
        };
        match query(conn, raise).await {
            Ok(_) => Ok(Record::Raised),
            Err(error) if is_row_locked(&error) => Ok(Record::Pending),
            Err(error) => Err(error),
        }
    }

    fn savepoints_free_records(&self) -> bool {
        true
    }

    async fn doom(&self, conn: &mut MySqlConnection) -> sqlx::Result<()> {
        query(
            conn,
            "ROLLBACK AND NO CHAIN NO RELEASE; START TRANSACTION READ ONLY",
        )
        .await
        .map(drop)
    }
}

fn upsert(table: &str, accesses: &[Access]) -> String {
    let rows = list(accesses, |access| {
        format!("(x'{}', {})", access.resource, access.fence)
    });
    format!(
        "INSERT INTO {table} VALUES {rows} ON DUPLICATE KEY UPDATE fence = GREATEST(fence, VALUES(fence))"
    )
}
