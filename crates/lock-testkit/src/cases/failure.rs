//! A backend that cannot answer.

use crate::{
    Fails,
    kit::{Kit, assert_code, soon},
};

pub async fn a_failed_acquire_does_not_spoil_the_next(kit: &Kit<impl Fails>) {
    kit.fixture.fail(&kit.name).await;
    let outcome = soon("acquire", kit.locker.acquire(&kit.name)).await;
    kit.fixture.recover(&kit.name).await;
    assert_code(outcome, "LOCK_BACKEND_FAILED");
    kit.hold().await.release().await.unwrap();
    kit.assert_freed(&kit.name).await;
}

pub async fn a_failure_is_not_reported_as_contention(kit: &Kit<impl Fails>) {
    kit.fixture.fail(&kit.name).await;
    let outcome = soon("try_acquire", kit.locker.try_acquire(&kit.name)).await;
    kit.fixture.recover(&kit.name).await;
    assert_code(outcome, "LOCK_BACKEND_FAILED");
    kit.assert_freed(&kit.name).await;
}
