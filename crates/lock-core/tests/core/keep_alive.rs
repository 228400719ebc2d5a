use futures_util::FutureExt;
use lock_core::{Deadliner, KeepAlive, Lease, Locker};
use tokio::{
    runtime::{Builder, Handle},
    time::{Instant, advance, sleep},
};

use crate::{
    TTL, code, is_free, locker,
    mock::{Fault, Faulty},
};

#[tokio::test(start_paused = true)]
async fn it_renews_until_dropped_and_then_frees_at_once() {
    let locker = locker();
    let kept = KeepAlive::start(locker.acquire("a").await.unwrap());
    let token = kept.token();
    sleep(TTL * 100).await;
    assert!(!token.is_cancelled() && !is_free(&locker, "a").await);
    drop(kept);
    assert!(token.is_cancelled() && is_free(&locker, "a").await);
    drop(locker);
    sleep(TTL).await;
    assert_eq!(Handle::current().metrics().num_alive_tasks(), 0);
}

#[tokio::test(start_paused = true)]
async fn stopping_hands_back_a_full_lifetime_that_then_runs_out() {
    let kept = KeepAlive::start(locker().acquire("a").await.unwrap());
    let token = kept.token();
    sleep(TTL / 4).await;
    let (lease, stopped) = (kept.stop().await.unwrap(), Instant::now());
    assert!(token.is_cancelled());
    assert_eq!(lease.deadline(), stopped + TTL);
    lease.lost().await;
    assert_eq!(stopped.elapsed(), TTL);
}

#[tokio::test(start_paused = true)]
async fn cancelling_a_token_leaves_the_lease_alone() {
    let kept = KeepAlive::start(locker().acquire("a").await.unwrap());
    kept.token().cancel();
    sleep(TTL * 3).await;
    assert!(!kept.token().is_cancelled());
    kept.release().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_stall_past_the_deadline_is_not_papered_over() {
    let kept = KeepAlive::start(locker().acquire("a").await.unwrap());
    advance(TTL).await;
    kept.token().cancelled().await;
    assert_eq!(code(kept.extend().await), "LOCK_NOT_HELD");
    assert_eq!(code(kept.release().await), "LOCK_NOT_HELD");
    assert_eq!(code(kept.stop().await), "LOCK_NOT_HELD");
}

#[tokio::test(start_paused = true)]
async fn the_token_is_cancelled_at_the_deadline_if_renewal_hangs() {
    let (locker, start) = (Faulty::new(Fault::ExtendsHang), Instant::now());
    let kept = KeepAlive::start(locker.acquire("a").await.unwrap());
    kept.token().cancelled().await;
    assert_eq!(start.elapsed(), TTL);
}

#[test]
fn the_token_is_cancelled_when_no_runtime_can_renew() {
    let locker = locker();
    let start = |name| KeepAlive::start(locker.acquire(name).now_or_never().unwrap().unwrap());
    assert!(start("a").token().is_cancelled());

    let runtime = Builder::new_current_thread().enable_time().build().unwrap();
    let kept = runtime.block_on(async { start("a") });
    assert!(!kept.token().is_cancelled());
    drop(runtime);
    assert!(kept.token().is_cancelled());
    drop(kept);
    assert!(is_free(&locker, "a").now_or_never().unwrap());
}

#[test]
fn each_is_renewed_by_the_runtime_that_started_it() {
    let mut builder = Builder::new_current_thread();
    let builder = builder.enable_time().start_paused(true);
    let [first, second] = [(); 2].map(|()| builder.build().unwrap());
    let start = async || KeepAlive::start(locker().acquire("a").await.unwrap());
    let orphan = first.block_on(start());
    let kept = [(); 9].map(|()| second.block_on(start()));
    drop(first);
    assert!(orphan.token().is_cancelled());
    second.block_on(async {
        sleep(TTL * 3).await;
        for kept in kept {
            kept.release().await.unwrap();
        }
    });
}
