//! Leases that end at their deadline.

use futures_util::future::poll_immediate;
use lock_core::{KeepAlive, Lease, Leases, LockError, LockerExt, Loss};
use tokio::time::{Instant, sleep, sleep_until};

use crate::{
    Expires,
    kit::{Kit, loss_of, queue, soon, take},
};

fn deadline(lease: &dyn Lease) -> Instant {
    let deadliner = lease.deadliner();
    deadliner.expect("it expires, so has a deadline").deadline()
}

pub async fn a_lease_is_over_at_its_deadline(kit: &Kit<impl Expires>) {
    // Each call is the first to find out, on a name that nobody takes over.
    let extended = take(&kit.locker, &kit.named("extended")).await;
    let released = take(&kit.locker, &kit.named("released")).await;
    let watched = take(&kit.locker, &kit.named("watched")).await;
    sleep_until(deadline(&*watched)).await;
    for _ in 0..2 {
        assert_eq!(loss_of(&*extended, extended.extend().await), Loss::Expired);
        assert_eq!(loss_of(&*released, released.release().await), Loss::Expired);
        let loss = poll_immediate(watched.lost()).await;
        let loss = loss.expect("lost() resolves at once after the deadline");
        assert_eq!(loss_of(&*watched, Err(loss)), Loss::Expired);
    }
    kit.assert_freed(watched.name()).await;
}

pub async fn extend_gives_a_full_lifetime_from_now<F: Expires>(kit: &Kit<F>) {
    let lease = kit.hold().await;
    let mut lost = lease.lost();
    assert!(poll_immediate(&mut lost).await.is_none());
    sleep(F::TTL / 4).await;
    let asked = Instant::now();
    lease.extend().await.unwrap();
    let extended = deadline(&*lease);
    assert!((asked + F::TTL..=Instant::now() + F::TTL).contains(&extended));

    let loss = soon("lost()", lost).await;
    assert!(Instant::now() >= extended, "it ended before its deadline");
    assert_eq!(loss_of(&*lease, Err(loss)), Loss::Expired);
}

pub async fn a_waiter_takes_over_for_good(kit: &Kit<impl Expires>) {
    for locker in kit.both() {
        let old = kit.hold().await;
        let new = take(locker, &kit.name).await;
        assert!(Instant::now() >= deadline(&*old), "it took over early");
        kit.assert_powerless(old, new).await;
    }
}

pub async fn a_long_wait_ends_with_a_full_lifetime<F: Expires>(kit: &Kit<F>) {
    let holder = KeepAlive::start(kit.hold().await);
    let waiter = tokio::spawn(queue(&kit.rival, &kit.name).await);
    sleep(F::TTL * 5).await;
    assert!(!waiter.is_finished() && !holder.token().is_cancelled());
    let released = Instant::now();
    holder.release().await.expect("it was renewed throughout");
    let lease = soon("the waiter", waiter).await.unwrap();
    // A try that was already on its way may count its lifetime from a little earlier.
    let full = deadline(&*lease) >= released + F::TTL * 9 / 10;
    assert!(full, "the wait used up the lifetime");
    assert!(lease.fence() > holder.fence(), "the fence did not rise");
}

pub async fn an_unpolled_grant_lapses_and_queues_again<F: Expires>(kit: &Kit<F>) {
    let holder = kit.hold().await;
    let idle = queue(&kit.locker, &kit.name).await;
    let eager = queue(&kit.locker, &kit.name).await;
    holder.release().await.unwrap();
    let second = soon("the waiter behind an idle one", eager).await;

    let idle = tokio::spawn(idle);
    sleep(F::TTL / 4).await;
    assert!(!idle.is_finished(), "a held name was granted");
    second.release().await.unwrap();
    let third = soon("the idle waiter", idle).await.unwrap();
    assert!(third.fence() > second.fence(), "the fence did not rise");
    third.release().await.unwrap();
}

pub async fn with_lock_renews_while_it_works<F: Expires>(kit: &Kit<F>) {
    let work = kit.locker.with_lock(&kit.name, |_| async {
        sleep(F::TTL * 3).await;
        kit.assert_held(&kit.name).await;
        Ok::<_, LockError>(())
    });
    work.await.unwrap();
}

pub async fn run_renews_a_set_while_it_works<F: Expires>(kit: &Kit<F>) {
    let names = ["a", "b"].map(|name| kit.named(name));
    let set = kit.locker.acquire_all(&names).await.unwrap();
    let work = set.run(async {
        sleep(F::TTL * 3).await;
        for name in &names {
            kit.assert_held(name).await;
        }
        Ok::<_, LockError>(())
    });
    work.await.unwrap();
}

pub async fn acquire_all_renews_while_it_waits<F: Expires>(kit: &Kit<F>) {
    let [a, b] = ["a", "b"].map(|name| kit.named(name));
    let holder = KeepAlive::start(take(&kit.rival, &b).await);
    let (set, ()) = tokio::join!(kit.locker.acquire_all([&a, &b]), async {
        sleep(F::TTL * 3).await;
        kit.assert_held(&a).await;
        holder.release().await.unwrap();
    });
    set.unwrap().release().await.unwrap();
}
