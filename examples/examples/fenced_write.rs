//! The database refuses a stalled holder's read-then-write:
//! `cargo run --example fenced_write --features sql [URL]`.

mod database;

use std::time::Duration;

use database::{Outcome, on_any_database};
use fenced_lock::{prelude::*, sql::Error};
use sqlx::{QueryBuilder, query_scalar, raw_sql};

const SET_UP: &str = "
    DROP TABLE IF EXISTS example_account;
    CREATE TABLE example_account (balance BIGINT NOT NULL);
    INSERT INTO example_account VALUES (100);";

#[tokio::main]
async fn main() -> Outcome {
    on_any_database!(|connect| {
        let store = connect().await?;
        store
            .with_session(async |session| {
                Ok::<_, Error>(raw_sql(SET_UP).execute(&mut **session).await?)
            })
            .await?;

        let read = async |lease: &dyn Lease| {
            let transaction = store.with_fenced_transaction(lease, async |tx| {
                let select = query_scalar("SELECT balance FROM example_account");
                Ok::<i64, Error>(select.fetch_one(&mut **tx).await?)
            });
            transaction.await
        };
        let write = async |lease: &dyn Lease, balance: i64| {
            let transaction = store.with_fenced_transaction(lease, async |tx| {
                let mut update = QueryBuilder::new("UPDATE example_account SET balance = ");
                update.push_bind(balance).build().execute(&mut **tx).await?;
                Ok::<_, Error>(())
            });
            transaction.await
        };

        // Any backend's lease will do. These expire, so it is easy to lose one.
        let locks = LocalLocker::new(Duration::from_secs(1))?;
        let stalled = locks.acquire("example_account").await?;
        let stale = read(&stalled).await?;
        println!(
            "fence {} reads {stale}, and its holder stalls",
            stalled.fence()
        );

        let next = locks.acquire("example_account").await?;
        let seen = read(&next).await?;
        println!("fence {} takes over, and reads {seen}", next.fence());

        let late = write(&stalled, stale - 30)
            .await
            .expect_err("the fence is stale");
        println!("the first holder wakes up, and cannot withdraw 30: {late}");

        write(&next, seen - 50).await?;
        println!(
            "the second withdraws 50, which leaves {}",
            read(&next).await?
        );
        Ok(next.release().await?)
    })
}
