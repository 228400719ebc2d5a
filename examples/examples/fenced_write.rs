//! The database refuses a stalled holder's write: `cargo run --example fenced_write --features sql [URL]`.

mod database;

use std::time::Duration;

use database::{Outcome, on_any_database};
use fenced_lock::{prelude::*, sql::Error};
use sqlx::query;

#[tokio::main]
async fn main() -> Outcome {
    on_any_database!(|connect| {
        let store = connect().await?;
        let create = query("CREATE TABLE IF NOT EXISTS example_writes (made DATE)");
        store
            .with_session(async |session| Ok::<_, Error>(create.execute(&mut **session).await?))
            .await?;

        let write = async |fence| {
            let transaction = store.with_transaction(async |tx| {
                tx.check_fence("example_writes", fence).await?;
                query("INSERT INTO example_writes VALUES (CURRENT_DATE)")
                    .execute(&mut **tx)
                    .await?;
                Ok::<_, Error>(())
            });
            transaction.await
        };

        // Any backend's fence will do. These leases expire, so it is easy to lose one.
        let locks = LocalLocker::new(Duration::from_millis(200))?;
        let stalled = locks.acquire("writer").await?;
        write(stalled.fence()).await?;
        println!("fence {} writes, and its holder stalls", stalled.fence());

        let next = locks.acquire("writer").await?;
        write(next.fence()).await?;
        println!("fence {} takes over and writes", next.fence());

        let late = write(stalled.fence())
            .await
            .expect_err("the fence is stale");
        println!("the first holder wakes up, and is rolled back: {late}");
        Ok(())
    })
}
