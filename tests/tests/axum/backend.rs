//! The lockers under test, and a real way for each to lose a lease or to fail.

use std::{sync::Arc, time::Duration};

use axum::extract::Path;
use lock_axum::LockLayer;
use lock_core::{Lease, Locker, LockerExt};
use lock_file::FileLocker;
use lock_local::LocalLocker;
use lock_sql::PgLocker;
use lock_tests::{Kind, PATIENCE, Proxy};
use sqlx::PgPool;
use tempfile::TempDir;
use tokio::time;

pub(crate) const TTL: Duration = Duration::from_secs(20);

/// The lock of the account that the tests ask for.
pub(crate) const NAME: &str = "account:7";

pub(crate) struct Backend {
    pub(crate) locker: Arc<dyn Locker>,
    pub(crate) store: Store,
}

pub(crate) enum Store {
    Memory,
    Directory(TempDir),
    Server(Proxy),
}

impl Backend {
    pub(crate) fn local() -> Self {
        Self::new(LocalLocker::new(TTL).unwrap(), Store::Memory)
    }

    pub(crate) async fn file() -> Self {
        let dir = TempDir::new().unwrap();
        let locker = FileLocker::open(dir.path().join("locks")).await.unwrap();
        Self::new(locker, Store::Directory(dir))
    }

    pub(crate) async fn postgres() -> Self {
        Self::postgres_with_session_timeout(TTL).await
    }

    pub(crate) async fn postgres_with_session_timeout(timeout: Duration) -> Self {
        let (proxy, database) = Kind::Postgres.database().await.proxied().await;
        let pool = PgPool::connect(&database.url()).await.unwrap();
        let locker = PgLocker::builder(pool).session_timeout(timeout).connect();
        Self::new(locker.await.unwrap(), Store::Server(proxy))
    }

    fn new(locker: impl Locker + 'static, store: Store) -> Self {
        let locker = Arc::new(locker);
        Self { locker, store }
    }

    /// Locks by account, with limits that a slow machine does not reach.
    pub(crate) fn layer(&self) -> LockLayer<Path<u64>> {
        LockLayer::new(Arc::clone(&self.locker), |Path(id)| format!("account:{id}"))
            .wait(PATIENCE)
            .max_hold(Duration::MAX)
    }

    /// Takes [`NAME`], which must become free.
    pub(crate) async fn take(&self) -> Box<dyn Lease> {
        self.locker.acquire_timeout(NAME, PATIENCE).await.unwrap()
    }

    /// Whether [`NAME`] is free at this moment.
    pub(crate) async fn is_free(&self) -> bool {
        let Some(lease) = self.locker.try_acquire(NAME).await.unwrap() else {
            return false;
        };
        lease.release().await.unwrap();
        true
    }

    /// Takes every lease from its holder.
    pub(crate) async fn lose_leases(&self) {
        match &self.store {
            // As if the whole process had stalled.
            Store::Memory => {
                time::pause();
                time::advance(TTL).await;
                time::resume();
            }
            Store::Directory(dir) => std::fs::remove_dir_all(dir.path().join("locks")).unwrap(),
            Store::Server(proxy) => proxy.cut(),
        }
    }
}
