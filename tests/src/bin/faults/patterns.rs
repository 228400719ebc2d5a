//! The tasks that hold permits, run periodic jobs and lead.

use std::{
    sync::atomic::{AtomicI64, Ordering::Relaxed},
    time::{Duration, UNIX_EPOCH},
};

use lock_core::{Lease, LockError, LockerExt, OncePer};
use tokio::time::{sleep, timeout};

use crate::{
    PERMITS,
    history::{Role, now},
    task::{Task, deadline, granted},
    teller::stall,
};

pub(crate) const EXPORTS: &str = "exports";
const LEADER: &str = "leader";
/// One that is often due, and one whose mark has to outlast the faults.
const JOBS: [&str; 2] = ["often", "hourly"];
const HOUR: Duration = Duration::from_secs(3600);

/// Every lock that these tasks take.
pub(crate) fn lock_names() -> impl Iterator<Item = String> {
    let slots = (0..PERMITS).map(|slot| slot.to_string());
    let parts = slots.chain(["queue", "entry"].map(String::from));
    let permits = parts.map(|part| format!("fenced-lock/permits/{part}/{EXPORTS}"));
    permits.chain([LEADER, JOBS[0], JOBS[1]].map(String::from))
}

impl Task {
    pub(crate) async fn hold_permit(&mut self) {
        let (wait, tries, asked) = (self.wait(), self.random.u8(..8) == 0, now());
        let permit = timeout(wait, async {
            match tries {
                true => self.permits.try_acquire().await,
                false => self.permits.acquire().await.map(Some),
            }
        });
        if let Some(permit) = granted(asked, permit.await.ok()).await {
            let (slot, fence) = (permit.slot(), permit.fence());
            self.print_hold(Role::Permit, slot, fence, (asked, now()), deadline(&permit));
            // Mostly longer than the rest, so that others have to wait.
            stall(self.plan.rest.mul_f64(self.random.f64() * 3.0)).await;
            self.end(&[slot], &[&permit]).await;
        }
        self.rest().await;
    }

    pub(crate) async fn run_job(&mut self) {
        let job = self.random.usize(..JOBS.len());
        let (name, period) = (JOBS[job], [self.plan.rest * 5 / 2, HOUR][job]);
        let (time, wait) = (self.stall(), self.wait());
        let period_now = || UNIX_EPOCH.elapsed().unwrap().as_nanos() / period.as_nanos();
        let (called, ended) = (now(), AtomicI64::new(0));
        let (called_in, mut began_in) = (period_now(), 0);
        let work = async |fence| {
            began_in = period_now();
            ended.store(now(), Relaxed);
            self.print_hold(Role::Job, job, fence, (called, ended.load(Relaxed)), 0);
            stall(time).await;
            ended.store(now(), Relaxed);
            Ok::<_, LockError>(())
        };
        let call = timeout(wait, async {
            match &*self.plan.flaw {
                "forget" => self.locker.try_with_lock(name, work).await,
                _ => self.locker.once_per(name, period, work).await,
            }
        });
        let succeeded = granted(called, call.await.ok()).await.is_some();
        if let ended @ 1.. = ended.into_inner() {
            self.print_verdict(job, ended, succeeded);
        }
        // A call that spans two periods may count for either.
        if succeeded && called_in == began_in {
            println!("run {job} {called_in} {called} {}", now());
        }
        self.rest().await;
    }

    /// Leads for a while, however many terms that takes, and steps down.
    pub(crate) async fn lead(&mut self) {
        let (beats, wait, called) = (self.random.u8(1..40), self.wait(), now());
        // When the latest term last acted as the leader.
        let acted = AtomicI64::new(0);
        let term = async |fence| {
            let (elected, deposed) = (now(), acted.load(Relaxed));
            if deposed != 0 {
                self.print_verdict(0, deposed, false);
            }
            self.print_hold(Role::Leader, 0, fence, (called.max(deposed), elected), 0);
            acted.store(elected, Relaxed);
            for _ in 0..beats {
                sleep(self.plan.rest / 20).await;
                acted.store(now(), Relaxed);
            }
            Ok::<_, LockError>(Some(()))
        };
        let outcome = timeout(wait, self.locker.lead(LEADER, &term)).await;
        // Terms that were lost are no part of the last wait.
        let stood = called.max(acted.load(Relaxed));
        let stepped_down = granted(stood, outcome.ok()).await.is_some();
        if let acted @ 1.. = acted.into_inner() {
            self.print_verdict(0, acted, stepped_down);
        }
        self.rest().await;
    }

    async fn rest(&mut self) {
        sleep(self.plan.rest.mul_f64(self.random.f64() * 2.0)).await;
    }
}
