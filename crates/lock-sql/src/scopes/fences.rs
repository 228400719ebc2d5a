//! Fence checks.

use std::{future::pending, time::Duration};

use futures_util::{StreamExt, TryStreamExt, stream};
use lock_core::{Fence, Lease, LockError, Result, backend::check_name};
use sqlx::Database;

use super::{
    dialect::{Access, Dialect},
    level::Level,
    scope::{Raised, Scope},
};
use crate::{clock::Clock, error::failed};

/// Bounds a statement.
const LARGEST_CHECK: usize = 500;
/// How long a set that is over may wait for its records.
const STALE_WAIT: Duration = Duration::from_secs(1);

/// The leases of a fenced transaction, in the order in which every such transaction locks records.
pub(super) struct Fencing<'a> {
    leases: Vec<&'a dyn Lease>,
    accesses: Vec<Access>,
}

impl<'a> Fencing<'a> {
    pub(super) fn new<DB: Database>(leases: &[&'a dyn Lease], dialect: &dyn Dialect<DB>) -> Self {
        let access = |lease: &&'a dyn Lease| {
            let (resource, fence) = (dialect.resource(lease.name()), lease.fence());
            (Access { resource, fence }, *lease)
        };
        let mut pairs: Vec<_> = leases.iter().map(access).collect();
        pairs.sort_unstable_by_key(|(access, _)| access.resource);
        let (accesses, leases) = pairs.into_iter().unzip();
        Self { leases, accesses }
    }

    /// To run before the transaction begins, so that scopes see the records, a rollback cannot undo
    /// them, and its snapshot is taken after every earlier holder's transaction has ended.
    pub(super) fn records<DB: Database>(&self, dialect: &dyn Dialect<DB>) -> Vec<String> {
        let chunks = self.accesses.chunks(LARGEST_CHECK);
        chunks.map(|chunk| dialect.commit_accesses(chunk)).collect()
    }

    /// As the transaction's first step.
    pub(super) async fn check<DB: Database>(&self, scope: &mut Scope<DB>) -> Result<()> {
        let chunks = self.accesses.chunks(LARGEST_CHECK);
        for (accesses, leases) in chunks.zip(self.leases.chunks(LARGEST_CHECK)) {
            scope.is_fresh = false;
            let rows = scope
                .query(scope.locks.dialect().lock_records(accesses))
                .await;
            let rows = rows.map_err(|error| scope.counted(failed("check_fence", None)(error)))?;
            for (row, lease) in leases.iter().enumerate() {
                let admitted = admit(lease.name(), lease.fence(), rows.int(row, 0));
                admitted.map_err(|error| scope.counted(error))?;
            }
        }
        // A scope that took a name before it had a record has left no trace there.
        self.extend().await
    }

    /// Resolves if a lease of a set is over. Its transaction keeps some records while it waits for
    /// others, perhaps in a cycle through a lease, which no server can see.
    pub(super) async fn lapsed(&self, clock: &Clock) -> LockError {
        while self.leases.len() > 1 {
            clock.sleep(STALE_WAIT).await;
            if let Err(error) = self.extend().await {
                return error;
            }
        }
        pending().await
    }

    async fn extend(&self) -> Result<()> {
        let extends: Vec<_> = self.leases.iter().map(|lease| lease.extend()).collect();
        let extends = stream::iter(extends).buffer_unordered(LARGEST_CHECK);
        extends.try_collect().await
    }
}

impl<DB: Database> Level<'_, DB> {
    pub(super) async fn check_fence(&mut self, resource: &str, fence: Fence) -> Result<()> {
        // The record was raised on another connection, so a serializable transaction cannot touch it.
        let held = self.held(resource);
        if held.is_some_and(|held| held.fence == fence && held.record == Raised::ForGood) {
            return Ok(());
        }
        self.enter("check_fence")?;
        self.scope.is_fresh = false;
        let (dialect, conn) = (self.scope.locks.dialect(), &mut *self.scope.conn);
        let checked = check(dialect, conn, resource, fence, true).await;
        self.leave();
        let checked = checked.map_err(|error| self.scope.counted(error));
        checked.inspect_err(|error| _ = self.scope.veto.get_or_insert_with(|| error.clone()))
    }
}

impl<DB: Database> Scope<DB> {
    /// The accesses that a rollback to `depth` has undone. They count as raised at that depth again.
    pub(super) fn undone_accesses(&mut self, depth: usize) -> Vec<Access> {
        let mut accesses = Vec::new();
        for held in &mut self.held {
            if matches!(held.record, Raised::At(at) if at > depth) {
                held.record = Raised::At(depth);
                let (resource, fence) = (self.locks.dialect().resource(&held.name), held.fence);
                accesses.push(Access { resource, fence });
            }
        }
        accesses.sort_unstable_by_key(|access| access.resource);
        accesses
    }
}

pub(super) async fn check<DB: Database>(
    dialect: &dyn Dialect<DB>,
    conn: &mut DB::Connection,
    name: &str,
    fence: Fence,
    is_ours: bool,
) -> Result<()> {
    check_name(name)?;
    let resource = dialect.resource(name);
    let highest = dialect
        .check(conn, Access { resource, fence }, is_ours)
        .await;
    admit(name, fence, highest)
}

pub(super) fn admit(resource: &str, fence: Fence, highest: sqlx::Result<i64>) -> Result<()> {
    let highest = highest.and_then(|highest| Fence::try_from(highest).map_err(sqlx::Error::decode));
    match highest.map_err(failed("check_fence", resource))? {
        highest if highest > fence => Err(LockError::StaleFence {
            resource: Some(resource.to_owned()),
            fence,
            highest,
        }),
        _ => Ok(()),
    }
}
