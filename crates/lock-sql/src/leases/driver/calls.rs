//! Asking the locker's connections for something other than a lock.

use std::{pin::pin, sync::Arc, time::Duration};

use lock_core::Fence;
use tokio::sync::oneshot;

use super::{CallResult, Driver, Sender};
use crate::{
    leases::{
        dialect::IndexBuilds,
        fault::Fault,
        rules::{Call, Id, LinkId, Rules},
    },
    rows::Rows,
    token::Token,
};

/// How often a wait looks whether it is in somebody's way. PostgreSQL takes a second to choose
/// between the wait and an index build that it blocks.
pub(crate) const WATCH_INTERVAL: Duration = Duration::from_millis(250);

impl Driver {
    pub(crate) async fn ping(self: &Arc<Self>) -> Result<(), Fault> {
        let ping = self.ask(Sender::Runtime, |rules| rules.call(Call::Ping));
        ping.await.map(drop)
    }

    /// Proves that `link` had its locks at some moment after this call began.
    pub(crate) async fn confirm(self: &Arc<Self>, link: LinkId) -> Result<(), Fault> {
        let ping = self.ask(Sender::Runtime, |rules| rules.confirm(link));
        ping.await.map(drop)
    }

    /// A durable fence. It is in order only if its lock is held both before and after this call.
    pub(crate) async fn draw(self: &Arc<Self>) -> Result<Fence, Fault> {
        let draw = self.ask(Sender::ThisThread, |rules| rules.call(Call::Draw));
        let (fence, _) = draw.await?;
        fence.ok_or_else(|| Fault::broken("no fence was drawn"))
    }

    pub(crate) async fn query(self: &Arc<Self>, sql: String) -> Result<Rows, Fault> {
        let query = self.ask(Sender::ThisThread, |rules| {
            rules.call(Call::Query(sql.into()))
        });
        Ok(query.await?.1)
    }

    /// Resolves once the index builds are such that the wait marked with `token` must end.
    pub(crate) async fn until_in_the_way(
        self: &Arc<Self>,
        token: Token,
        is_in_the_way: impl Fn(IndexBuilds) -> bool,
    ) {
        if self.server.index_builds(token).is_none() {
            return std::future::pending().await;
        }
        loop {
            self.clock.sleep(WATCH_INTERVAL).await;
            if is_in_the_way(self.index_builds(token).await) {
                return;
            }
        }
    }

    pub(crate) async fn index_builds(self: &Arc<Self>, token: Token) -> IndexBuilds {
        let Some(sql) = self.server.index_builds(token) else {
            return IndexBuilds::None;
        };
        IndexBuilds::read(&self.query(sql).await.unwrap_or_default())
    }

    /// Runs the `wait` that is marked with `token`, and interrupts it if `stop` comes first.
    ///
    /// An interrupt that comes early is lost, so it is repeated. One that comes late would hit the
    /// next statement, so this returns only after the last has been answered.
    pub(crate) async fn interruptible<T, S>(
        self: &Arc<Self>,
        token: Token,
        wait: impl Future<Output = T>,
        stop: impl Future<Output = S>,
    ) -> (T, Option<S>) {
        let mut wait = pin!(wait);
        let stopped = tokio::select! {
            biased;
            done = &mut wait => return (done, None),
            stopped = stop => stopped,
        };
        let mut pause = Duration::from_millis(2);
        loop {
            let _ = self.query(self.server.interrupt(token)).await;
            if let Some(done) = self.clock.within(pause, &mut wait).await {
                return (done, Some(stopped));
            }
            pause = WATCH_INTERVAL.min(pause * 2);
        }
    }

    async fn ask(
        self: &Arc<Self>,
        sender: Sender,
        call: impl FnOnce(&mut Rules) -> Id,
    ) -> CallResult {
        let (reply, answer) = oneshot::channel();
        let id = self.step_state(sender, |rules, _, calls, _| {
            let id = call(rules);
            calls.insert(id, reply);
            id
        });
        let unanswered = Unanswered(self, id);
        let answer = answer.await;
        std::mem::forget(unanswered);
        answer.unwrap_or_else(|_| Err(Fault::ended()))
    }
}

/// Withdraws a call that is dropped, so that none piles up behind a silent server.
struct Unanswered<'a>(&'a Arc<Driver>, Id);

impl Drop for Unanswered<'_> {
    fn drop(&mut self) {
        let Self(driver, id) = *self;
        driver.step_state(Sender::Runtime, |rules, _, calls, _| {
            rules.withdraw(id);
            calls.remove(&id)
        });
    }
}
