//! One locker's view of its MySQL or MariaDB server.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use lock_core::{Mode, backend::Events};
use sqlx::{MySql, MySqlConnection, MySqlPool};

use super::{
    leases::Own,
    scopes::MyScopes,
    setup::{self, Defaults},
    sql::{self, query},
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
    namespace: String,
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
                namespace: options.namespace.clone(),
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
        sql::key(&self.namespace, name, mode)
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

    fn holders(&self, key: Key) -> [String; 2] {
        sql::holders(key)
    }

    /// A wait or a scope holds a named lock, whose name is its token.
    fn interrupt(&self, token: Token) -> String {
        format!("KILL QUERY IFNULL(IS_USED_LOCK('{token}'), 0); SELECT 1")
    }

    fn index_builds(&self, _: Token) -> Option<String> {
        None
    }
}
