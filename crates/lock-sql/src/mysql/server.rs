//! One locker's view of its MySQL or MariaDB server.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use lock_core::{Mode, backend::Events};
use sha2::{Digest, Sha256};
use sqlx::{MySql, MySqlConnection, MySqlPool};

use super::{
    leases::Own,
    scopes::MyScopes,
    setup::{self, Defaults},
    sql::{query, spell},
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

pub(super) struct My {
    pool: MySqlPool,
    timeout: Duration,
    /// The namespace and a NUL, hashed so far.
    prefix: Sha256,
    database: String,
    scopes: Arc<MyScopes>,
    /// The connection that was inspected, until it becomes the primary.
    first: Mutex<Option<MySqlConnection>>,
}

impl Inspected<MySql> for My {
    /// Only so that a connection which has silently died is found out in the end.
    const LONGEST_WAIT: Duration = Duration::from_secs(600);

    fn inspect(pool: MySqlPool, options: Options) -> BoxFuture<'static, Result<Self, Fault>> {
        Box::pin(async move {
            let mut conn = connect::open(&pool, true).await?;
            let defaults = Defaults::read(&mut conn).await?;
            let database = setup::check(&mut conn, &defaults).await?;
            Ok(Self {
                pool,
                timeout: options.session_timeout,
                prefix: Sha256::new()
                    .chain_update(&options.namespace)
                    .chain_update([0]),
                scopes: Arc::new(MyScopes::new(&database, &defaults, &options)),
                database,
                first: Mutex::new(Some(conn)),
            })
        })
    }

    fn is_pooled(&self) -> bool {
        false
    }

    fn scope_sql(&self) -> Arc<dyn LockSql<MySql>> {
        self.scopes.clone()
    }
}

#[async_trait]
impl Server for My {
    fn events(&self) -> Events {
        Events("mysql")
    }

    fn key(&self, name: &str, mode: Mode) -> Key {
        let hash = self.prefix.clone().chain_update(name).finalize().into();
        Key { hash, mode }
    }

    async fn open(&self, primary: bool) -> Result<Box<dyn Connection>, Fault> {
        let first = lock(&self.first).take();
        let needs_check = primary && first.is_none();
        let mut conn = match first {
            Some(conn) => conn,
            None => connect::open(&self.pool, primary).await?,
        };
        let defaults = Defaults::read(&mut conn).await?;
        if needs_check {
            setup::check(&mut conn, &defaults).await?;
        }
        let set_up = format!(
            "{}; SELECT CONNECTION_ID()",
            defaults.settings(self.timeout)
        );
        Ok(Box::new(Own {
            id: query(&mut conn, set_up).await?.int(0, 0)?,
            conn,
            flavour: defaults.flavour(),
            database: self.database.clone(),
        }))
    }

    async fn answers(&self) -> bool {
        connect::answers(&self.pool).await
    }

    /// Without the `PROCESS` privilege, the list has only this user's own connections.
    fn holders(&self, key: Key) -> [String; 2] {
        let held = format!("(SELECT IS_USED_LOCK({}) AS id LIMIT 1) held", spell(key));
        let detailed = format!(
            "SELECT 0, held.id, user, host FROM {held}
             LEFT JOIN information_schema.processlist USING (id) WHERE held.id IS NOT NULL"
        );
        [
            detailed,
            format!("SELECT 0, id FROM {held} WHERE id IS NOT NULL"),
        ]
    }

    /// A wait or a scope holds a named lock, whose name is its token.
    fn interrupt(&self, token: Token) -> String {
        format!("KILL QUERY IFNULL(IS_USED_LOCK('{token}'), 0); SELECT 1")
    }

    fn index_builds(&self, _: Token) -> Option<String> {
        None
    }
}
