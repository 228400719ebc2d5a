//! What a careful user would write on sqlx without this library.

use futures_util::future::BoxFuture;
use lock_tests::sql::Db;
use sqlx::{
    Connection, MySql, MySqlConnection, PgConnection, Pool, Postgres, Result,
    postgres::PgAdvisoryLock, query,
};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Fencing {
    NoLock,
    LockOnly,
    /// A fence that survives a rollback and a crash, and so is drawn on another connection. The
    /// update that follows shows that the lock was still held.
    Durable,
}

pub(crate) trait ByHand: Db {
    const SCHEMA: &str;

    fn update(conn: &mut Self::Connection, id: i32) -> BoxFuture<'_, Result<()>>;

    /// Waits in the server's queue, and draws no fence.
    async fn lock(conn: &mut Self::Connection, name: &str) -> Result<()>;

    async fn unlock(conn: &mut Self::Connection, name: &str) -> Result<()>;

    fn lock_and_unlock(pool: &Pool<Self>, name: &str) -> impl Future<Output = Result<()>> + Send;

    fn transaction(
        pool: &Pool<Self>,
        side: &Pool<Self>,
        fencing: Fencing,
        name: &str,
        id: i32,
    ) -> impl Future<Output = Result<()>> + Send;
}

impl ByHand for Postgres {
    const SCHEMA: &str = "CREATE SEQUENCE fence";

    fn update(conn: &mut PgConnection, id: i32) -> BoxFuture<'_, Result<()>> {
        let update = query("UPDATE counters SET n = n + 1 WHERE id = $1").bind(id);
        Box::pin(async { update.execute(conn).await.map(drop) })
    }

    async fn lock(conn: &mut PgConnection, name: &str) -> Result<()> {
        PgAdvisoryLock::new(name).acquire(conn).await?.leak();
        Ok(())
    }

    async fn unlock(conn: &mut PgConnection, name: &str) -> Result<()> {
        PgAdvisoryLock::new(name)
            .force_release(conn)
            .await
            .map(drop)
    }

    /// With no fence.
    async fn lock_and_unlock(pool: &Pool<Self>, name: &str) -> Result<()> {
        let guard = PgAdvisoryLock::new(name)
            .acquire(pool.acquire().await?)
            .await?;
        guard.release_now().await.map(drop)
    }

    async fn transaction(
        pool: &Pool<Self>,
        side: &Pool<Self>,
        fencing: Fencing,
        name: &str,
        id: i32,
    ) -> Result<()> {
        let mut tx = pool.begin().await?;
        if fencing != Fencing::NoLock {
            let key = PgAdvisoryLock::new(name).key().as_bigint();
            query("SELECT pg_advisory_xact_lock($1)")
                .bind(key)
                .execute(&mut *tx)
                .await?;
        }
        if fencing == Fencing::Durable {
            let draw = "SELECT nextval('fence'), pg_logical_emit_message(true, 'fence', '')";
            query(draw).execute(side).await?;
        }
        Self::update(&mut tx, id).await?;
        tx.commit().await
    }
}

/// A lock with no fence, in the only way that is safe behind a pooler in transaction mode.
pub(crate) async fn lock_and_unlock_pooled(pool: &Pool<Postgres>, name: &str) -> Result<()> {
    let key = PgAdvisoryLock::new(name).key().as_bigint().unwrap();
    let mut conn = pool.acquire().await?;
    Postgres::run(
        &mut conn,
        format!("BEGIN; SELECT 1 FROM pg_advisory_xact_lock({key})"),
    )
    .await?;
    Postgres::run(&mut conn, "COMMIT".into()).await.map(drop)
}

/// A shared lock with no fence.
pub(crate) async fn share_and_unlock(pool: &Pool<Postgres>, name: &str) -> Result<()> {
    let key = PgAdvisoryLock::new(name).key().as_bigint();
    let mut conn = pool.acquire().await?;
    for sql in [
        "SELECT pg_advisory_lock_shared($1)",
        "SELECT pg_advisory_unlock_shared($1)",
    ] {
        query(sql).bind(key).execute(&mut *conn).await?;
    }
    Ok(())
}

const DRAW: &str = "UPDATE fence SET n = LAST_INSERT_ID(n + 1) WHERE id = 1";

impl ByHand for MySql {
    const SCHEMA: &str =
        "CREATE TABLE fence (id INT PRIMARY KEY, n BIGINT); INSERT INTO fence VALUES (1, 0)";

    fn update(conn: &mut MySqlConnection, id: i32) -> BoxFuture<'_, Result<()>> {
        let update = query("UPDATE counters SET n = n + 1 WHERE id = ?").bind(id);
        Box::pin(async { update.execute(conn).await.map(drop) })
    }

    async fn lock(conn: &mut MySqlConnection, name: &str) -> Result<()> {
        query("SELECT GET_LOCK(?, 60)")
            .bind(name)
            .execute(conn)
            .await
            .map(drop)
    }

    async fn unlock(conn: &mut MySqlConnection, name: &str) -> Result<()> {
        query("SELECT RELEASE_LOCK(?)")
            .bind(name)
            .execute(conn)
            .await
            .map(drop)
    }

    /// With a fence.
    async fn lock_and_unlock(pool: &Pool<Self>, name: &str) -> Result<()> {
        let mut conn = pool.acquire().await?;
        Self::lock(&mut conn, name).await?;
        query(DRAW).execute(&mut *conn).await?;
        Self::unlock(&mut conn, name).await
    }

    async fn transaction(
        pool: &Pool<Self>,
        side: &Pool<Self>,
        fencing: Fencing,
        name: &str,
        id: i32,
    ) -> Result<()> {
        let mut conn = pool.acquire().await?;
        let mut tx = conn.begin().await?;
        if fencing != Fencing::NoLock {
            Self::lock(&mut tx, name).await?;
        }
        if fencing == Fencing::Durable {
            query(DRAW).execute(side).await?;
        }
        Self::update(&mut tx, id).await?;
        tx.commit().await?;
        if fencing != Fencing::NoLock {
            Self::unlock(&mut conn, name).await?;
        }
        Ok(())
    }
}
