//! The lock-testkit suite, with two lockers competing.

use std::time::Duration;

use lock_core::{Locker, MarkStore, SharedLocker};
use lock_sql::SqliteLocker;
use lock_testkit::{Counts, Fails, Fixture, Inspects, KeepsMarks, Loses, Shares, suite};
use lock_tests::Kind;
use sqlx::{MySql, Postgres, Sqlite, SqlitePool};

use crate::env::{ADVISORY_LOCKS, Db, Env};

/// The `KIND` of PostgreSQL behind a pooler in transaction mode.
const POOLED: usize = 3;

struct OnServer<DB, const KIND: usize>(Env<DB>);

impl<DB: Db, const KIND: usize> Fixture for OnServer<DB, KIND> {
    const HAS_DEADLINE: bool = true;

    async fn create(_: Duration) -> Self {
        let kind = [Kind::Postgres, Kind::MariaDb, Kind::MySql, Kind::Postgres][KIND];
        let env = Env::new(Some(kind)).await;
        Self(if KIND == POOLED {
            env.pooled(&[]).await
        } else {
            env
        })
    }

    async fn locker(&self) -> impl Locker + 'static {
        self.connect().await
    }
}

impl<DB: Db, const KIND: usize> OnServer<DB, KIND> {
    async fn connect(&self) -> lock_sql::SqlLocker<DB> {
        // One case holds more names than the default behind a pooler allows.
        let builder = self
            .0
            .builder()
            .max_held(if KIND == POOLED { 32 } else { 512 });
        builder.connect().await.unwrap()
    }
}

impl<const KIND: usize> Shares for OnServer<Postgres, KIND> {
    async fn shared_locker(&self) -> impl SharedLocker + 'static {
        self.connect().await
    }
}

impl<DB: Db, const KIND: usize> KeepsMarks for OnServer<DB, KIND> {
    async fn mark_store(&self) -> impl MarkStore + 'static {
        self.connect().await
    }
}

impl<DB: Db, const KIND: usize> Inspects for OnServer<DB, KIND> {
    type Inspector = lock_sql::SqlLocker<DB>;

    async fn inspector(&self) -> Self::Inspector {
        self.connect().await
    }
}

impl<DB: Db, const KIND: usize> Loses for OnServer<DB, KIND> {
    async fn lose(&self, name: &str) {
        self.0.kill_holder(name).await;
    }
}

/// The lock is won, and then its fence cannot be drawn.
impl<DB: Db, const KIND: usize> Fails for OnServer<DB, KIND> {
    async fn fail(&self, _: &str) {
        let table = self
            .0
            .spell("SEQUENCE fenced_lock_fence", "TABLE fenced_lock_state");
        self.0.run(&format!("ALTER {table} RENAME TO aside")).await;
    }

    async fn recover(&self, _: &str) {
        let postgres = "ALTER SEQUENCE aside RENAME TO fenced_lock_fence";
        self.0
            .run(
                self.0
                    .spell(postgres, "RENAME TABLE aside TO fenced_lock_state"),
            )
            .await;
    }
}

impl Counts for OnServer<Postgres, 0> {
    async fn entries(&self) -> usize {
        self.0
            .run(&format!("SELECT pid FROM {ADVISORY_LOCKS}"))
            .await
            .len()
    }
}

struct InFile(Env<Sqlite>);

impl Fixture for InFile {
    const HAS_DEADLINE: bool = false;

    async fn create(_: Duration) -> Self {
        Self(Env::at(None))
    }

    async fn locker(&self) -> impl Locker + 'static {
        self.0.locker().await
    }
}

impl Loses for InFile {
    async fn lose(&self, _: &str) {
        crate::sqlite::remove_lock_files(&self.0);
    }
}

impl Shares for InFile {
    async fn shared_locker(&self) -> impl SharedLocker + 'static {
        self.0.locker().await
    }
}

impl KeepsMarks for InFile {
    async fn mark_store(&self) -> impl MarkStore + 'static {
        self.0.locker().await
    }
}

impl Inspects for InFile {
    type Inspector = SqliteLocker;

    async fn inspector(&self) -> SqliteLocker {
        self.0.locker().await
    }

    fn sees_everyone(&self) -> bool {
        lock_tests::sees_every_lock()
    }
}

struct InMemory(SqlitePool);

impl Fixture for InMemory {
    const HAS_DEADLINE: bool = false;

    async fn create(_: Duration) -> Self {
        Self(SqlitePool::connect("sqlite::memory:").await.unwrap())
    }

    async fn locker(&self) -> impl Locker + 'static {
        SqliteLocker::connect(self.0.clone()).await.unwrap()
    }
}

impl Shares for InMemory {
    async fn shared_locker(&self) -> impl SharedLocker + 'static {
        SqliteLocker::connect(self.0.clone()).await.unwrap()
    }
}

impl KeepsMarks for InMemory {
    async fn mark_store(&self) -> impl MarkStore + 'static {
        SqliteLocker::connect(self.0.clone()).await.unwrap()
    }
}

impl Inspects for InMemory {
    type Inspector = SqliteLocker;

    async fn inspector(&self) -> SqliteLocker {
        SqliteLocker::connect(self.0.clone()).await.unwrap()
    }
}

suite! {
    #[ignore = "needs PostgreSQL"] mod postgres for OnServer<Postgres, 0>:
    loss, failure, leftovers, shared, shared_loss, marks, marks_loss, inspect, shared_inspect
}
suite! {
    #[ignore = "needs PgBouncer"] mod pgbouncer for OnServer<Postgres, POOLED>:
    loss, failure, shared, shared_loss, marks, marks_loss, inspect, shared_inspect
}
suite! { #[ignore = "needs MariaDB"] mod mariadb for OnServer<MySql, 1>: loss, failure, marks, marks_loss, inspect }
suite! { #[ignore = "needs MySQL"] mod mysql for OnServer<MySql, 2>: loss, failure, marks, marks_loss, inspect }
suite! { mod sqlite_file for InFile: loss, shared, shared_loss, marks, marks_loss, inspect, shared_inspect }
suite! { mod sqlite_memory for InMemory: shared, marks, inspect, shared_inspect }
