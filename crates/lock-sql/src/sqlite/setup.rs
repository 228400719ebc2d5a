//! Preparing a database, and finding its locks.

use std::sync::Arc;

use lock_core::{LockError, Result};
use sqlx::{Executor, Sqlite, SqlitePool, query_scalar};

use super::{
    codes::{READ_ONLY, primary_code},
    leases::SqliteLeases,
    location::Location,
    scopes::SqliteLocks,
};
use crate::{
    clock::Clock,
    error::failed,
    locker::SqlLocker,
    options::{Isolation, MAX_HELD, Options, foreign_format},
    room::Room,
    scopes::Scopes,
};

const SCHEMA: &str = include_str!("schema.sql");

pub(super) async fn start(pool: SqlitePool, options: Options) -> Result<SqlLocker<Sqlite>> {
    if let Some(level) = options
        .isolation
        .filter(|level| *level != Isolation::Serializable)
    {
        let cause = "SQLite's transactions are always serializable";
        return Err(LockError::misconfigured("isolation", level, cause));
    }
    let given = pool.connect_options().get_filename().to_owned();
    let unfit = |why: String| LockError::misconfigured("the database", &given, why);
    let (file, format) = inspect(&pool)
        .await
        .map_err(|cause| match primary_code(&cause) {
            Some(READ_ONLY) => unfit(format!("it is read-only; have an owner run:\n{SCHEMA}")),
            _ => failed("connect", None)(cause),
        })?;
    if let Some(why) = foreign_format(format) {
        return Err(unfit(why));
    }
    let (location, locker) = match file.as_str() {
        "" => Location::in_memory(identity(&pool).await.map_err(failed("connect", None))?),
        file => Location::beside(file.into(), options.in_process_only).await?,
    };
    let room = Room::new(options.max_held.unwrap_or(MAX_HELD), Clock(None));
    let leasing = SqliteLeases::new(pool.clone(), location, locker, Arc::clone(&room));
    let leases = leasing.clone();
    let enter = Box::new(move || SqliteLocks::enter(&leases));
    let scopes = Scopes::new(pool, &room, Clock(None), String::new(), enter);
    Ok(SqlLocker {
        leasing: Arc::new(leasing),
        scopes,
    })
}

/// Creates the tables if they are absent. Returns the database's path, if any, and their format.
async fn inspect(pool: &SqlitePool) -> sqlx::Result<(String, i64)> {
    let tables = "SELECT count(*) FROM sqlite_master WHERE name IN ('fenced_lock_state', 'fenced_lock_resource')";
    if query_scalar::<_, i64>(tables).fetch_one(pool).await? < 2 {
        let mut transaction = pool.begin_with("BEGIN IMMEDIATE").await?;
        transaction.execute(SCHEMA).await?;
        transaction.commit().await?;
    }
    let facts =
        "SELECT file, format FROM pragma_database_list, fenced_lock_state WHERE name = 'main'";
    sqlx::query_as(facts).fetch_one(pool).await
}

/// Tells databases in memory apart. Their names do not: private ones can have the same, and a shared
/// one has many spellings.
async fn identity(pool: &SqlitePool) -> sqlx::Result<i64> {
    let identity = "CREATE TABLE IF NOT EXISTS fenced_lock_identity AS SELECT random() AS id;
        SELECT id FROM fenced_lock_identity";
    query_scalar(identity).fetch_one(pool).await
}
