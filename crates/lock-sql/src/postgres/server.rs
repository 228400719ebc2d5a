//! One locker's view of its PostgreSQL server.

use std::{
    sync::{Arc, Mutex, atomic::Ordering::SeqCst},
    time::Duration,
};

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use lock_core::{LockError, Mode, backend::Events};
use sqlx::{PgConnection, PgPool, Postgres};

use super::{
    fences::Counter,
    holders,
    leases::{Direct, Shared},
    pooled::Pooled,
    scopes::PgScopes,
    setup::{self, Defaults},
    sql::{key, tag},
};
use crate::{
    leases::{
        connect,
        dialect::{Connection, Server},
        fault::Fault,
        rules::Key,
    },
    options::Options,
    server::{Inspected, dialect::LockSql},
    sync::lock,
    token::Token,
};

pub(super) struct Pg {
    pool: PgPool,
    options: Options,
    shared: Arc<Shared>,
    /// For scopes that are direct, and behind a pooler.
    scopes: [Arc<PgScopes>; 2],
    /// The connection that was inspected, until it becomes the primary.
    first: Mutex<Option<PgConnection>>,
}

impl Inspected<Postgres> for Pg {
    /// A blocked statement has a snapshot, which holds up vacuum.
    const LONGEST_WAIT: Duration = Duration::from_secs(60);

    fn inspect(pool: PgPool, options: Options) -> BoxFuture<'static, Result<Self, Fault>> {
        Box::pin(async move {
            if let Some(schema) = &options.schema
                && (schema.is_empty() || schema.len() > 63 || schema.contains('\0'))
            {
                let cause = "a schema's name has 1 to 63 bytes, and no NUL";
                return Err(Fault::Unfit(LockError::misconfigured(
                    "schema", schema, cause,
                )));
            }
            let mut conn = connect::open(&pool, true).await?;
            let (database, objects) = setup::check(&mut conn, &options).await?;
            let is_pooled = match options.pooled {
                Some(is_pooled) => is_pooled,
                None => setup::is_pooled(&mut conn, &pool).await?,
            };
            let shared = Arc::new(Shared {
                database,
                application_name: holders::application_name(&pool),
                objects,
                defaults: Defaults::read(&mut conn).await?,
                timeout: options.session_timeout,
                counter: Counter::default(),
                is_pooled: is_pooled.into(),
            });
            Ok(Self {
                scopes: [false, true]
                    .map(|pooled| Arc::new(PgScopes::new(&shared, &options, pooled))),
                pool,
                options,
                shared,
                first: Mutex::new(Some(conn)),
            })
        })
    }

    fn is_pooled(&self) -> bool {
        self.shared.is_pooled()
    }

    fn scope_sql(&self) -> Arc<dyn LockSql<Postgres>> {
        self.scopes[usize::from(self.is_pooled())].clone()
    }
}

impl Pg {
    async fn reconnect(&self) -> Result<PgConnection, Fault> {
        let mut conn = connect::open(&self.pool, true).await?;
        let (database, objects) = setup::check(&mut conn, &self.options).await?;
        if objects.schema != self.shared.objects.schema {
            let why = format!(
                "its fenced_lock objects are now in the schema {:?}",
                objects.schema
            );
            return Err(Fault::unfit(&database, why));
        }
        if self.options.pooled.is_none() && !self.is_pooled() {
            let is_pooled = setup::is_pooled(&mut conn, &self.pool).await?;
            self.shared.is_pooled.fetch_or(is_pooled, SeqCst);
        }
        Ok(conn)
    }

    /// While the primary is direct, no other connection may lead to a pooler.
    async fn open_further(&self) -> Result<PgConnection, Fault> {
        let mut conn = connect::open(&self.pool, false).await?;
        let is_unsure = self.options.pooled.is_none() && !self.is_pooled();
        if is_unsure
            && setup::may_be_pooled(&mut conn).await?
            && setup::is_pooled(&mut conn, &self.pool).await?
        {
            return Err(Fault::moved());
        }
        Ok(conn)
    }
}

#[async_trait]
impl Server for Pg {
    fn events(&self) -> Events {
        Events("postgres")
    }

    fn key(&self, name: &str, mode: Mode) -> Key {
        key(&self.options.namespace, name, mode)
    }

    async fn open(&self, primary: bool) -> Result<Box<dyn Connection>, Fault> {
        let first = lock(&self.first).take();
        let conn = match first {
            Some(conn) => conn,
            None if primary => self.reconnect().await?,
            None => self.open_further().await?,
        };
        let shared = Arc::clone(&self.shared);
        Ok(match self.is_pooled() {
            true => Box::new(Pooled::new(conn, shared, primary).await?),
            false => Box::new(Direct::new(conn, shared, primary).await?),
        })
    }

    async fn answers(&self) -> bool {
        connect::answers(&self.pool).await
    }

    fn holders(&self, key: Key) -> [String; 2] {
        holders::queries(key)
    }

    // Both are asked as the role that logged in, which may see and signal its own backends.
    fn interrupt(&self, token: Token) -> String {
        format!(
            "SET LOCAL ROLE NONE; SELECT pg_cancel_backend(pid) FROM pg_stat_get_activity(NULL)
             WHERE wait_event = 'advisory' AND starts_with(query, '{}')",
            tag(token)
        )
    }

    fn index_builds(&self, token: Token) -> Option<String> {
        Some(format!(
            "SET LOCAL ROLE NONE;
             SELECT bool_or(EXISTS (SELECT FROM unnest(pg_blocking_pids(build.pid)) blocker,
                 pg_stat_get_activity(blocker) WHERE starts_with(query, '{}')))::int
             FROM pg_stat_progress_create_index build WHERE datname = current_database()",
            tag(token)
        ))
    }
}
