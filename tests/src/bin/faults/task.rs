//! One task of a worker: it makes transfers and audits at random, and prints what it does.

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use lock_core::{
    Fence, KeepAlive, Lease, LockError, LockerExt, MarkStore, Permits, Result, SharedLocker,
};
use tokio::{
    task::yield_now,
    time::{Instant, sleep, timeout},
};

use crate::{
    LONG_WAIT, NAMES, TTL,
    bank::{Transfer, lock_name, random_branch},
    history::{Outcome, Role, Time, now},
    plan::Plan,
    teller::{Access, Failure, Pair, Scope, Teller, print_cancelled, stall},
};

pub(crate) const MILLI: Duration = Duration::from_millis(1);

pub(crate) struct Task {
    pub(crate) id: usize,
    pub(crate) locker: Arc<dyn MarkStore>,
    pub(crate) shared: Option<Arc<dyn SharedLocker>>,
    pub(crate) permits: Permits,
    pub(crate) teller: Arc<dyn Teller>,
    pub(crate) random: fastrand::Rng,
    pub(crate) plan: Arc<Plan>,
}

impl Task {
    pub(crate) async fn transfer(&mut self) {
        let transfer = Transfer::random(&mut self.random);
        let names = transfer.names.map(lock_name);
        if let Some(mut scope) = self.scope() {
            let limit = self.scope_limit();
            let done = within(limit, self.teller.transfer_in(&mut scope, transfer)).await;
            self.print_scope(Role::Writer, &transfer.names, scope, done.is_ok())
                .await;
            return print_outcome(transfer, done, true);
        }
        match self.random.u8(..10) {
            0..6 => {
                let Some((a, asked_a)) = self.acquire(&names[0], false).await else {
                    return;
                };
                let first = (asked_a, now());
                let Some((b, asked_b)) = self.acquire(&names[1], false).await else {
                    return;
                };
                self.under_leases(transfer, Pair([&*a, &*b]), [first, (asked_b, now())])
                    .await;
            }
            _ => {
                let (wait, asked) = (self.wait(), now());
                let set = timeout(wait, self.locker.acquire_all(&names)).await;
                let Some(set) = granted(asked, set.ok().map(|set| set.map(Some))).await else {
                    return;
                };
                let leases: Vec<_> = set.iter().collect();
                self.under_leases(transfer, Pair([leases[0], leases[1]]), [(asked, now()); 2])
                    .await;
            }
        }
    }

    /// Adds up a branch. It reads each account as soon as it has locked it, so that only the locks
    /// keep the earlier ones from changing.
    pub(crate) async fn audit(&mut self) {
        let branch = random_branch(&mut self.random);
        let total = if let Some(mut scope) = self.scope() {
            let limit = self.scope_limit();
            let total = within(limit, self.teller.audit_in(&mut scope, branch)).await;
            self.print_scope(Role::Reader, &branch, scope, total.is_ok())
                .await;
            total.ok()
        } else {
            let mut leases = Vec::new();
            let total = self.add_up(&branch, &mut leases).await;
            let held = self
                .end(
                    &branch,
                    &Vec::from_iter(leases.iter().map(|lease| &**lease)),
                )
                .await;
            total.filter(|_| held)
        };
        total.inspect(|total| println!("audit {total}"));
    }

    async fn add_up(&mut self, branch: &[usize], leases: &mut Vec<Box<dyn Lease>>) -> Option<i64> {
        let (mut total, barges) = (0, self.plan.flaw == "barge");
        for &account in branch {
            let name = lock_name(if barges { account + NAMES } else { account });
            let (lease, asked) = self.acquire(&name, true).await?;
            self.print_hold(
                Role::Reader,
                account,
                lease.fence(),
                (asked, now()),
                deadline(&*lease),
            );
            // Fenced, since a lock cannot keep out a writer that has lost its own.
            let seen = self.teller.read_one(account, &*lease, !barges).await;
            leases.push(lease);
            total += seen.ok()?.balance;
            stall(self.stall()).await;
        }
        Some(total)
    }

    pub(crate) fn wait(&mut self) -> Duration {
        if self.random.u8(..8) == 0 {
            MILLI
        } else {
            LONG_WAIT
        }
    }

    pub(crate) fn stall(&mut self) -> Duration {
        match self.random.u16(..1000) {
            0..5 => 2 * TTL,
            5..200 => MILLI,
            _ => Duration::ZERO,
        }
    }

    /// Gives the lease, and when it was asked for.
    async fn acquire(&mut self, name: &str, is_shared: bool) -> Option<(Box<dyn Lease>, Time)> {
        let (wait, yields, asked) = (self.wait(), self.random.usize(..4), now());
        let (acquire, try_acquire) = match self.shared.as_ref().filter(|_| is_shared) {
            Some(locker) => (locker.acquire_shared(name), locker.try_acquire_shared(name)),
            None => (self.locker.acquire(name), self.locker.try_acquire(name)),
        };
        let acquire = async { acquire.await.map(Some) };
        let lease = granted(
            asked,
            match self.random.u8(..20) {
                0..2 => Some(try_acquire.await),
                2 => drop_after(yields, try_acquire).await,
                3..5 => drop_after(yields, acquire).await,
                _ => timeout(wait, acquire).await.ok(),
            },
        )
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
        for ((lease, wait), name) in leases.0.into_iter().zip(waits).zip(transfer.names) {
            self.print_hold(Role::Writer, name, lease.fence(), wait, deadline(lease));
        }
        let seen = self
            .teller
            .read(transfer, leases, self.plan.flaw != "unfenced")
            .await;
        // Faults make few stale holders. To the bank, one that lets go and writes on is the same.
        // Unfenced reads show only where the next holder reads before that write, so make more such.
        let (odds, longest) = if self.plan.flaw == "unfenced" {
            (1, 40)
        } else {
            (5, 4)
        };
        let lets_go = self.random.u8(..odds) == 0;
        if lets_go {
            self.end(&transfer.names, &leases.0).await;
            stall(MILLI * self.random.u32(..longest)).await;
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
        let held = !lets_go && self.end(&transfer.names, &leases.0).await;
        print_outcome(transfer, written, held);
    }

    /// Stops relying on the leases, and says whether all were held until then.
    pub(crate) async fn end(&mut self, names: &[usize], leases: &[&dyn Lease]) -> bool {
        let ended = now();
        let verdicts = leases.iter().map(|lease| match self.random.u8(..4) {
            0 => lease.extend(),
            _ => lease.release(),
        });
        let verdicts = join_all(verdicts).await;
        let (mut lines, mut all_held) = (String::new(), true);
        for ((&name, &lease), verdict) in names.iter().zip(leases).zip(verdicts) {
            let held = match verdict {
                Err(LockError::NotHeld { .. }) => false,
                verdict => verdict.map(|()| true).unwrap(),
            };
            lines += &self.end_line(name, ended, deadline(lease), held);
            all_held &= held;
        }
        print!("{lines}");
        all_held
    }

    /// Sometimes, on a database.
    fn scope(&mut self) -> Option<Scope> {
        if matches!(&*self.plan.backend, "local" | "file") || self.random.u8(..10) >= 4 {
            return None;
        }
        let is_session = self.random.bool() && !self.plan.is_pooled();
        // A SQLite transaction that waits keeps the name's holder from writing.
        let is_brief = self.plan.backend == "sqlite" && !is_session;
        Some(Scope {
            is_session,
            wait: if is_brief { MILLI } else { self.wait() },
            stall: self.stall(),
            grants: Vec::new(),
            ended: 0,
        })
    }

    fn scope_limit(&mut self) -> Duration {
        match self.random.u8(..20) {
            0 => MILLI * self.random.u32(1..20),
            _ => 4 * LONG_WAIT,
        }
    }

    async fn print_scope(&self, role: Role, names: &[usize], scope: Scope, held: bool) {
        for (&name, (fence, asked, granted)) in names.iter().zip(scope.grants) {
            print!(
                "scope {}",
                self.grant(role, name, fence, (asked, granted), 0)
            );
            self.print_verdict(name, scope.ended, held);
        }
        if !held {
            sleep(MILLI).await;
        }
    }

    pub(crate) fn print_hold(
        &self,
        role: Role,
        name: usize,
        fence: Fence,
        wait: (Time, Time),
        deadline: Time,
    ) {
        print!("hold {}", self.grant(role, name, fence, wait, deadline));
    }

    /// The rest of a line that starts with `hold` or `scope`.
    pub(crate) fn grant(
        &self,
        role: Role,
        name: usize,
        fence: Fence,
        (asked, granted): (Time, Time),
        deadline: Time,
    ) -> String {
        let fence = match &*self.plan.flaw {
            "repeat" => fence.get() | 1,
            "fall" => i64::MAX as u64 - fence.get(),
            // In order, so that the checker finds the overlaps and not the unrelated counters.
            "split" | "barge" => granted as u64,
            _ => fence.get(),
        };
        let (id, role) = (self.id, role as u8);
        format!("{id} {role} {name} {fence} {asked} {granted} {deadline}\n")
    }

    /// Ends a hold whose lease is out of sight. A call that failed claims nothing, and cannot say
    /// when its lock ended.
    pub(crate) fn print_verdict(&self, name: usize, ended: Time, held: bool) {
        let deadline = if held { Time::MAX } else { 0 };
        print!("{}", self.end_line(name, ended, deadline, held));
    }

    fn end_line(&self, name: usize, ended: Time, deadline: Time, held: bool) -> String {
        let (id, held) = (self.id, u8::from(held));
        format!("end {id} {name} {ended} {deadline} {held}\n")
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

async fn within<T>(limit: Duration, scope: Access<'_, T>) -> Result<T, Failure> {
    let asked = now();
    let done = timeout(limit, scope).await;
    done.inspect_err(|_| print_cancelled(asked))
        .unwrap_or(Err(Failure::Unknown))
}

/// What a wait got, where `None` is one that was dropped.
pub(crate) async fn granted<T>(asked: Time, outcome: Option<Result<Option<T>>>) -> Option<T> {
    match outcome {
        Some(Ok(Some(granted))) => return Some(granted),
        Some(Ok(None) | Err(LockError::NotHeld { .. } | LockError::StaleFence { .. })) => {
            yield_now().await
        }
        Some(Err(error)) if error.is_transient() => sleep(5 * MILLI).await,
        Some(Err(error)) => panic!("{error}"),
        None => print_cancelled(asked),
    }
    None
}

/// Never later than the true deadline.
pub(crate) fn deadline(lease: &dyn Lease) -> Time {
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
