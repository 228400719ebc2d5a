//! A worker's ways to the bank: through the supervisor, or through its database.

use std::time::Duration;

use futures_util::future::BoxFuture;
use lock_core::{Fence, Lease, Leases, LockError};
use lock_sql::{Error, SqlLocker};
use lock_tests::sql::Db;
use tokio::sync::{Mutex, mpsc};

use crate::{
    LONG_WAIT,
    bank::{Account, BRANCH, Transfer, lock_name},
    history::{Time, now},
    sql_bank,
};

/// The leases on a transfer's two names.
#[derive(Clone, Copy)]
pub(crate) struct Pair<'a>(pub(crate) [&'a dyn Lease; 2]);

impl Leases for Pair<'_> {
    fn leases(&self) -> impl Iterator<Item = &dyn Lease> + Send {
        self.0.iter().map(|lease| *lease as &dyn Lease)
    }
}

/// Why an access did not succeed.
pub(crate) enum Failure {
    /// For a stale fence, and so nothing was saved.
    Refused,
    /// A write may or may not have been saved.
    Unknown,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::Lock(LockError::StaleFence { .. }) => Self::Refused,
            Error::Lock(
                error @ (LockError::Unsupported { .. }
                | LockError::Misconfigured { .. }
                | LockError::NameRejected { .. }),
            ) => panic!("{error}"),
            _ => Self::Unknown,
        }
    }
}

pub(crate) type Access<'a, T> = BoxFuture<'a, Result<T, Failure>>;

/// Work under the locks of a transaction or a session, which checks no fence.
pub(crate) struct Scope {
    pub(crate) is_session: bool,
    pub(crate) wait: Duration,
    pub(crate) stall: Duration,
    /// Each fence that it got, with when it asked and when it was granted.
    pub(crate) grants: Vec<(Fence, Time, Time)>,
    /// The last time at which it relied on its locks.
    pub(crate) ended: Time,
}

impl Scope {
    async fn lock(
        &mut self,
        lock: impl Future<Output = lock_core::Result<Fence>>,
    ) -> Result<(), Error> {
        let asked = now();
        let fence = lock.await.inspect_err(|error| {
            if matches!(error, LockError::TimedOut { .. }) && self.wait == LONG_WAIT {
                print_cancelled(asked);
            }
        })?;
        self.ended = now();
        self.grants.push((fence, asked, self.ended));
        Ok(())
    }

    async fn work(&mut self) {
        stall(self.stall).await;
        self.ended = now();
    }
}

pub(crate) fn print_cancelled(asked: Time) {
    println!("cancelled {}", now() - asked);
}

pub(crate) async fn stall(time: Duration) {
    if time.is_zero() {
        tokio::task::yield_now().await;
    } else {
        tokio::time::sleep(time).await;
    }
}

pub(crate) trait Teller: Send + Sync {
    fn read<'a>(
        &'a self,
        transfer: Transfer,
        leases: Pair<'a>,
        fenced: bool,
    ) -> Access<'a, [Account; 2]>;

    fn write<'a>(
        &'a self,
        transfer: Transfer,
        leases: Pair<'a>,
        accounts: [Account; 2],
    ) -> Access<'a, ()>;

    fn read_one<'a>(
        &'a self,
        name: usize,
        lease: &'a dyn Lease,
        fenced: bool,
    ) -> Access<'a, Account>;

    fn transfer_in<'a>(&'a self, _: &'a mut Scope, _: Transfer) -> Access<'a, ()> {
        unreachable!("only a database has scopes")
    }

    /// The total of a branch, under shared locks.
    fn audit_in<'a>(&'a self, _: &'a mut Scope, _: [usize; BRANCH]) -> Access<'a, i64> {
        unreachable!("only a database has scopes")
    }
}

/// Asks the supervisor, for one task.
pub(crate) struct Remote {
    pub(crate) task: usize,
    /// The numbers of each answer, the first of which is 0 for a refusal.
    pub(crate) answers: Mutex<mpsc::UnboundedReceiver<Vec<i64>>>,
}

impl Remote {
    async fn ask(&self, verb: &str, question: String) -> Result<Vec<i64>, Failure> {
        println!("{verb} {} {question}", self.task);
        let mut answer = self.answers.lock().await.recv().await.expect("an answer");
        (answer.remove(0) == 1)
            .then_some(answer)
            .ok_or(Failure::Refused)
    }
}

impl Teller for Remote {
    fn read_one<'a>(
        &'a self,
        name: usize,
        lease: &'a dyn Lease,
        fenced: bool,
    ) -> Access<'a, Account> {
        let fence = if fenced { lease.fence().get() } else { 0 };
        Box::pin(async move {
            let answer = self.ask("read", format!("{name} {fence}")).await?;
            Ok(Account {
                balance: answer[0],
                moves: answer[1],
            })
        })
    }

    fn read<'a>(
        &'a self,
        transfer: Transfer,
        Pair([a, b]): Pair<'a>,
        fenced: bool,
    ) -> Access<'a, [Account; 2]> {
        Box::pin(async move {
            Ok([
                self.read_one(transfer.names[0], a, fenced).await?,
                self.read_one(transfer.names[1], b, fenced).await?,
            ])
        })
    }

    fn write<'a>(
        &'a self,
        transfer: Transfer,
        leases: Pair<'a>,
        accounts: [Account; 2],
    ) -> Access<'a, ()> {
        let mut question = transfer.id.to_string();
        for (lease, Account { balance, moves }) in leases.leases().zip(accounts) {
            question += &format!(" {} {} {balance} {moves}", lease.name(), lease.fence());
        }
        Box::pin(async { self.ask("write", question).await.map(drop) })
    }
}

impl<DB: Db> Teller for SqlLocker<DB> {
    fn read_one<'a>(
        &'a self,
        name: usize,
        lease: &'a dyn Lease,
        fenced: bool,
    ) -> Access<'a, Account> {
        Box::pin(async move {
            let seen = if fenced {
                self.with_fenced_transaction(lease, async |tx| read::<DB>(tx, name).await)
                    .await
            } else {
                self.with_transaction(async |tx| read::<DB>(tx, name).await)
                    .await
            };
            Ok(seen?)
        })
    }

    fn read<'a>(
        &'a self,
        transfer: Transfer,
        leases: Pair<'a>,
        fenced: bool,
    ) -> Access<'a, [Account; 2]> {
        Box::pin(async move {
            let seen: Result<_, Error> = if fenced {
                self.with_fenced_transaction(&leases, async |tx| {
                    Ok(sql_bank::read_both::<DB>(tx, transfer).await?)
                })
                .await
            } else {
                self.with_transaction(async |tx| Ok(sql_bank::read_both::<DB>(tx, transfer).await?))
                    .await
            };
            Ok(seen?)
        })
    }

    fn write<'a>(
        &'a self,
        transfer: Transfer,
        leases: Pair<'a>,
        accounts: [Account; 2],
    ) -> Access<'a, ()> {
        Box::pin(async move {
            let written: Result<_, Error> = if transfer.id % 2 == 0 {
                self.with_fenced_transaction(&leases, async |tx| {
                    Ok(sql_bank::write::<DB>(tx, transfer, accounts).await?)
                })
                .await
            } else {
                // As a service would that was sent the fences.
                let fences = leases
                    .0
                    .map(|lease| (lease.name().to_owned(), lease.fence()));
                self.with_transaction(async |tx| {
                    for (name, fence) in fences {
                        tx.check_fence(&name, fence).await?;
                    }
                    Ok(sql_bank::write::<DB>(tx, transfer, accounts).await?)
                })
                .await
            };
            Ok(written?)
        })
    }

    fn audit_in<'a>(&'a self, scope: &'a mut Scope, branch: [usize; BRANCH]) -> Access<'a, i64> {
        // Sessions and transactions have the same methods, and no trait in common.
        macro_rules! audit {
            ($conn:ident) => {{
                let mut total = 0;
                for account in branch {
                    let (name, wait) = (lock_name(account), scope.wait);
                    scope
                        .lock(async {
                            if wait == LONG_WAIT {
                                return $conn.lock_shared(&name).await;
                            }
                            let fence = $conn.try_lock_shared(&name).await?;
                            fence.ok_or_else(|| LockError::timed_out(&name, wait))
                        })
                        .await?;
                    total += read::<DB>($conn, account).await?.balance;
                    scope.work().await;
                }
                Ok::<_, Error>(total)
            }};
        }
        Box::pin(async move {
            Ok(if scope.is_session {
                self.with_session(async |session| audit!(session)).await?
            } else {
                self.with_transaction(async |tx| audit!(tx)).await?
            })
        })
    }

    fn transfer_in<'a>(&'a self, scope: &'a mut Scope, transfer: Transfer) -> Access<'a, ()> {
        let wait = scope.wait;
        Box::pin(async move {
            let done: Result<_, Error> = if scope.is_session {
                self.with_session(async |session| {
                    for name in transfer.names {
                        scope
                            .lock(session.lock_timeout(&lock_name(name), wait))
                            .await?;
                    }
                    let seen = session.with_transaction(async |tx| {
                        Ok::<_, Error>(sql_bank::read_both::<DB>(tx, transfer).await?)
                    });
                    let accounts = transfer.apply(seen.await?);
                    scope.work().await;
                    session
                        .with_transaction(async |tx| {
                            Ok(sql_bank::write::<DB>(tx, transfer, accounts).await?)
                        })
                        .await
                })
                .await
            } else {
                self.with_transaction(async |tx| {
                    for name in transfer.names {
                        scope.lock(tx.lock_timeout(&lock_name(name), wait)).await?;
                    }
                    let accounts = transfer.apply(sql_bank::read_both::<DB>(tx, transfer).await?);
                    scope.work().await;
                    Ok(sql_bank::write::<DB>(tx, transfer, accounts).await?)
                })
                .await
            };
            Ok(done?)
        })
    }
}

async fn read<DB: Db>(conn: &mut DB::Connection, name: usize) -> Result<Account, Error> {
    Ok(sql_bank::read::<DB>(conn, name).await?)
}
