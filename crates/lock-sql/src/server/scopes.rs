//! A scope's locks on a server. They are on the scope's own connection, so that its work and its
//! locks end together, and the server can see a cycle of waits.

use std::time::Duration;

use async_trait::async_trait;
use lock_core::{
    Fence, LockError, Loss, Result,
    backend::{Events, Stopwatch},
};
use sqlx::{AssertSqlSafe, SqlSafeStr, pool::PoolConnection};
use tokio::time::Instant;

use super::{Conn, Fault, Server, ServerEngine, Waited, link::Request};
use crate::{
    Error,
    engine::{Dialect, Engine, LockFailure, PATIENCE, ScopeLock, Slot, Want},
};

/// A wait is made in slices that double, so that one whose caller has left ends by itself, and a
/// dead server is noticed. The first outlasts PostgreSQL's `deadlock_timeout`.
const FIRST_SLICE: Duration = Duration::from_secs(2);
const LONGEST_SLICE: Duration = Duration::from_secs(600);

#[async_trait]
impl<S: Server> Engine<S::Db> for ServerEngine<S> {
    fn events(&self) -> Events {
        S::EVENTS
    }

    fn dialect(&self) -> &dyn Dialect<S::Db> {
        &self.shared.server
    }

    async fn lock(
        &self,
        conn: &mut Conn<S>,
        want: Want<'_>,
    ) -> Result<Option<ScopeLock>, LockFailure> {
        let (name, wait) = (want.name, Stopwatch::start());
        let key = self.shared.server.key(name);
        let broken = |fault: Fault| LockFailure::Broken(fault.into_error("lock", Some(name)));
        match self.wait(conn, key, &want).await.map_err(broken)? {
            Waited::Granted => {}
            Waited::TimedOut => return Ok(None),
            Waited::Deadlock(cause) => {
                let (name, source) = (name.to_owned(), cause.into());
                return Err(LockError::Deadlock { name, source }.into());
            }
        }

        let (slot, fence) = match self.admit().await {
            Ok(admitted) => admitted,
            Err(fault) => {
                Fault::within(PATIENCE, S::unlock(conn, &[key]))
                    .await
                    .map_err(broken)?;
                return Err(fault.into_error("lock", Some(name)).into());
            }
        };
        // Had this connection died before the draw, a successor could have drawn a lower fence.
        Fault::within(PATIENCE, sqlx::Connection::ping(conn))
            .await
            .map_err(broken)?;
        S::EVENTS.granted(name, fence, wait.elapsed());
        Ok(Some(ScopeLock {
            name: name.to_owned(),
            fence,
            held: Stopwatch::start(),
            lease: None,
            _slot: Some(slot),
        }))
    }

    async fn unlock(&self, conn: &mut Conn<S>, locks: &[ScopeLock]) -> Result<()> {
        let (freed, otherwise) = match S::unlock(conn, &self.keys(locks)).await {
            Ok(freed) => (freed, Loss::Released),
            Err(_) => (Vec::new(), Loss::ConnectionLost),
        };
        let mut outcome = Ok(());
        for (index, lock) in locks.iter().enumerate() {
            let mut reason = Loss::Released;
            if freed.get(index) != Some(&true) {
                reason = otherwise;
                outcome = outcome.and(Err(LockError::not_held(
                    "unlock", &lock.name, lock.fence, reason,
                )));
            }
            ended::<S>(lock, reason);
        }
        outcome
    }

    async fn commit(
        &self,
        mut transaction: sqlx::Transaction<'_, S::Db>,
        locks: &[ScopeLock],
        first_own: usize,
    ) -> Result<(), Error> {
        let (server, keys) = (&self.shared.server, self.keys(locks));
        let (outer, own) = keys.split_at(first_own);
        // One round trip, and sqlx's own commit reports success for an aborted transaction. Dropping
        // `transaction` then queues a rollback that finds nothing to do.
        let commit = AssertSqlSafe(server.commit(outer, own)).into_sql_str();
        let Err(error) = server.run(&mut transaction, commit).await else {
            locks[first_own..]
                .iter()
                .for_each(|lock| ended::<S>(lock, Loss::Released));
            return Ok(());
        };
        let message = error.to_string();
        let mut locks = locks.iter().zip(&keys);
        Err(
            match locks.find(|(_, key)| message.contains(&key.to_string())) {
                Some((lock, _)) => {
                    LockError::not_held("commit", &lock.name, lock.fence, Loss::Released).into()
                }
                None => Error::Sqlx(error),
            },
        )
    }

    fn abandon(&self, conn: PoolConnection<S::Db>, locks: Vec<ScopeLock>) {
        // Closing needs no answer, and the server rolls back before it frees the locks.
        drop(conn.detach());
        locks
            .iter()
            .for_each(|lock| ended::<S>(lock, Loss::Released));
    }
}

impl<S: Server> ServerEngine<S> {
    /// Finds room and a fence for a lock that has been granted.
    async fn admit(&self) -> Result<(Slot, Fence), Fault> {
        let slot = self.shared.slots.take().map_err(Fault::broken)?;
        // On the link, because a draw inside a transaction is not durable until that commits.
        let draw = self.ask(|link| async move { link.ask(Request::Draw).await });
        Ok((slot, Fault::within(2 * PATIENCE, draw).await?))
    }

    async fn wait(
        &self,
        conn: &mut Conn<S>,
        key: S::Key,
        want: &Want<'_>,
    ) -> Result<Waited, Fault> {
        let deadline = Instant::now() + want.wait;
        if Fault::within(PATIENCE, S::try_lock(conn, key)).await? {
            return Ok(Waited::Granted);
        }
        if want.wait.is_zero() {
            return Ok(Waited::TimedOut);
        }
        S::EVENTS.waiting(want.name);
        let Some(seat) = self.waiting_room.enter(deadline - Instant::now()).await else {
            return Ok(Waited::TimedOut);
        };
        let (mut slice, mut reports) = (FIRST_SLICE, 0);
        let waited = loop {
            let span = slice.min(deadline - Instant::now());
            if span.is_zero() {
                break Waited::TimedOut;
            }
            let wait = self.shared.server.wait(conn, key, span);
            match Fault::within(span + PATIENCE, wait).await? {
                Waited::TimedOut => slice = LONGEST_SLICE.min(slice * 2),
                Waited::Deadlock(_) if reports + 1 < S::DEADLOCK_REPORTS => reports += 1,
                waited => break waited,
            }
        };
        seat.leave();
        Ok(waited)
    }

    fn keys(&self, locks: &[ScopeLock]) -> Vec<S::Key> {
        locks
            .iter()
            .map(|lock| self.shared.server.key(&lock.name))
            .collect()
    }
}

fn ended<S: Server>(lock: &ScopeLock, reason: Loss) {
    S::EVENTS.ended(&lock.name, lock.fence, reason, lock.held.elapsed());
}
