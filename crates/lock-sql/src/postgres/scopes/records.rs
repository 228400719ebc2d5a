//! The SQL of the records in which scopes check fences.

use std::sync::Arc;

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use sqlx::{PgConnection, Postgres};

use super::PgScopes;
use crate::{
    error::is_row_locked,
    leases::{driver::Driver, fault::Fault},
    postgres::sql::query,
    rows::Rows,
    scopes::dialect::{Access, Dialect, Record, Resource, list},
    token::Token,
};

impl PgScopes {
    /// Raises a record unless it is locked. The row says whether it was raised, and whether it exists.
    fn try_raise(&self, access: Access) -> String {
        let (table, id) = (&self.shared.objects.resource, bytea(access.resource));
        format!(
            "WITH raised AS (UPDATE {table} SET fence = greatest(fence, {})
                 WHERE id = (SELECT id FROM {table} WHERE id = {id} FOR UPDATE SKIP LOCKED) RETURNING id)
             SELECT EXISTS (SELECT FROM raised), EXISTS (SELECT FROM {table} WHERE id = {id})",
            access.fence
        )
    }

    fn upsert(&self, accesses: &[Access]) -> String {
        format!(
            "INSERT INTO {} AS seen VALUES {} ON CONFLICT (id) DO UPDATE
             SET fence = greatest(seen.fence, excluded.fence)",
            self.shared.objects.resource,
            list(accesses, |access| format!(
                "({}, {})",
                bytea(access.resource),
                access.fence
            ))
        )
    }

    /// Raises a record on the locker's own connection, without waiting.
    pub(super) async fn raise_on(
        &self,
        driver: &Arc<Driver>,
        access: Access,
    ) -> Result<Record, Fault> {
        let table = &self.shared.objects.resource;
        let raise = format!(
            "LOCK {table} IN ROW EXCLUSIVE MODE NOWAIT; {}",
            self.try_raise(access)
        );
        let is_locked = |fault: &Fault| fault.statement().is_some_and(is_row_locked);
        let row = match driver.query(raise).await {
            // The whole table is locked, as by a backup.
            Err(fault) if is_locked(&fault) => {
                let id = bytea(access.resource);
                driver
                    .query(format!(
                        "SELECT false, EXISTS (SELECT FROM {table} WHERE id = {id})"
                    ))
                    .await
            }
            row => row,
        };
        if row.as_ref().is_err_and(is_locked) {
            return Ok(Record::Pending);
        }
        let row = row?;
        Ok(match (row.is_true(0, 0), row.is_true(0, 1)) {
            (true, _) => Record::Raised,
            (false, true) => Record::Pending,
            (false, false) => Record::Absent,
        })
    }
}

pub(super) fn bytea(resource: Resource) -> String {
    format!("E'\\\\x{resource}'::bytea")
}

#[async_trait]
impl Dialect<Postgres> for PgScopes {
    fn query<'c>(
        &self,
        conn: &'c mut PgConnection,
        sql: String,
    ) -> BoxFuture<'c, sqlx::Result<Rows>> {
        query(conn, sql)
    }

    fn row_lock(&self, shared: bool) -> Option<&'static str> {
        Some(if shared { "FOR SHARE" } else { "FOR UPDATE" })
    }

    fn resource(&self, name: &str) -> Resource {
        Resource::of(&[self.prefix.as_bytes(), name.as_bytes()])
    }

    fn commit_accesses(&self, accesses: &[Access]) -> String {
        // The commit of whatever relies on an access flushes that too.
        format!(
            "SET LOCAL TRANSACTION ISOLATION LEVEL READ COMMITTED; SET LOCAL synchronous_commit = off; {}
             {} WHERE seen.fence < excluded.fence",
            self.set("LOCAL"),
            self.upsert(accesses)
        )
    }

    fn lock_records(&self, accesses: &[Access]) -> String {
        let ids = list(accesses, |access| bytea(access.resource));
        format!(
            "SELECT fence FROM {} WHERE id IN ({ids}) ORDER BY id FOR UPDATE",
            self.shared.objects.resource
        )
    }

    async fn check(&self, conn: &mut PgConnection, access: Access, _: bool) -> sqlx::Result<i64> {
        query(conn, format!("{} RETURNING fence", self.upsert(&[access])))
            .await?
            .int(0, 0)
    }

    async fn raise(
        &self,
        conn: &mut PgConnection,
        access: Access,
        waits: bool,
    ) -> sqlx::Result<Record> {
        let raised = match waits {
            true => self.check(conn, access, true).await.map(|_| true)?,
            false => query(conn, self.try_raise(access)).await?.is_true(0, 0),
        };
        Ok(if raised {
            Record::Raised
        } else {
            Record::Pending
        })
    }

    fn make_durable(&self) -> Option<String> {
        Some(format!(
            "SET LOCAL synchronous_commit = '{}'",
            self.shared.defaults.durability
        ))
    }

    fn savepoints_free_records(&self) -> bool {
        true
    }

    async fn doom(&self, conn: &mut PgConnection) -> sqlx::Result<()> {
        // The commit runs this query, and so fails. That of an aborted transaction would say `Ok`.
        let doom = format!(
            "DECLARE \"{}\" CURSOR WITH HOLD FOR
             SELECT ('the fence was stale, at ' || clock_timestamp())::int",
            Token::new()
        );
        query(conn, doom).await.map(drop)
    }
}
