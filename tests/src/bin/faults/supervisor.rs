//! The course of a run: faults at even steps of its grants, and then the search for leftovers.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::future::join_all;
use lock_tests::PATIENCE;
use tokio::time::{Instant, sleep, timeout};

use crate::{
    history::{Fault, FaultKind, History, Role, now},
    plan::Plan,
    stage::Stage,
    watcher::Order,
};

const PROGRESS_INTERVAL: Duration = Duration::from_secs(30);

pub(crate) async fn run(plan: &Plan) -> History {
    let history = Arc::new(Mutex::new(History::default()));
    let mut stage = Stage::set_up(plan, &history).await;
    if let Err(role) = inflict_faults(plan, &mut stage, &history).await {
        let stuck = format!("{role:?}: the run got stuck");
        history.lock().unwrap().add_leftover(stuck);
    }
    if let Err(leftover) = wind_down(&stage, &history).await {
        history.lock().unwrap().add_leftover(leftover.to_owned());
    }
    // A worker that is still at work would change the books.
    for watcher in stage.watchers.drain(..) {
        if let Err(panic) = watcher.end().await {
            history.lock().unwrap().add_leftover(panic.to_string());
        }
    }
    let mut history = std::mem::take(&mut *history.lock().unwrap());
    history.books = match stage.books().await {
        Some(books) => books,
        None => std::mem::take(&mut history.bank).close(),
    };
    history.logs = stage.logs();
    history
}

/// With some progress before each and after the last. Fails with a role that makes none.
async fn inflict_faults(
    plan: &Plan,
    stage: &mut Stage,
    history: &Mutex<History>,
) -> Result<(), Role> {
    let mut random = fastrand::Rng::with_seed(plan.seed);
    let usual = stage.faults.iter().copied().cycle();
    let mut kinds = vec![FaultKind::Crash; plan.crashes];
    kinds.extend(vec![FaultKind::Failover; plan.failovers]);
    kinds.extend(usual.take(plan.faults - kinds.len()));
    random.shuffle(&mut kinds);

    let is_played = |role: &Role| {
        (stage.has_readers || !role.is_shared())
            && (plan.items > 0 || role.lock() != Role::ItemWriter)
    };
    let roles = Vec::from_iter(Role::ALL.into_iter().filter(is_played));
    let (start, mut shown) = (Instant::now(), Instant::now());
    for (done, kind) in kinds.into_iter().enumerate() {
        let due = plan.grants * (done + 1) / (plan.faults + 1);
        progress(history, due, &roles, 0).await?;
        let (worker, began) = (random.usize(..stage.watchers.len()), now());
        stage.inflict(kind, worker, &mut random).await;
        let mut history = history.lock().unwrap();
        history.faults.push(Fault {
            kind,
            worker,
            began,
            ended: now(),
        });
        if shown.elapsed() >= PROGRESS_INTERVAL {
            shown = Instant::now();
            let (grants, faults) = (history.holds.len(), history.faults.len());
            let (backend, time) = (&plan.backend, start.elapsed());
            eprintln!("{backend}, {time:.0?}: {grants} grants, {faults} faults");
        }
    }
    // Each role needs its share of a short run, for a flaw in it to show.
    progress(history, plan.grants, &roles, plan.grants.min(2000)).await
}

/// Waits for `due` grants in all, and for a new holder in every role, which must also have had its
/// share of `shared_out`. Fails with a role that gets none.
async fn progress(
    history: &Mutex<History>,
    due: usize,
    roles: &[Role],
    shared_out: usize,
) -> Result<(), Role> {
    let grants = || history.lock().unwrap().holds.len();
    let confirmed = |role| history.lock().unwrap().confirmed(role);
    let share = |role| shared_out / if role == Role::Writer { 2 } else { 200 };
    let target = |&role| (role, share(role).max(confirmed(role) + 1));
    for (role, target) in Vec::from_iter(roles.iter().map(target)) {
        while confirmed(role) < target || (role == Role::Writer && grants() < due) {
            let before = confirmed(role);
            let has_failed = || !history.lock().unwrap().leftovers.is_empty();
            let is_due = || confirmed(role) >= target && grants() >= due;
            if !wait_until(|| confirmed(role) > before || is_due()).await || has_failed() {
                return Err(role);
            }
        }
    }
    Ok(())
}

async fn wind_down(stage: &Stage, history: &Mutex<History>) -> Result<(), &'static str> {
    let stops = stage.watchers.iter().map(|it| it.order(Order::Say("stop")));
    let stopped = timeout(2 * PATIENCE, join_all(stops)).await;
    stopped.map_err(|_| "a task never ended")?;
    // One at a time, so that the first checks while the others' lockers could still hold a lock.
    for watcher in &stage.watchers {
        let checked = timeout(PATIENCE, watcher.order(Order::Say("check"))).await;
        checked.map_err(|_| "a worker's check never ended")?;
        if !history.lock().unwrap().leftovers.is_empty() {
            return Ok(());
        }
    }
    let all_closed = || stage.proxies.iter().all(|it| it.open_connections() == 0);
    (wait_until(all_closed).await)
        .then_some(())
        .ok_or("a connection is still open")
}

async fn wait_until(done: impl Fn() -> bool) -> bool {
    let start = Instant::now();
    while !done() && start.elapsed() < PATIENCE {
        sleep(Duration::from_millis(10)).await;
    }
    done()
}
