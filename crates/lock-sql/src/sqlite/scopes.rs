//! A scope's locks, which are leases, and its SQL.

use std::{collections::BTreeMap, future::pending, time::Duration};

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use lock_core::{Lease, LockError, Loss, Mode, Result, backend::Events};
use sqlx::{Connection, Sqlite, SqliteConnection};
use tokio::time::{sleep_until, timeout};

use super::{
    codes::{BUSY, primary_code},
    deadlocks::Wait,
    leases::{Entry, SqliteLeases},
};
use crate::{
    error::{Error, failed},
    options::PATIENCE,
    rows::Rows,
    scopes::{
        Borrowed,
        dialect::{
            Access, Dialect, LockFailure, LockRequest, Locks, Outcome, Position, Record, list,
        },
    },
};

/// How long a transaction keeps a name while it waits for the database's lock.
const STEP_IN: Duration = Duration::from_millis(250);

pub(super) struct SqliteLocks {
    leases: SqliteLeases,
    held: BTreeMap<String, (Box<dyn Lease>, Entry, Mode)>,
}

fn query(conn: &mut SqliteConnection, sql: impl Into<String>) -> BoxFuture<'_, sqlx::Result<Rows>> {
    let rows = Rows::fetch::<Sqlite>(conn, sql.into());
    Box::pin(async { Ok(rows.await?) })
}

impl SqliteLocks {
    pub(super) fn enter(leases: &SqliteLeases) -> Result<Box<dyn Locks<Sqlite>>> {
        leases.check_open("begin", None)?;
        let (leases, held) = (leases.clone(), BTreeMap::new());
        Ok(Box::new(Self { leases, held }))
    }

    async fn wait(
        &self,
        request: &LockRequest<'_>,
        stop: &mut BoxFuture<'_, ()>,
    ) -> Result<Result<(Box<dyn Lease>, Entry), Outcome>> {
        let held = self.held.iter().map(|(name, held)| (name.clone(), held.2));
        let (held, wanted) = (held.collect(), (request.name.to_owned(), request.mode));
        let _waiting = self.leases.location().waits.add(Wait { held, wanted })?;
        let deadline = request.deadline.unwrap_or_else(tokio::time::Instant::now);
        tokio::select! {
            biased;
            granted = self.leases.wait(request.name, request.mode, || ()) => granted.map(Ok),
            () = sleep_until(deadline) => Ok(Err(Outcome::TimedOut)),
            () = stop => Ok(Err(Outcome::Stopped)),
        }
    }
}

#[async_trait]
impl Locks<Sqlite> for SqliteLocks {
    fn dialect(&self) -> &dyn Dialect<Sqlite> {
        self
    }

    fn events(&self) -> Events {
        Events("sqlite")
    }

    fn is_leased(&self, name: &str) -> bool {
        self.leases.holds(name)
    }

    fn silence(&self) -> BoxFuture<'static, LockError> {
        Box::pin(pending())
    }

    fn begin(&self, _: bool) -> String {
        // A deferred transaction that has read fails at its first write if another wrote meanwhile.
        "BEGIN IMMEDIATE".to_owned()
    }

    fn after_rollback(&self, _: bool) -> Option<String> {
        None
    }

    fn session(&self) -> Option<[String; 2]> {
        None
    }

    async fn lock(
        &mut self,
        conn: &mut SqliteConnection,
        request: &LockRequest<'_>,
        mut stop: BoxFuture<'_, ()>,
    ) -> Result<Outcome, LockFailure> {
        let granted = loop {
            match (
                self.leases.try_once(request.name, request.mode).await,
                request.deadline,
            ) {
                (Ok(Some(granted)), _) => break Ok(granted),
                (Ok(None), None) => break Err(Outcome::TimedOut),
                (Ok(None) | Err(LockError::AtCapacity { .. }), Some(_)) => {}
                (Err(error), _) => return Err(error.into()),
            }
            if request.position != Position::FreshTransaction {
                break self.wait(request, &mut stop).await?;
            }
            // The holder may need to write, so a transaction that has done nothing steps aside.
            // A deferred one takes no lock, and still catches the work's writes if this is dropped.
            let broken = |error| LockFailure::Broken(failed("lock", request.name)(error));
            query(conn, "ROLLBACK; BEGIN").await.map_err(broken)?;
            let mut waited = Some(self.wait(request, &mut stop).await);
            // A write that changes nothing takes the database's lock, and waits for it.
            let mut step_in = query(conn, "UPDATE fenced_lock_state SET id = id WHERE 0");
            let stepped_in = match timeout(STEP_IN, &mut step_in).await {
                Ok(stepped_in) => stepped_in,
                Err(_) => {
                    // The transaction that has the database may be waiting for this name.
                    waited.take_if(|waited| matches!(waited, Ok(Ok(_))));
                    step_in.await
                }
            };
            stepped_in.map_err(broken)?;
            if let Some(waited) = waited {
                break waited?;
            }
        };
        Ok(granted.map_or_else(
            |outcome| outcome,
            |(lease, entry)| {
                let fence = lease.fence();
                self.held
                    .insert(request.name.to_owned(), (lease, entry, request.mode));
                Outcome::Granted(fence, Record::Pending)
            },
        ))
    }

    async fn unlock(&mut self, _: &mut SqliteConnection, names: &[&str]) -> Result<()> {
        let mut outcome = Ok(());
        for name in names {
            if let Some((lease, entry, _)) = self.held.remove(*name) {
                drop(entry);
                outcome = outcome.and(lease.release().await);
            }
        }
        outcome
    }

    async fn verify(&mut self, _: &mut SqliteConnection) -> Result<()> {
        for (lease, ..) in self.held.values() {
            lease.extend().await?;
        }
        Ok(())
    }

    async fn commit(
        &mut self,
        conn: &mut SqliteConnection,
        own: &[&str],
        _: bool,
    ) -> Result<(), Error> {
        self.verify(conn).await?;
        // This fails if the transaction has already been rolled back, where sqlx's commit would not.
        query(conn, "COMMIT; BEGIN").await?;
        own.iter().for_each(|name| drop(self.held.remove(*name)));
        Ok(())
    }

    fn abandon(&mut self, mut conn: Borrowed<Sqlite>, _: Loss) {
        // Closing the last connection to a database in memory would lose it, so that comes last.
        // The locks stay until the worker thread has rolled back, or finished a commit.
        let held = std::mem::take(&mut self.held);
        conn.runtime.clone().spawn(async move {
            let clean = timeout(PATIENCE, async {
                // This fails if no transaction is open, as is usual: its drop queued a rollback.
                let _ = query(&mut conn, "ROLLBACK").await;
                conn.ping().await.is_ok() && !conn.is_in_transaction()
            });
            if clean.await != Ok(true) {
                conn.close().await;
            }
            drop(held);
        });
    }
}

#[async_trait]
impl Dialect<Sqlite> for SqliteLocks {
    fn query<'c>(
        &self,
        conn: &'c mut SqliteConnection,
        sql: String,
    ) -> BoxFuture<'c, sqlx::Result<Rows>> {
        query(conn, sql)
    }

    fn row_lock(&self, _: bool) -> Option<&'static str> {
        None
    }

    fn commit_accesses(&self, accesses: &[Access]) -> String {
        let rows = list(accesses, |access| {
            format!("(x'{}', {})", access.resource, access.fence)
        });
        format!(
            "INSERT INTO fenced_lock_resource VALUES {rows}
             ON CONFLICT (id) DO UPDATE SET fence = excluded.fence WHERE fence < excluded.fence"
        )
    }

    fn lock_records(&self, accesses: &[Access]) -> String {
        let ids = list(accesses, |access| format!("x'{}'", access.resource));
        format!("SELECT fence FROM fenced_lock_resource WHERE id IN ({ids}) ORDER BY id")
    }

    async fn check(
        &self,
        conn: &mut SqliteConnection,
        access: Access,
        _: bool,
    ) -> sqlx::Result<i64> {
        let check = format!(
            "{}; {}",
            self.commit_accesses(&[access]),
            self.lock_records(&[access])
        );
        query(conn, check).await?.int(0, 0)
    }

    async fn raise(
        &self,
        conn: &mut SqliteConnection,
        access: Access,
        _: bool,
    ) -> sqlx::Result<Record> {
        // A read first, so that a session needs the database's lock only for a name that is fenced.
        let raised = async {
            if query(conn, self.lock_records(&[access])).await?.len() == 0 {
                return Ok(Record::Absent);
            }
            query(conn, self.commit_accesses(&[access]))
                .await
                .map(|_| Record::Raised)
        };
        match raised.await {
            Err(error) if primary_code(&error) == Some(BUSY) => Ok(Record::Pending),
            raised => raised,
        }
    }

    fn savepoints_free_records(&self) -> bool {
        false
    }

    async fn doom(&self, conn: &mut SqliteConnection) -> sqlx::Result<()> {
        // A deferred foreign key that is broken fails the commit, and goes with the rollback.
        let doom = "CREATE TEMP TABLE IF NOT EXISTS fenced_lock_stale (id INTEGER PRIMARY KEY,
                fence REFERENCES fenced_lock_stale DEFERRABLE INITIALLY DEFERRED);
            INSERT INTO fenced_lock_stale (fence) VALUES (0)";
        let checks_keys = query(conn, "PRAGMA foreign_keys").await?.is_true(0, 0);
        query(conn, if checks_keys { doom } else { "ROLLBACK" })
            .await
            .map(drop)
    }
}
