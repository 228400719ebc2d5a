//! The metrics of every backend, as a Prometheus exporter renders them.

#![cfg(unix)]

#[path = "sql/env.rs"]
#[allow(dead_code, unused_imports, reason = "most of it is for the SQL tests")]
mod env;

use std::{future::pending, mem::forget, sync::LazyLock, time::Duration};

use env::{Db, Env, assert_code, eventually};
use futures_util::future::poll_immediate;
use lock_core::{Fence, Fenced, Lease, Locker, LockerExt};
use lock_file::FileLocker;
use lock_local::LocalLocker;
use lock_sql::Error;
use lock_tests::{Kind, PATIENCE};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use sqlx::{MySql, Postgres, Sqlite};
use tokio::{
    sync::{Mutex, MutexGuard},
    time::{sleep, timeout},
};

const TTL: Duration = Duration::from_secs(10);

/// The sum of a metric's series, of those whose labels contain `label`.
fn sum(page: &str, metric: &str, label: &str) -> f64 {
    let start = format!("fenced_lock_{metric}{{");
    let series = page
        .lines()
        .filter(|line| line.starts_with(&start) && line.contains(label));
    series
        .map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
        .sum()
}

/// The process's recorder, for one test at a time, and what it showed at the test's start.
struct Recorder {
    prometheus: MutexGuard<'static, PrometheusHandle>,
    before: String,
}

impl Recorder {
    async fn take() -> Self {
        static GLOBAL: LazyLock<Mutex<PrometheusHandle>> =
            LazyLock::new(|| Mutex::new(PrometheusBuilder::new().install_recorder().unwrap()));
        let prometheus = GLOBAL.lock().await;
        let before = prometheus.render();
        Self { prometheus, before }
    }

    fn risen(&self, metric: &str, label: &str) -> f64 {
        sum(&self.prometheus.render(), metric, label) - sum(&self.before, metric, label)
    }

    fn gauges(&self) -> (f64, f64) {
        (self.risen("held", ""), self.risen("waiting", ""))
    }

    async fn until(&self, held: u8, waiting: u8) {
        eventually(async || self.gauges() == (held.into(), waiting.into())).await;
    }

    /// Runs `work` until the gauges show this, and cancels it.
    async fn cancel_at<T>(&self, held: u8, waiting: u8, work: impl Future<Output = T>) {
        tokio::select! {
            _ = work => panic!("the work has ended"),
            () = self.until(held, waiting) => {}
        }
    }
}

/// Three grants, of which one is waited for, and two waits that are given up.
async fn leases(recorder: &Recorder, locks: &impl Locker, rival: &impl Locker) {
    let lease = locks.acquire("secret").await.unwrap();
    assert_eq!(recorder.gauges(), (1.0, 0.0));
    let both = async { tokio::join!(rival.acquire("secret"), rival.acquire("secret")) };
    recorder.cancel_at(1, 2, both).await;
    assert_eq!(recorder.gauges(), (1.0, 0.0));
    let (next, ()) = tokio::join!(rival.acquire("secret"), async {
        recorder.until(1, 1).await;
        lease.release().await.unwrap();
    });
    assert_eq!(recorder.gauges(), (1.0, 0.0));
    assert_code(
        locks.acquire_timeout("secret", Duration::ZERO).await,
        "LOCK_TIMED_OUT",
    );
    assert_code(locks.acquire("").await, "LOCK_NAME_REJECTED");
    drop((next, lease, locks.try_acquire("other").await.unwrap()));

    recorder.until(0, 0).await;
    eventually(async || recorder.risen("hold_seconds_count", "") == 3.0).await;
    assert_eq!(recorder.risen("grants_total", ""), 3.0);
    assert_eq!(recorder.risen("wait_seconds_count", ""), 3.0);
    assert_eq!(recorder.risen("losses_total", ""), 0.0);
    assert_eq!(recorder.risen("failures_total", "LOCK_TIMED_OUT"), 1.0);
    assert_eq!(recorder.risen("failures_total", "LOCK_NAME_REJECTED"), 1.0);
    assert!(!recorder.prometheus.render().contains("secret"));
}

/// Scopes that commit, fail and are cancelled, a stale fence, and a close.
async fn sql<DB: Db>(recorder: &Recorder, env: &Env<DB>) {
    let (locks, rival) = env.pair().await;
    leases(recorder, &locks, &rival).await;

    env::grant_in_transaction(&locks, "a").await.unwrap();
    env::grant_in_session(&locks, "a").await.unwrap();
    let failing = locks.with_transaction(async |tx| {
        tx.lock("a").await?;
        assert_eq!(recorder.gauges(), (1.0, 0.0));
        tx.lock("a").await.map_err(Error::from)
    });
    assert_code(failing.await, "LOCK_DEADLOCK");
    assert_eq!(recorder.risen("failures_total", "LOCK_DEADLOCK"), 1.0);
    assert_eq!(recorder.gauges(), (0.0, 0.0));

    let lease = rival.acquire("b").await.unwrap();
    let waiting = locks.with_session(async |session| {
        session.lock("a").await?;
        session.lock("b").await?;
        pending::<Result<(), Error>>().await
    });
    recorder.cancel_at(2, 1, waiting).await;
    recorder.until(1, 0).await;

    let check = |fence| {
        locks.with_transaction(async move |tx| Ok::<_, Error>(tx.check_fence("b", fence).await?))
    };
    check(lease.fence()).await.unwrap();
    assert_code(check(Fence::new(1).unwrap()).await, "LOCK_STALE_FENCE");
    assert_eq!(recorder.risen("failures_total", "LOCK_STALE_FENCE"), 1.0);

    rival.close().await;
    recorder.until(0, 0).await;
    assert_code(rival.acquire("b").await, "LOCK_BACKEND_FAILED");
    assert_eq!(recorder.risen("failures_total", "LOCK_BACKEND_FAILED"), 1.0);
}

async fn server<DB: Db>(recorder: &Recorder, env: &Env<DB>) {
    sql(recorder, env).await;
    assert_eq!(recorder.risen("losses_total", "closed"), 1.0);

    let locks = env.locker().await;
    let lease = locks.acquire("c").await.unwrap();
    env.kill_holder("c").await;
    lease.extend().await.unwrap_err();
    assert_eq!(recorder.gauges(), (0.0, 0.0));
    let cut_off = locks.with_session(async |session| {
        session.lock("d").await?;
        env.kill_holder("d").await;
        Ok::<_, Error>(())
    });
    cut_off.await.unwrap_err();
    assert_eq!(recorder.gauges(), (0.0, 0.0));
    eventually(async || recorder.risen("losses_total", "connection_lost") == 2.0).await;
}

#[tokio::test]
async fn local_leases() {
    let (recorder, locks) = (Recorder::take().await, LocalLocker::without_expiry());
    leases(&recorder, &locks, &locks).await;
}

#[tokio::test(start_paused = true)]
async fn local_leases_that_expire_are_lost_once_whatever_their_holders_do() {
    let (recorder, locks) = (Recorder::take().await, LocalLocker::new(TTL).unwrap());
    let stalled = locks.acquire("a").await.unwrap();
    forget(locks.acquire("b").await.unwrap());
    forget(locks.acquire_shared("c").await.unwrap());
    let reader = locks.acquire_shared("c").await.unwrap();
    assert_eq!(recorder.gauges(), (4.0, 0.0));
    let next = locks.acquire("a").await.unwrap();
    sleep(TTL / 2).await;
    assert_eq!(recorder.gauges(), (1.0, 0.0));
    assert_eq!(recorder.risen("losses_total", "expired"), 4.0);
    assert_eq!(recorder.risen("wait_seconds_sum", "").round(), 10.0);

    let stock = Fenced::new(());
    stock.write(next.fence(), |()| ()).unwrap();
    stock.write(stalled.fence(), |()| ()).unwrap_err();
    assert_eq!(recorder.risen("failures_total", "LOCK_STALE_FENCE"), 1.0);
    stalled.release().await.unwrap_err();
    drop((stalled, reader, next));
    assert_eq!(recorder.gauges(), (0.0, 0.0));
    assert_eq!(recorder.risen("losses_total", ""), 4.0);
    assert_eq!(
        recorder.risen("hold_seconds_sum", "").round(),
        15.0 + 15.0 + 5.0
    );
}

#[tokio::test]
async fn a_late_recorder_counts_what_comes_after_it_and_never_goes_below_zero() {
    let (_alone, locks) = (Recorder::take().await, LocalLocker::without_expiry());
    let early = locks.acquire("a").await.unwrap();
    let mut waiter = Box::pin(locks.acquire("a"));
    assert!(poll_immediate(&mut waiter).await.is_none());

    let late = PrometheusBuilder::new().build_recorder();
    let _installed = metrics::set_default_local_recorder(&late);
    let read =
        || ["grants_total", "held", "waiting"].map(|it| sum(&late.handle().render(), it, ""));
    drop(early);
    let lease = waiter.await.unwrap();
    assert_eq!(read(), [1.0, 1.0, 0.0]);
    drop(lease);
    assert_eq!(read(), [1.0, 0.0, 0.0]);
}

#[tokio::test]
async fn file_leases() {
    let (recorder, dir) = (Recorder::take().await, tempfile::tempdir().unwrap());
    let open = async || FileLocker::open(dir.path().join("locks")).await.unwrap();
    let locks = open().await;
    leases(&recorder, &locks, &open().await).await;

    let lease = locks.acquire("a").await.unwrap();
    let path = locks.lock_path("a").unwrap();
    std::fs::remove_file(&path).unwrap();
    drop(lease);
    assert_eq!(recorder.risen("losses_total", "file_removed"), 1.0);
    std::fs::create_dir(&path).unwrap();
    assert_code(locks.acquire("a").await, "LOCK_BACKEND_FAILED");
    assert_eq!(recorder.risen("failures_total", "backend=\"file\""), 1.0);
    assert_eq!(recorder.gauges(), (0.0, 0.0));
}

#[tokio::test]
async fn sqlite_leases_and_scopes() {
    sql(&Recorder::take().await, &Env::<Sqlite>::new(None).await).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn postgres_leases_scopes_and_lock_in() {
    let (recorder, env) = (
        Recorder::take().await,
        Env::<Postgres>::new(Some(Kind::Postgres)).await,
    );
    server(&recorder, &env).await;

    let (locks, pool) = (env.locker().await, env.pool(2));
    let (mut first, mut second) = (pool.begin().await.unwrap(), pool.begin().await.unwrap());
    let grants = recorder.risen("grants_total", "postgres");
    locks.lock_in(&mut first, "e").await.unwrap();
    assert_eq!(recorder.risen("grants_total", "postgres"), grants + 1.0);
    recorder
        .cancel_at(0, 1, locks.lock_in(&mut second, "e"))
        .await;
    timeout(PATIENCE, first.commit()).await.unwrap().unwrap();
    assert_eq!(recorder.gauges(), (0.0, 0.0));
}

#[tokio::test]
#[ignore = "needs MariaDB"]
async fn mariadb_leases_and_scopes() {
    server(
        &Recorder::take().await,
        &Env::<MySql>::new(Some(Kind::MariaDb)).await,
    )
    .await;
}

#[tokio::test]
#[ignore = "needs MySQL"]
async fn mysql_leases_and_scopes() {
    server(
        &Recorder::take().await,
        &Env::<MySql>::new(Some(Kind::MySql)).await,
    )
    .await;
}
