//! The types and helpers of the contract, over the local locker and over a mock.

mod errors;
mod fences;
mod keep_alive;
mod large_sets;
mod lead;
mod lease_set;
mod limited;
mod mock;
mod once_per;
mod permits;
mod run;
mod with_lock;

use std::{fmt::Debug, time::Duration};

use lock_core::{Fence, LockError, Locker};
use lock_local::LocalLocker;

const TTL: Duration = Duration::from_secs(9);

fn locker() -> LocalLocker {
    LocalLocker::new(TTL).unwrap()
}

fn fence(value: u64) -> Fence {
    Fence::new(value).unwrap()
}

async fn is_free(locker: &dyn Locker, name: &str) -> bool {
    locker.try_acquire(name).await.unwrap().is_some()
}

#[track_caller]
fn code(outcome: Result<impl Debug, LockError>) -> &'static str {
    outcome.unwrap_err().code()
}
