//! A backend for a store whose locks expire, and the fixture with which it passes `lock-testkit`:
//!
//! ```sh
//! cargo test --example expiring_backend
//! ```

mod backend;
mod store;

use std::time::Duration;

use backend::StoreLocker;
use fenced_lock::prelude::*;
use store::Store;

#[tokio::main]
async fn main() -> Result<(), LockError> {
    let locks = StoreLocker(Store::new(Duration::from_millis(200)));
    let stalled = locks.acquire("report").await?;
    let next = locks.acquire("report").await?;
    println!("fence {} took over: {}", next.fence(), stalled.lost().await);
    next.release().await
}

#[cfg(test)]
mod tests {
    use lock_testkit::{Counts, Expires, Fails, Fixture, Loses, suite};

    use super::*;

    impl Fixture for Store {
        const HAS_DEADLINE: bool = true;
        const PAUSE_TIME: bool = true;

        async fn create(ttl: Duration) -> Self {
            Self::new(ttl)
        }

        async fn locker(&self) -> impl Locker + 'static {
            StoreLocker(self.clone())
        }
    }

    impl Expires for Store {}

    impl Loses for Store {
        async fn lose(&self, name: &str) {
            self.with_state(|state| state.entries.retain(|_, entry| entry.name != name));
        }
    }

    impl Fails for Store {
        async fn fail(&self, _: &str) {
            self.with_state(|state| state.is_down = true);
        }

        async fn recover(&self, _: &str) {
            self.with_state(|state| state.is_down = false);
        }
    }

    impl Counts for Store {
        async fn entries(&self) -> usize {
            self.with_state(|state| state.entries.len())
        }
    }

    suite! { mod contract for Store: expiry, loss, failure, leftovers }
}
