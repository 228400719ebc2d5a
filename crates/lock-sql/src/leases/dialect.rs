//! What leases ask of a database.

use std::time::Duration;

use async_trait::async_trait;
use lock_core::{Fence, Mode, backend::Events};

use super::{
    fault::Fault,
    rules::{Answer, Batch, Key},
};
use crate::{rows::Rows, token::Token};

/// One kind of server, with a locker's settings.
#[async_trait]
pub(crate) trait Server: Send + Sync + 'static {
    fn events(&self) -> Events;

    fn key(&self, name: &str, mode: Mode) -> Key;

    /// Opens a connection of the locker's own. A primary also checks the server and the objects.
    async fn open(&self, primary: bool) -> Result<Box<dyn Connection>, Fault>;

    /// Whether the server gives any answer to a new connection, even a refusal.
    async fn answers(&self) -> bool;

    /// Queries for the holders of `key`, the second for a role that is refused the first. Each row
    /// has whether it is a reader, and then as much as is known of its connection, user, host,
    /// program and process id.
    fn holders(&self, key: Key) -> [String; 2];

    /// Statements that end the wait marked with `token`, if it has begun.
    fn interrupt(&self, token: Token) -> String;

    /// A query that gives an [`IndexBuilds`] for the wait marked with `token`, on a server where
    /// a wait can hold one up.
    fn index_builds(&self, token: Token) -> Option<String>;
}

/// One of a locker's own connections. An error from it, other than a query's refusal, ends it.
#[async_trait]
pub(crate) trait Connection: Send {
    /// Whether it is behind a transaction-mode pooler.
    fn is_pooled(&self) -> bool;

    /// Tries and frees locks, and checks that the server still takes writes.
    async fn batch(&mut self, batch: &Batch) -> Result<Reply, Fault>;

    /// Waits in the server's queue, until `limit` or an interrupt of `token`.
    async fn wait(&mut self, key: Key, limit: Duration, token: Token) -> Result<Reply, Fault>;

    /// Runs statements, and leaves no transaction open.
    async fn query(&mut self, sql: &str) -> Result<Rows, Fault>;

    /// Frees its locks, and closes.
    async fn close(self: Box<Self>);
}

pub(crate) struct Reply {
    pub(crate) answer: Answer,
    /// The server sent its last word no sooner than this after the call.
    pub(crate) took: Duration,
}

impl Reply {
    /// For a job that did not wait.
    pub(crate) fn at_once(won: Vec<bool>, fence: Option<Fence>) -> Self {
        Self {
            answer: Answer::Done { won, fence },
            took: Duration::ZERO,
        }
    }
}

/// What the concurrent index builds of a database mean for one wait.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum IndexBuilds {
    None,
    Running,
    /// One of them waits for the waiter's transaction to end.
    Blocked,
}

impl IndexBuilds {
    /// From a row that is absent without a build, and otherwise says whether one is blocked.
    pub(crate) fn read(rows: &Rows) -> Self {
        match rows.int(0, 0) {
            Ok(0) => Self::Running,
            Ok(_) => Self::Blocked,
            Err(_) => Self::None,
        }
    }
}
