//! The logic that PostgreSQL and MySQL share.
//!
//! 1. All leases of a locker live on one connection, its [`link`], and end with it. A [`worker`]
//!    task owns that connection. It only tries and frees locks, in batches, and never drops a
//!    query unless it drops the connection too.
//! 2. A server lets a connection take its own lock again, so only the task that has a name's turn
//!    in the process may ask for it. It queues the unlock before it gives up the turn.
//! 3. A fence is drawn after its lock is taken, and handed out only once it is durable. The
//!    different names of one batch share one.
//! 4. The link's deadline counts from when a statement was sent, so it falls before the server's.

mod fault;
mod lease;
mod link;
mod pacing;
mod scopes;
mod waiting_room;
mod worker;

use std::{
    fmt::Display,
    hash::Hash,
    sync::{Arc, Mutex},
    time::Duration,
};

use async_trait::async_trait;
pub(crate) use fault::Fault;
use futures_util::future::BoxFuture;
use link::Link;
use lock_core::{Fence, Result, backend::Events};
use lock_local::NameQueue;
use pacing::Pacing;
use sqlx::{ConnectOptions, Database, Pool};
use tokio::time::Instant;
use waiting_room::WaitingRoom;

use crate::{
    Isolation,
    builder::Options,
    engine::{Dialect, Engine, PATIENCE, Slots},
    lock,
};

pub(crate) type Conn<S> = <<S as Server>::Db as Database>::Connection;

/// The SQL of named locks on one kind of server.
#[async_trait]
pub(crate) trait Server: Dialect<Self::Db> + Sized + 'static {
    type Db: Database;
    /// What the server calls a lock. It displays as text that is safe in SQL.
    type Key: Copy + Eq + Hash + Display + Send + Sync;
    /// What a link remembers between batches.
    type Memory: Send;

    const EVENTS: Events;
    /// How often one wait must be reported as a deadlock before that is believed.
    const DEADLOCK_REPORTS: u8;

    /// Learns what holds for every connection of `pool`, from a fresh one.
    async fn inspect(
        conn: &mut Conn<Self>,
        pool: &Pool<Self::Db>,
        options: &Options,
    ) -> Result<Self, Fault>;

    fn key(&self, name: &str) -> Self::Key;

    /// Makes `conn` a link: checks the server and the objects, sets the timeout, lifts the fence.
    async fn prepare(
        &self,
        conn: &mut Conn<Self>,
        timeout: Duration,
    ) -> Result<Self::Memory, Fault>;

    /// Tries and frees locks on a link, and then draws a durable fence if one was won or is wanted.
    async fn step(
        conn: &mut Conn<Self>,
        memory: &mut Self::Memory,
        batch: &Batch<Self::Key>,
    ) -> Result<Step, Fault>;

    async fn try_lock(conn: &mut Conn<Self>, key: Self::Key) -> sqlx::Result<bool>;

    /// Waits in the server's queue for at most `wait`. Unless this fails, the connection's
    /// transaction and settings are as before.
    async fn wait(
        &self,
        conn: &mut Conn<Self>,
        key: Self::Key,
        wait: Duration,
    ) -> sqlx::Result<Waited>;

    /// Says of each key whether it was held.
    async fn unlock(conn: &mut Conn<Self>, keys: &[Self::Key]) -> sqlx::Result<Vec<bool>>;

    /// Statements that commit and free `own`, after which a `ROLLBACK` does nothing. They fail first
    /// if the transaction is not whole, or, naming the key, if one of either list is not held.
    fn commit(&self, outer: &[Self::Key], own: &[Self::Key]) -> String;
}

/// No key appears twice, so the order in which a server takes them does not matter.
pub(crate) struct Batch<K> {
    pub(crate) take: Vec<K>,
    pub(crate) free: Vec<K>,
    pub(crate) draw: bool,
}

pub(crate) struct Step {
    pub(crate) won: Vec<bool>,
    pub(crate) freed: Vec<bool>,
    pub(crate) fence: Option<Fence>,
}

pub(crate) enum Waited {
    Granted,
    TimedOut,
    Deadlock(sqlx::Error),
}

/// What a locker shares with its workers and leases.
struct Shared<S: Server> {
    server: S,
    pool: Pool<S::Db>,
    timeout: Duration,
    slots: Slots,
    pacing: Pacing<S::Key>,
    /// The last failure to connect, and its time, until a connect succeeds.
    unreachable: Mutex<Option<(Instant, Fault)>>,
}

struct ServerEngine<S: Server> {
    shared: Arc<Shared<S>>,
    queue: NameQueue,
    link: Mutex<Link<S>>,
    waiting_room: WaitingRoom,
}

/// Builds the engine of a locker.
pub(crate) fn start<S: Server>(
    pool: Pool<S::Db>,
    options: Options,
) -> BoxFuture<'static, Result<Arc<dyn Engine<S::Db>>>> {
    let start = async move {
        let mut conn = open(&pool).await?;
        let server = Fault::within(3 * PATIENCE, S::inspect(&mut conn, &pool, &options)).await?;
        let waiting_room = WaitingRoom::new(&pool);
        let shared = Arc::new(Shared {
            server,
            pool,
            timeout: options.session_timeout,
            slots: Slots::new(options.max_held),
            pacing: Pacing::new(),
            unreachable: Mutex::default(),
        });
        let link = Link::spawn(&shared, Some(conn));
        link.ping().await?;
        let (queue, link) = (NameQueue::default(), Mutex::new(link));
        Ok(Arc::new(ServerEngine {
            shared,
            queue,
            link,
            waiting_room,
        }) as _)
    };
    Box::pin(async {
        start
            .await
            .map_err(|fault: Fault| fault.into_error("connect", None))
    })
}

impl<S: Server> ServerEngine<S> {
    /// Asks the link, and asks again on a new one if that turns out to have closed. Whatever the
    /// old one won has ended with it.
    async fn ask<T, F>(&self, mut request: impl FnMut(Link<S>) -> F) -> Result<T, Fault>
    where
        F: Future<Output = Result<T, Fault>>,
    {
        match request(self.link()).await {
            Err(Fault::Closed(_)) => request(self.link()).await,
            answer => answer,
        }
    }

    fn link(&self) -> Link<S> {
        let mut link = lock(&self.link);
        if link.status.fault().is_some() {
            *link = Link::spawn(&self.shared, None);
        }
        link.clone()
    }
}

/// Opens a connection as `pool` would, `after_connect` included, without taking one of its places.
pub(crate) async fn open<DB: Database>(pool: &Pool<DB>) -> Result<DB::Connection, Fault> {
    if pool.is_closed() {
        return Err(sqlx::Error::PoolClosed.into());
    }
    let patience = PATIENCE.min(pool.options().get_acquire_timeout());
    let options = pool.connect_options().as_ref().clone();
    let spare = (pool.options().clone())
        .min_connections(0)
        .max_lifetime(None)
        .idle_timeout(None)
        .acquire_timeout(patience)
        .connect_lazy_with(options.disable_statement_logging());
    match spare.acquire().await {
        Ok(conn) => Ok(conn.detach()),
        Err(sqlx::Error::PoolTimedOut) => Err(Fault::broken(format!(
            "the server is unreachable: it accepted no connection within {patience:?}"
        ))),
        Err(error) => Err(error.into()),
    }
}

/// The level of transactions, in SQL.
pub(crate) fn isolation_level(options: &Options, server_default: &str) -> &'static str {
    match options.isolation {
        None if server_default.eq_ignore_ascii_case("serializable") => "SERIALIZABLE",
        None | Some(Isolation::ReadCommitted) => "READ COMMITTED",
        Some(Isolation::RepeatableRead) => "REPEATABLE READ",
        Some(Isolation::Serializable) => "SERIALIZABLE",
    }
}

/// Whole milliseconds, rounded up: to a server, zero means no limit.
pub(crate) fn millis(span: Duration) -> u128 {
    span.as_nanos().div_ceil(1_000_000).max(1)
}
