//! The marks of periodic jobs. They are kept among the fence records, as numbers that only rise,
//! under ids that no resource can have.

use lock_core::{Fence, Lease, LockError, Mark, Result};
use sqlx::Database;

use super::{
    dialect::{Access, Resource},
    fences::admit,
    level::Level,
};
use crate::error::{Error, failed};

/// What the id of the record that fences a job's mark, and that of the mark, are hashed after.
/// Neither byte is in any UTF-8.
const FENCE: u8 = 0xfe;
const MARK: u8 = 0xff;

/// In a transaction: raises the mark of the lease's name to `mark`, if any, and gives the result.
pub(super) async fn raise<DB: Database>(
    level: Level<'_, DB>,
    namespace: &str,
    lease: &dyn Lease,
    mark: Option<Mark>,
) -> Result<Option<Mark>, Error> {
    let (dialect, conn) = (level.scope.locks.dialect(), &mut *level.scope.conn);
    let id = |kind| Resource::of(&[&[kind], namespace.as_bytes(), &[0], lease.name().as_bytes()]);
    if let Some(sql) = dialect.make_durable() {
        dialect.query(conn, sql).await?;
    }
    let (resource, fence) = (id(FENCE), lease.fence());
    admit(
        lease.name(),
        fence,
        dialect.check(conn, Access { resource, fence }, true).await,
    )?;

    let resource = id(MARK);
    let stored = match mark {
        Some(mark) => {
            let fence = Fence::try_from(mark.get()).map_err(sqlx::Error::decode)?;
            dialect
                .check(conn, Access { resource, fence }, true)
                .await?
        }
        None => match dialect
            .query(conn, dialect.lock_records(&[Access { resource, fence }]))
            .await?
        {
            rows if rows.len() == 0 => return Ok(None),
            rows => rows.int(0, 0)?,
        },
    };
    let damaged = || LockError::backend_failed("the mark", lease.name(), "it is not positive");
    Ok(Some(Mark::new(stored).ok_or_else(damaged)?))
}

pub(super) fn failure(error: Error, name: &str) -> LockError {
    match error {
        Error::Lock(error) => error,
        Error::Sqlx(error) => failed("the mark", name)(error),
    }
}
