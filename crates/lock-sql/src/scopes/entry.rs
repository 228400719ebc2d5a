//! Where a locker's scopes begin.

use std::sync::Arc;

use lock_core::{Fence, Lease, LockError, Mark, Result, backend::FOREVER};
use sqlx::{Database, Pool};
use tokio::runtime::Handle;

use super::{
    Session, Transaction,
    borrowed::Borrowed,
    dialect::Enter,
    fences,
    level::Level,
    marks,
    pool_share::PoolShare,
    scope::{Context, Scope, State},
};
use crate::{clock::Clock, error::failed, room::Room};

pub(crate) struct Scopes<DB: Database> {
    context: Arc<Context<DB>>,
    namespace: String,
    enter: Enter<DB>,
}

impl<DB: Database> Scopes<DB> {
    pub(crate) fn new(
        pool: Pool<DB>,
        room: &Arc<Room>,
        clock: Clock,
        namespace: String,
        enter: Enter<DB>,
    ) -> Arc<Self> {
        let share = PoolShare::of(&pool, room);
        let context = Arc::new(Context { pool, share, clock });
        Arc::new(Self {
            context,
            namespace,
            enter,
        })
    }

    pub(crate) fn pool(&self) -> &Pool<DB> {
        &self.context.pool
    }

    pub(crate) async fn transaction<T, E>(
        &self,
        leases: &[&dyn Lease],
        work: impl AsyncFnOnce(&mut Transaction<'_, DB>) -> Result<T, E>,
    ) -> Result<T, E>
    where
        E: From<LockError> + From<sqlx::Error>,
    {
        let work = async |level: Level<'_, DB>| work(&mut Transaction(level)).await;
        self.run(async |mut outside| outside.transaction(leases, work).await)
            .await
    }

    pub(crate) async fn session<T, E>(
        &self,
        work: impl AsyncFnOnce(&mut Session<'_, DB>) -> Result<T, E>,
    ) -> Result<T, E>
    where
        E: From<LockError> + From<sqlx::Error>,
    {
        let work = async |level: Level<'_, DB>| work(&mut Session(level)).await;
        self.run(async |mut outside| outside.session(work).await)
            .await
    }

    pub(crate) async fn raise_mark(
        &self,
        lease: &dyn Lease,
        mark: Option<Mark>,
    ) -> Result<Option<Mark>> {
        let raise =
            async |level: Level<'_, DB>| marks::raise(level, &self.namespace, lease, mark).await;
        let raised = self
            .run(async |mut outside| outside.transaction(&[], raise).await)
            .await;
        raised.map_err(|error| marks::failure(error, lease.name()))
    }

    pub(crate) async fn check_fence_in(
        &self,
        conn: &mut DB::Connection,
        resource: &str,
        fence: Fence,
    ) -> Result<()> {
        let locks = (self.enter)()?;
        let check = async {
            let checked = fences::check(locks.dialect(), conn, resource, fence, false).await;
            if let Err(LockError::StaleFence { .. }) = checked
                && let Err(error) = locks.dialect().doom(conn).await
            {
                locks
                    .events()
                    .failed(&failed("check_fence", resource)(error));
            }
            checked
        };
        tokio::select! {
            biased;
            checked = check => checked,
            silence = locks.silence() => Err(silence),
        }
    }

    /// Takes `name` until the end of the caller's own transaction.
    #[cfg(feature = "postgres")]
    pub(crate) async fn lock_in(
        &self,
        conn: &mut DB::Connection,
        name: &str,
        waits: bool,
    ) -> Result<Option<Fence>> {
        use super::dialect::{LockFailure, LockRequest, Outcome, Position};

        lock_core::backend::check_name(name)?;
        let (mut locks, clock) = ((self.enter)()?, &self.context.clock);
        let request = LockRequest {
            name,
            mode: lock_core::Mode::Exclusive,
            position: Position::Callers,
            deadline: waits.then(|| clock.now() + FOREVER),
        };
        let silence = locks.silence();
        let take = async {
            let outcome = locks.lock(conn, &request, Box::pin(std::future::pending()));
            let Outcome::Granted(fence, record) = outcome.await? else {
                return Ok(None);
            };
            let settled = super::locking::settle(&mut *locks, conn, &request, fence, record, clock);
            Ok(settled.await?.map(|_| fence))
        };
        tokio::select! {
            biased;
            taken = take => taken.map_err(|(LockFailure::Refused(error) | LockFailure::Broken(error))| error),
            silence = silence => Err(silence),
        }
    }

    async fn run<T, E>(&self, work: impl AsyncFnOnce(Level<'_, DB>) -> Result<T, E>) -> Result<T, E>
    where
        E: From<LockError> + From<sqlx::Error>,
    {
        if self.pool().is_closed() {
            return Err(sqlx::Error::PoolClosed.into());
        }
        let locks = (self.enter)()?;
        let mut silence = locks.silence();
        let conn = tokio::select! {
            biased;
            conn = self.borrow() => conn?,
            silence = &mut silence => return Err(silence.into()),
        };
        let mut scope = Scope {
            context: Arc::clone(&self.context),
            conn,
            locks,
            held: Vec::new(),
            state: State::Ready(0),
            is_fresh: false,
            veto: None,
        };
        let silence = tokio::select! {
            biased;
            outcome = work(Level::outside(&mut scope)) => return outcome,
            silence = silence => silence,
        };
        scope.state = State::Lost;
        Err(silence.into())
    }

    async fn borrow(&self) -> sqlx::Result<Borrowed<DB>> {
        let Context { pool, share, clock } = &*self.context;
        let runtime = Handle::try_current().map_err(sqlx::Error::config)?;
        let patience = pool.options().get_acquire_timeout().min(FOREVER);
        let permit = share.permit(patience, clock).await;
        let permit = permit.ok_or(sqlx::Error::PoolTimedOut)?;
        Ok(Borrowed::new(pool.acquire().await?, permit, runtime))
    }
}
