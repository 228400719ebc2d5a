//! One task of a worker: it makes transfers at random, and prints what it does.

use std::{sync::Arc, time::Duration};

use lock_core::{KeepAlive, Lease, LockError, Locker, LockerExt, Result};
use tokio::{
    task::yield_now,
    time::{Instant, sleep, timeout},
};

use crate::{
    TTL,
    bank::{Transfer, lock_name},
    history::{Outcome, Time, now},
    teller::{Failure, Pair, Scope, Teller, stall},
};

const MILLI: Duration = Duration::from_millis(1);
/// Bounds the waits that are meant to succeed.
const LONG_WAIT: Duration = Duration::from_secs(15);

pub(crate) struct Task {
    pub(crate) id: usize,
    pub(crate) locker: Arc<dyn Locker>,
    pub(crate) teller: Arc<dyn Teller>,
    pub(crate) random: fastrand::Rng,
    pub(crate) backend: String,
    pub(crate) flaw: String,
}

impl Task {
    pub(crate) async fn attempt(&mut self) {
        let transfer = Transfer::random(&mut self.random);
        let names = transfer.names.map(lock_name);
        let has_scopes = !matches!(&*self.backend, "local" | "file");
        match self.random.u8(..10) {
            0..2 if has_scopes => self.in_scope(transfer, false).await,
            2..4 if has_scopes => self.in_scope(transfer, self.backend != "pgbouncer").await,
            0..7 => {
                let Some((a, asked_a)) = self.acquire(&names[0]).await else {
                    return;
                };
                let first = (asked_a, now());
                let Some((b, asked_b)) = self.acquire(&names[1]).await else {
                    return;
                };
                self.under_leases(transfer, Pair([&*a, &*b]), [first, (asked_b, now())])
                    .await;
            }
            _ => {
                let (wait, asked) = (self.wait(), now());
                let set = timeout(wait, self.locker.acquire_all(&names)).await;
                let Some(set) = granted(set.ok().map(|set| set.map(Some))).await else {
                    return;
                };
                let leases: Vec<_> = set.iter().collect();
                self.under_leases(transfer, Pair([leases[0], leases[1]]), [(asked, now()); 2])
                    .await;
            }
        }
    }

    fn wait(&mut self) -> Duration {
        if self.random.u8(..8) == 0 {
            MILLI
        } else {
            LONG_WAIT
        }
    }

    fn stall(&mut self) -> Duration {
        match self.random.u16(..1000) {
            0..5 => 2 * TTL,
            5..200 => MILLI,
            _ => Duration::ZERO,
        }
    }

    /// Gives the lease, and when it was asked for.
    async fn acquire(&mut self, name: &str) -> Option<(Box<dyn Lease>, Time)> {
        let (wait, yields, asked) = (self.wait(), self.random.usize(..4), now());
        let acquire = async { self.locker.acquire(name).await.map(Some) };
        let lease = granted(match self.random.u8(..20) {
            0..2 => Some(self.locker.try_acquire(name).await),
            2 => drop_after(yields, self.locker.try_acquire(name)).await,
            3..5 => drop_after(yields, acquire).await,
            _ => timeout(wait, acquire).await.ok(),
        })
        .await?;
        match self.random.u8(..10) {
            0 => Some((Box::new(KeepAlive::start(lease)), asked)),
            _ => Some((lease, asked)),
        }
    }

    /// `waits` has when each lease was asked for, and when it was granted.
    async fn under_leases(
        &mut self,
        transfer: Transfer,
        leases: Pair<'_>,
        waits: [(Time, Time); 2],
    ) {
        for (lease, wait) in leases.0.into_iter().zip(waits) {
            let fence = lease.fence().get() | u64::from(self.flaw == "repeat");
            self.print_hold(lease.name(), fence, wait, deadline(lease));
        }
        let seen = self
            .teller
            .read(transfer, leases, self.flaw != "unfenced")
            .await;
        // Faults make few stale holders. To the bank, one that lets go and writes on is the same.
        let lets_go = self.random.u8(..5) == 0;
        if lets_go {
            self.end(leases).await;
            stall(MILLI * self.random.u32(..4)).await;
        }
        stall(self.stall()).await;
        // It writes without a look at its leases, as a holder that has stalled would.
        let written = match seen {
            Ok(seen) => {
                self.teller
                    .write(transfer, leases, transfer.apply(seen))
                    .await
            }
            Err(failure) => Err(failure),
        };
        let held = !lets_go && self.end(leases).await;
        print_outcome(transfer, written, held);
    }

    /// Stops relying on the leases, and says whether both were held until then.
    async fn end(&mut self, leases: Pair<'_>) -> bool {
        let (ended, mut both_held) = (now(), true);
        for lease in leases.0 {
            let verdict = match self.random.u8(..4) {
                0 => lease.extend().await,
                _ => lease.release().await,
            };
            let held = match &verdict {
                Err(LockError::NotHeld { .. }) => false,
                verdict => verdict.as_ref().map(|()| true).unwrap(),
            };
            self.print_end(lease.name(), ended, deadline(lease), held);
            both_held &= held;
        }
        both_held
    }

    async fn in_scope(&mut self, transfer: Transfer, is_session: bool) {
        // A SQLite transaction that waits keeps the name's holder from writing.
        let is_brief = self.backend == "sqlite" && !is_session;
        let mut scope = Scope {
            transfer,
            is_session,
            wait: if is_brief { MILLI } else { self.wait() },
            stall: self.stall(),
            grants: Vec::new(),
            ended: 0,
        };
        let limit = match self.random.u8(..20) {
            0 => MILLI * self.random.u32(1..20),
            _ => 4 * LONG_WAIT,
        };
        let done = timeout(limit, self.teller.in_scope(&mut scope)).await;
        let done = done
            .inspect_err(|_| println!("cancelled"))
            .unwrap_or(Err(Failure::Unknown));
        for (name, (fence, asked, granted)) in transfer.names.into_iter().zip(scope.grants) {
            // A scope that failed claims nothing, and cannot say when its locks ended.
            let deadline = if done.is_ok() { Time::MAX } else { 0 };
            self.print_hold(&lock_name(name), fence.get(), (asked, granted), deadline);
            self.print_end(&lock_name(name), scope.ended, deadline, done.is_ok());
        }
        if done.is_err() {
            sleep(MILLI).await;
        }
        print_outcome(transfer, done, true);
    }

    fn print_hold(&self, name: &str, fence: u64, (asked, granted): (Time, Time), deadline: Time) {
        println!(
            "hold {} {name} {fence} {asked} {granted} {deadline}",
            self.id
        );
    }

    fn print_end(&self, name: &str, ended: Time, deadline: Time, held: bool) {
        println!(
            "end {} {name} {ended} {deadline} {}",
            self.id,
            u8::from(held)
        );
    }
}

fn print_outcome(transfer: Transfer, written: Result<(), Failure>, held: bool) {
    let outcome = match written {
        Ok(()) => Outcome::Acknowledged,
        Err(Failure::Refused) if held => Outcome::RefusedWhileHeld,
        Err(Failure::Refused) => Outcome::Refused,
        Err(Failure::Unknown) => return,
    };
    println!("transfer {} {}", transfer.id, outcome as u8);
}

/// What a wait got, where `None` is one that was dropped.
async fn granted<T>(outcome: Option<Result<Option<T>>>) -> Option<T> {
    match outcome {
        Some(Ok(Some(granted))) => return Some(granted),
        Some(Ok(None) | Err(LockError::NotHeld { .. })) => yield_now().await,
        Some(Err(error)) if error.is_transient() => sleep(5 * MILLI).await,
        Some(Err(error)) => panic!("{error}"),
        None => println!("cancelled"),
    }
    None
}

/// Never later than the true deadline.
fn deadline(lease: &dyn Lease) -> Time {
    let Some(deadline) = lease.deadliner().map(|lease| lease.deadline()) else {
        return Time::MAX;
    };
    let (time, instant) = (now(), Instant::now());
    time + (deadline - instant).as_nanos() as Time - (instant - deadline).as_nanos() as Time
}

/// Drops `future` after this task has yielded so many times.
async fn drop_after<T>(yields: usize, future: impl Future<Output = T>) -> Option<T> {
    tokio::select! {
        biased;
        output = future => Some(output),
        () = async { for _ in 0..yields { yield_now().await } } => None,
    }
}
