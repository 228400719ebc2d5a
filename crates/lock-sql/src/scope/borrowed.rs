use std::{mem, sync::Arc};

use lock_core::Result;
use sqlx::{Database, Pool, pool::PoolConnection};
use tokio::runtime::Handle;

use super::frame::{Frame, State, unusable};
use crate::engine::Engine;

/// A scope's connection. Dropped, it goes back to the pool only if every call on it finished.
pub(crate) struct Borrowed<DB: Database> {
    conn: Option<PoolConnection<DB>>,
    state: State<DB>,
    runtime: Handle,
}

impl<DB: Database> Borrowed<DB> {
    pub(crate) async fn from_pool(
        pool: &Pool<DB>,
        engine: &Arc<dyn Engine<DB>>,
    ) -> sqlx::Result<Self> {
        let runtime = Handle::try_current().map_err(sqlx::Error::config)?;
        Ok(Self {
            conn: Some(pool.acquire().await?),
            state: State {
                engine: Arc::clone(engine),
                locks: Vec::new(),
                depth: 0,
            },
            runtime,
        })
    }

    pub(crate) fn frame(&mut self) -> Result<Frame<'_, DB>> {
        let conn = self.conn.as_deref_mut().ok_or_else(|| unusable("begin"))?;
        Ok(Frame::new(conn, &mut self.state))
    }
}

impl<DB: Database> Drop for Borrowed<DB> {
    fn drop(&mut self) {
        // sqlx panics if a pool's connection is dropped outside a runtime.
        let _runtime = Handle::try_current().is_err().then(|| self.runtime.enter());
        if let Some(conn) = self.conn.take()
            && self.state.depth > 0
        {
            let locks = mem::take(&mut self.state.locks);
            self.state.engine.abandon(conn, locks);
        }
    }
}
