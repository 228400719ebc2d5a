//! The task of one connection, which runs the jobs that the rules send it.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::time::timeout;

use super::{Driver, link::Link};
use crate::{
    leases::{
        dialect::{Connection, IndexBuilds, Reply},
        fault::Fault,
        rules::{Batch, Job, Key},
    },
    sync::lock,
    token::Token,
};

/// How long a connection gets to say goodbye.
const CLOSE_LIMIT: Duration = Duration::from_secs(1);

/// A query that is refused after this long has been waiting for a lock.
const STUCK: Duration = Duration::from_millis(200);
/// How long a new connection gets to show that the server is there.
const SIGN_OF_LIFE: Duration = Duration::from_secs(2);

impl Link {
    pub(super) fn start(self: &Arc<Self>, driver: &Arc<Driver>, primary: bool) {
        let run = Arc::clone(self).run(Arc::clone(driver), primary);
        let run = Box::pin(driver.tasks.track_future(run));
        self.task.spawn(driver.runtime.handle(), run);
    }

    async fn run(self: Arc<Self>, driver: Arc<Driver>, primary: bool) {
        let failed = |fault| driver.step(|rules, now| rules.failed(self.id, fault, now));
        let mut conn = match self.unless_closed(driver.server.open(primary)).await {
            None => return,
            Some(Ok(conn)) => conn,
            Some(Err(fault)) => {
                let is_unanswered = primary && matches!(fault, Fault::Broken(_));
                failed(fault);
                if is_unanswered {
                    driver.spawn(Arc::clone(&driver).tell_scopes_if_silent());
                }
                return;
            }
        };
        driver.step(|rules, now| rules.opened(self.id, conn.is_pooled(), now));

        while let Some(job) = self.unless_closed(self.next_job()).await {
            let work = async {
                match job {
                    Job::Batch(batch) => run_batch(&driver, &mut *conn, batch).await,
                    Job::Wait { key, limit } if primary => {
                        conn.wait(key, limit, Token::new()).await
                    }
                    Job::Wait { key, limit } => self.wait(&driver, &mut *conn, key, limit).await,
                }
            };
            match self.unless_closed(work).await {
                // In the middle of a statement, dropping the socket is the only way to close.
                None => return,
                Some(Err(fault)) => return failed(fault),
                Some(Ok(Reply { answer, took })) => {
                    driver.step(|rules, now| rules.answered(self.id, answer, took, now));
                }
            }
        }
        let _ = timeout(CLOSE_LIMIT, conn.close()).await;
    }

    async fn wait(
        &self,
        driver: &Arc<Driver>,
        conn: &mut dyn Connection,
        key: Key,
        limit: Duration,
    ) -> Result<Reply, Fault> {
        let token = Token::new();
        let stop = async {
            tokio::select! {
                () = self.interrupted() => {}
                () = driver.until_in_the_way(token, |builds| builds == IndexBuilds::Blocked) => {}
            }
        };
        let wait = conn.wait(key, limit, token);
        driver.interruptible(token, wait, stop).await.0
    }
}

async fn run_batch(
    driver: &Driver,
    conn: &mut dyn Connection,
    batch: Batch,
) -> Result<Reply, Fault> {
    let (began, mut stuck) = (Instant::now(), None);
    for (id, sql) in &batch.queries {
        let result = match stuck.clone() {
            Some(refusal) => Err(refusal),
            None => conn.query(sql).await,
        };
        match &result {
            // Each of the others could wait as long for the same table, and outlast the deadline.
            Err(Fault::Statement(_)) if began.elapsed() > STUCK => stuck = result.clone().err(),
            Ok(_) | Err(Fault::Statement(_)) => {}
            Err(fault) => return Err(fault.clone()),
        }
        let reply = lock(&driver.state).calls.remove(id);
        drop(reply.map(|reply| reply.send(result.map(|rows| (None, rows)))));
    }
    let before = began.elapsed();
    let reply = conn.batch(&batch).await?;
    Ok(Reply {
        took: before + reply.took,
        ..reply
    })
}

impl Driver {
    /// A server that is only slow or out of connections, or a pooler that is out of backends, may
    /// still be serving the scopes.
    pub(super) async fn tell_scopes_if_silent(self: Arc<Self>) {
        let has_scopes = lock(&self.state).rules.has_scopes();
        if has_scopes && timeout(SIGN_OF_LIFE, self.server.answers()).await != Ok(true) {
            let silence = std::mem::take(&mut lock(&self.state).silence);
            silence.cancel();
        }
    }
}
