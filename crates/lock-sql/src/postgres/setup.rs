//! Whether a PostgreSQL database can keep the contract, and the objects that it needs for that.

use sqlx::{
    AssertSqlSafe, Connection, Executor, PgConnection, PgPool, Row, query_as, query_scalar,
};

use crate::{
    engine::{PATIENCE, foreign_format},
    error::has_code,
    server::{Fault, open},
};

const SCHEMA: &str = include_str!("schema.sql");

/// Refuses a pooler that moves clients between backends: two of them would win the same lock.
///
/// This sets nothing and prepares no statement, since both would stay behind on a shared backend.
pub(super) async fn refuse_pooler(x: &mut PgConnection, pool: &PgPool) -> Result<(), Fault> {
    async fn pid(conn: &mut PgConnection) -> sqlx::Result<i32> {
        conn.fetch_one("SELECT pg_backend_pid()").await?.try_get(0)
    }

    let mut y = open(pool).await?;
    let (x_pid, y_pid) = (pid(x).await?, pid(&mut y).await?);
    let mut stable = x_pid != y_pid;
    for _ in 0..3 {
        stable = stable && pid(x).await? == x_pid && pid(x).await? == x_pid;
        if !stable {
            break;
        }
        // While Y pins a backend, X must keep its own. Behind a pooler it may get none at all.
        y.execute("BEGIN").await?;
        stable = pid(&mut y).await? == y_pid && Fault::within(PATIENCE, pid(x)).await? == x_pid;
        y.execute("ROLLBACK").await?;
    }
    y.close().await?;
    if stable {
        return Ok(());
    }
    let why = "it is behind a pooler in transaction mode, where two clients can win the same lock; \
               connect directly, or in session mode";
    Err(Fault::unfit(
        pool.connect_options().get_database().unwrap_or_default(),
        why,
    ))
}

pub(super) async fn check_and_create(conn: &mut PgConnection) -> Result<(), Fault> {
    let server = "SELECT current_database()::text, quote_ident(current_user), pg_is_in_recovery(),
        current_setting('transaction_read_only')::bool, current_setting('server_version_num')::int";
    let (database, role, standby, read_only, version): (String, String, bool, bool, i32) =
        query_as(server).fetch_one(&mut *conn).await?;
    let unfit = |why: &str| Err(Fault::unfit(&database, why));
    if standby {
        return unfit("the server is a standby, whose locks do not exclude the primary's");
    }
    if read_only {
        return unfit("the server or session is read-only, so it cannot record fences");
    }
    if version < 140_000 {
        return unfit("PostgreSQL before 14 cannot end the locks of a silent client");
    }
    conn.execute("SET default_transaction_isolation = 'read committed'")
        .await?;

    let problem = match problem(conn).await {
        Err(error) if has_code(&error, "42501") || has_code(&error, "3F000") => {
            Some(needs_rights(&role, &error))
        }
        Ok(Some(Problem::Rights)) => Some(needs_rights(&role, &"permission denied")),
        Ok(Some(Problem::Objects(why))) => Some(why),
        Ok(None) => None,
        Err(error) => return Err(error.into()),
    };
    problem.map_or(Ok(()), |why| unfit(&why))
}

enum Problem {
    Rights,
    Objects(String),
}

/// Creates the objects if any is absent, and then looks for what is wrong with them.
async fn problem(conn: &mut PgConnection) -> sqlx::Result<Option<Problem>> {
    // Even `IF NOT EXISTS` needs the right to create, and races with itself.
    let present = "SELECT to_regclass('public.fenced_lock_fence') IS NOT NULL
        AND to_regclass('public.fenced_lock_resource') IS NOT NULL
        AND to_regclass('public.fenced_lock_state') IS NOT NULL";
    let format = "SELECT format FROM public.fenced_lock_state WHERE id = 1";
    let mut found = None;
    if query_scalar(present).fetch_one(&mut *conn).await? {
        found = query_scalar(format).fetch_optional(&mut *conn).await?;
    }
    if found.is_none() {
        let create = format!("SELECT pg_advisory_xact_lock(1717923427, 2); {SCHEMA}");
        conn.execute(AssertSqlSafe(create)).await?;
        found = Some(query_scalar(format).fetch_one(&mut *conn).await?);
    }
    if let Some(why) = found.and_then(foreign_format) {
        return Ok(Some(Problem::Objects(why)));
    }

    let health = "SELECT has_sequence_privilege(seqrelid, 'UPDATE')
            AND has_table_privilege('public.fenced_lock_state', 'UPDATE'),
        CASE WHEN seqcache <> 1 THEN 'the sequence fenced_lock_fence has a CACHE above 1'
             WHEN seqincrement <> 1 THEN 'the sequence fenced_lock_fence has an INCREMENT other than 1'
             WHEN seqcycle THEN 'the sequence fenced_lock_fence has CYCLE set'
             WHEN seqmax < 2 ^ 62 THEN 'the sequence fenced_lock_fence has a low MAXVALUE'
             ELSE (SELECT min(CASE relkind WHEN 'S' THEN 'the sequence ' ELSE 'the table ' END
                       || relname || ' is UNLOGGED')
                   FROM pg_class WHERE relpersistence <> 'p' AND oid IN (seqrelid,
                       'public.fenced_lock_state'::regclass, 'public.fenced_lock_resource'::regclass))
        END
        FROM pg_sequence WHERE seqrelid = 'public.fenced_lock_fence'::regclass";
    let (allowed, flaw): (bool, Option<String>) = query_as(health).fetch_one(conn).await?;
    Ok(match flaw {
        Some(flaw) => Some(Problem::Objects(format!(
            "{flaw}, so a fence could repeat or fall"
        ))),
        None => (!allowed).then_some(Problem::Rights),
    })
}

fn needs_rights(role: &str, cause: &dyn std::fmt::Display) -> String {
    format!(
        "this role cannot create or use the fenced_lock objects ({cause}); have an owner run:\n{SCHEMA}\
         GRANT USAGE ON SCHEMA public TO {role};\n\
         GRANT USAGE, UPDATE ON SEQUENCE public.fenced_lock_fence TO {role};\n\
         GRANT SELECT, INSERT, UPDATE ON public.fenced_lock_state, public.fenced_lock_resource TO {role};"
    )
}
