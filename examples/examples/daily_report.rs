//! One of several workers makes the day's report: `cargo run --example daily_report --features sql [URL]`.

mod database;

use database::{Outcome, on_any_database};
use fenced_lock::sql::Error;
use sqlx::query;

#[tokio::main]
async fn main() -> Outcome {
    on_any_database!(|connect| {
        let locks = connect().await?;
        let create = query("CREATE TABLE IF NOT EXISTS example_reports (day DATE PRIMARY KEY)");
        locks
            .with_session(async |session| Ok::<_, Error>(create.execute(&mut **session).await?))
            .await?;

        let worker = async |id: u32| {
            let outcome = locks.with_session(async |session| {
                if session.try_lock("daily-report").await?.is_none() {
                    return Ok("finds another at work");
                }
                // The lock keeps out those who come at the same time; this, those who come later.
                let made = query("SELECT 1 FROM example_reports WHERE day = CURRENT_DATE");
                if made.fetch_optional(&mut **session).await?.is_some() {
                    return Ok("finds the report made");
                }
                let save = session.with_transaction(async |tx| {
                    query("INSERT INTO example_reports VALUES (CURRENT_DATE)")
                        .execute(&mut **tx)
                        .await?;
                    Ok::<_, Error>("makes the report")
                });
                save.await
            });
            outcome.await.map(|what| println!("worker {id} {what}"))
        };
        tokio::try_join!(worker(1), worker(2), worker(3))?;
        Ok(worker(4).await?)
    })
}
