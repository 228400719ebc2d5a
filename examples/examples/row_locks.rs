//! An inventory that is never oversold, and a work queue, on a server:
//! `cargo run --example row_locks --features sql URL`.

mod database;

use database::{Outcome, on_any_database};
use fenced_lock::sql::{Error, RowLock};
use sqlx::{QueryBuilder, query, query_scalar, raw_sql};

const SET_UP: &str = "
    DROP TABLE IF EXISTS example_stock;
    DROP TABLE IF EXISTS example_jobs;
    CREATE TABLE example_stock (id INT PRIMARY KEY, stock INT NOT NULL);
    CREATE TABLE example_jobs (id INT PRIMARY KEY);
    INSERT INTO example_stock VALUES (7, 2);
    INSERT INTO example_jobs VALUES (1), (2), (3), (4), (5), (6);";

#[tokio::main]
async fn main() -> Outcome {
    if std::env::args().len() < 2 {
        return Err(
            "give the URL of a PostgreSQL, MySQL or MariaDB database: SQLite has no row locks"
                .into(),
        );
    }
    on_any_database!(|connect| {
        let locks = connect().await?;
        locks
            .with_session(async |session| {
                Ok::<_, Error>(raw_sql(SET_UP).execute(&mut **session).await?)
            })
            .await?;

        // Each buyer waits for the row, and so sees the last one's purchase.
        let buy = async |buyer: u32| {
            let outcome = locks.with_transaction(async |tx| {
                let select = tx.locking(
                    "SELECT stock FROM example_stock WHERE id = 7",
                    RowLock::for_update(),
                )?;
                let stock: i32 = query_scalar(select).fetch_one(&mut **tx).await?;
                if stock == 0 {
                    return Ok::<_, Error>("finds it sold out");
                }
                query("UPDATE example_stock SET stock = stock - 1 WHERE id = 7")
                    .execute(&mut **tx)
                    .await?;
                Ok("gets one")
            });
            outcome.await.map(|what| println!("buyer {buyer} {what}"))
        };
        tokio::try_join!(buy(1), buy(2), buy(3))?;

        // Each worker passes over the jobs that others have claimed.
        let claim = async || {
            let job = locks.with_transaction(async |tx| {
                let first = "SELECT id FROM example_jobs ORDER BY id LIMIT 1";
                let select = tx.locking(first, RowLock::for_update().skip_locked())?;
                let job: Option<i32> = query_scalar(select).fetch_optional(&mut **tx).await?;
                if let Some(job) = job {
                    let mut delete = QueryBuilder::new("DELETE FROM example_jobs WHERE id = ");
                    delete.push_bind(job).build().execute(&mut **tx).await?;
                }
                Ok::<_, Error>(job)
            });
            job.await
        };
        let work = async |worker: u32| {
            while let Some(job) = claim().await? {
                println!("worker {worker} did job {job}");
            }
            Ok::<_, Error>(())
        };
        tokio::try_join!(work(1), work(2))?;
        Ok(())
    })
}
