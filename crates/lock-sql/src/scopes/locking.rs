//! Taking and freeing a scope's named locks.

use std::{future::pending, time::Duration};

use lock_core::{
    Cause, Fence, LockError, Mode, Result,
    backend::{FOREVER, check_name},
};
use sqlx::Database;

use super::{
    dialect::{Access, LockFailure, LockRequest, Locks, Outcome, Position, RECORD_POLL, Record},
    level::{Kind, Level},
    pool_share::MakeWay,
    scope::{Held, Raised, Scope, State},
};
use crate::{
    clock::Clock,
    error::{deadlock, failed, has_code},
};

impl<DB: Database> Level<'_, DB> {
    pub(super) async fn lock(&mut self, name: &str, mode: Mode, wait: Duration) -> Result<Fence> {
        check_name(name)?;
        if self.held(name).is_some() {
            let cause = Cause::from("this connection already holds it").permanent();
            return Err(self.scope.counted(deadlock(name, cause)));
        }
        let fence = self.take(name, mode, wait).await?;
        fence.ok_or_else(|| self.scope.counted(LockError::timed_out(name, wait)))
    }

    pub(super) async fn try_lock(&mut self, name: &str, mode: Mode) -> Result<Option<Fence>> {
        check_name(name)?;
        if self.held(name).is_some() {
            return Ok(None);
        }
        self.take(name, mode, Duration::ZERO).await
    }

    pub(super) async fn unlock(&mut self, name: &str) -> Result<()> {
        check_name(name)?;
        self.enter("unlock")?;
        let found = self.scope.held.iter().position(|held| held.name == name);
        if let Some(index) = found.filter(|index| *index >= self.first_own) {
            // On top of the stack, and still among this level's own.
            self.scope.held[index..].rotate_left(1);
            let top = self.scope.held.len() - 1;
            self.clean_up("unlock", async |scope| scope.free(top).await)
                .await?;
        }
        self.leave();
        Ok(())
    }

    /// `None` in an unusable scope, which can vouch for nothing.
    pub(super) fn held(&self, name: &str) -> Option<&Held> {
        let mut held = self.scope.held.iter().filter(|_| self.is_ready());
        held.find(|held| held.name == name)
    }

    async fn take(&mut self, name: &str, mode: Mode, wait: Duration) -> Result<Option<Fence>> {
        self.enter("lock")?;
        let now = self.scope.context.clock.now();
        let request = LockRequest {
            name,
            mode,
            deadline: (!wait.is_zero()).then(|| now + wait.min(FOREVER)),
            position: match self.kind {
                Kind::Session => Position::Session,
                Kind::Transaction if self.scope.is_fresh => Position::FreshTransaction,
                Kind::Transaction => Position::Transaction,
                Kind::Savepoint => Position::Savepoint,
            },
        };
        let taken = match self.scope.take(&request, self.depth).await {
            Ok(fence) => Ok(fence),
            Err(LockFailure::Refused(error)) => Err(self.scope.counted(error)),
            Err(LockFailure::Broken(error)) => {
                self.scope.state = State::Lost;
                return Err(self.scope.counted(error));
            }
        };
        self.leave();
        taken
    }
}

impl<DB: Database> Scope<DB> {
    async fn take(
        &mut self,
        request: &LockRequest<'_>,
        depth: usize,
    ) -> Result<Option<Fence>, LockFailure> {
        let (fence, record, settled) = loop {
            let Some((fence, record)) = self.wait(request).await? else {
                return Ok(None);
            };
            let (locks, clock) = (&mut *self.locks, &self.context.clock);
            let holds_nothing =
                self.held.is_empty() && (self.is_fresh || request.position == Position::Session);
            match settle(locks, &mut self.conn, request, fence, record, clock).await? {
                Some(settled) => break (fence, record, settled),
                None if request.time_left(clock.now()).is_zero() => return Ok(None),
                // Whoever has the record may be waiting for the name, which it can now have.
                None if holds_nothing => {}
                None => {
                    return Err(deadlock(
                        request.name,
                        "an open transaction keeps its fence record",
                    )
                    .into());
                }
            }
        };
        let record = match (record, settled) {
            (_, Record::Absent) => Raised::No,
            (Record::Pending, _) if request.position != Position::Session => {
                self.is_fresh = false;
                Raised::At(depth)
            }
            _ => Raised::ForGood,
        };
        let name = request.name.to_owned();
        self.held.push(Held {
            name,
            fence,
            record,
        });
        Ok(Some(fence))
    }

    /// Waits for the lock, without keeping the pool's last connection from a holder.
    async fn wait(
        &mut self,
        request: &LockRequest<'_>,
    ) -> Result<Option<(Fence, Record)>, LockFailure> {
        loop {
            let (context, is_in_pool, mut way) = (&*self.context, self.conn.is_in_pool(), None);
            let is_leased = request.deadline.is_some() && self.locks.is_leased(request.name);
            let crowded = Box::pin(async {
                if !is_in_pool {
                    return pending().await;
                }
                way = Some(
                    context
                        .share
                        .until_crowded(&context.pool, is_leased, &context.clock)
                        .await,
                );
            });
            match self.locks.lock(&mut self.conn, request, crowded).await? {
                Outcome::Granted(fence, record) => return Ok(Some((fence, record))),
                Outcome::TimedOut => return Ok(None),
                Outcome::Stopped => {}
            }
            if let Some(MakeWay::GiveUp) = way {
                self.conn
                    .permit
                    .iter_mut()
                    .for_each(|permit| permit.refuse());
                let cause = "waiting scopes have used up the pool, which a holder may need";
                return Err(LockError::at_capacity(request.name, context.share.size, cause).into());
            }
            self.conn.leave_pool(&context.pool);
        }
    }

    /// Frees the locks from `first` up.
    pub(super) async fn free(&mut self, first: usize) -> Result<()> {
        let held = self.held.split_off(first);
        if held.is_empty() {
            return Ok(());
        }
        let names: Vec<_> = held.iter().map(|held| &*held.name).collect();
        self.locks.unlock(&mut self.conn, &names).await
    }
}

/// Raises the record of a name that has just been granted, if that is still to do. It is locked
/// while an earlier holder's transaction is open. If that outlasts the wait, or the database's own
/// limit on one, the name is given back.
pub(super) async fn settle<DB: Database>(
    locks: &mut dyn Locks<DB>,
    conn: &mut DB::Connection,
    request: &LockRequest<'_>,
    fence: Fence,
    mut record: Record,
    clock: &Clock,
) -> Result<Option<Record>, LockFailure> {
    while record == Record::Pending {
        let (dialect, left) = (locks.dialect(), request.time_left(clock.now()));
        // Only in the server's own wait can it see a deadlock.
        let (resource, waits) = (dialect.resource(request.name), left > FOREVER / 2);
        let raised = dialect.raise(conn, Access { resource, fence }, waits).await;
        record = raised.map_err(|error| match has_code(&error, "40P01") {
            true => LockFailure::Broken(deadlock(request.name, error)),
            false => LockFailure::Broken(failed("lock", request.name)(error)),
        })?;
        if record == Record::Pending && (waits || left.is_zero()) {
            let freed = locks.unlock(conn, &[request.name]).await;
            return freed.map(|()| None).map_err(LockFailure::Broken);
        } else if record == Record::Pending {
            clock.sleep(left.min(RECORD_POLL)).await;
        }
    }
    Ok(Some(record))
}
