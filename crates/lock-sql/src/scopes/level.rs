//! One callback's view of its scope.

use lock_core::{LockError, Result};
use sqlx::Database;

use super::scope::{Scope, State};
use crate::options::PATIENCE;

pub(super) struct Level<'a, DB: Database> {
    pub(super) scope: &'a mut Scope<DB>,
    pub(super) kind: Kind,
    pub(super) depth: usize,
    /// The height of the stack of locks when this level began.
    pub(super) first_own: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    /// Or, at depth 0, the caller of the outermost callback.
    Session,
    Transaction,
    Savepoint,
}

impl<'a, DB: Database> Level<'a, DB> {
    pub(super) fn outside(scope: &'a mut Scope<DB>) -> Self {
        Self {
            scope,
            kind: Kind::Session,
            depth: 0,
            first_own: 0,
        }
    }

    pub(super) fn is_ready(&self) -> bool {
        self.scope.state == State::Ready(self.depth)
    }

    /// Starts a call, which must [`leave`](Self::leave) if the scope is to go on.
    pub(super) fn enter(&mut self, operation: &'static str) -> Result<()> {
        if !self.is_ready() {
            return Err(unusable(operation));
        }
        self.scope.state = State::InCall;
        Ok(())
    }

    pub(super) fn leave(&mut self) {
        self.scope.state = State::Ready(self.depth);
    }

    /// The level for a callback, inside a call.
    pub(super) fn inner(&mut self, kind: Kind) -> Level<'_, DB> {
        self.scope.state = State::Ready(self.depth + 1);
        Level {
            first_own: self.scope.held.len(),
            depth: self.depth + 1,
            scope: self.scope,
            kind,
        }
    }

    /// Takes the scope back from a callback that has returned, if that left it usable.
    pub(super) fn resume(&mut self, operation: &'static str) -> Result<()> {
        if self.scope.state != State::Ready(self.depth + 1) {
            return Err(unusable(operation));
        }
        self.scope.state = State::InCall;
        Ok(())
    }

    /// Runs a step of clean-up, whose failure means that the connection is of no more use.
    pub(super) async fn clean_up<T>(
        &mut self,
        operation: &'static str,
        step: impl AsyncFnOnce(&mut Scope<DB>) -> Result<T>,
    ) -> Result<T> {
        let clock = self.scope.context.clock.clone();
        let done = clock.within(PATIENCE, step(self.scope)).await;
        let done = done.unwrap_or_else(|| {
            let cause = format!("the database did not answer within {PATIENCE:?}");
            Err(LockError::backend_failed(operation, None, cause))
        });
        done.inspect_err(|_| self.scope.state = State::Lost)
    }

    /// Joins the work's outcome with that of the clean-up, and keeps the scope usable if that worked.
    pub(super) fn conclude<T, E: From<LockError>>(
        &mut self,
        outcome: Result<T, E>,
        cleaned: Result<()>,
    ) -> Result<T, E> {
        match cleaned {
            Ok(()) => self.leave(),
            Err(error) if outcome.is_ok() => return Err(error.into()),
            Err(error) => self.scope.locks.events().failed(&error),
        }
        outcome
    }
}

pub(super) fn unusable(operation: &'static str) -> LockError {
    let cause =
        "an earlier call in this scope was cancelled or failed half-way, so it cannot go on";
    LockError::backend_failed(operation, None, cause)
}
