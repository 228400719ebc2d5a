//! Row locks.

use futures_util::future::join_all;
use lock_sql::{Error, RowLock, SqlLocker, Transaction};
use sqlx::AssertSqlSafe;

use crate::env::*;

on!(servers:
    buyers_never_oversell,
    workers_that_skip_locked_rows_claim_each_job_once,
    readers_share_a_row_and_keep_writers_out,
);

async fn select<DB: Db, const WAITS: bool>(
    tx: &mut Transaction<'_, DB>,
    select: &str,
    lock: RowLock<WAITS>,
) -> Result<Vec<i64>, Error> {
    let select = tx.locking(AssertSqlSafe(select), lock)?;
    run::<DB>(tx, select.as_str()).await
}

async fn buyers_never_oversell<DB: Db>(env: Env<DB>) {
    env.run(
        "CREATE TABLE shelf (id INT PRIMARY KEY, stock BIGINT); INSERT INTO shelf VALUES (7, 10)",
    )
    .await;
    let locks = env.locker().await;
    let buy = async |_| {
        let transaction = locks.with_transaction(async |tx| {
            let stock = select(
                tx,
                "SELECT stock FROM shelf WHERE id = 7 -- a comment",
                RowLock::for_update(),
            )
            .await?[0];
            if stock > 0 {
                run::<DB>(tx, format!("UPDATE shelf SET stock = {}", stock - 1)).await?;
            }
            Ok::<_, Error>(usize::from(stock > 0))
        });
        transaction.await.unwrap()
    };
    assert_eq!(join_all((0..50).map(buy)).await.iter().sum::<usize>(), 10);
    assert_eq!(env.run("SELECT stock FROM shelf").await, [0]);
}

async fn workers_that_skip_locked_rows_claim_each_job_once<DB: Db>(env: Env<DB>) {
    let (locks, _) = env.pair().await;
    let jobs: Vec<_> = (0..1000).map(|n| format!("({n})")).collect();
    env.run(&format!("INSERT INTO log VALUES {}", jobs.join(", ")))
        .await;
    let claim = async || {
        let transaction = locks.with_transaction(async |tx| {
            let job = select(
                tx,
                "SELECT n FROM log ORDER BY n LIMIT 1;",
                RowLock::for_update().skip_locked(),
            )
            .await?;
            if let [job] = job[..] {
                run::<DB>(tx, format!("DELETE FROM log WHERE n = {job}")).await?;
            }
            Ok::<_, Error>(job.first().copied())
        });
        transaction.await.unwrap()
    };
    let work = async |_| {
        let mut claimed = Vec::new();
        while let Some(job) = claim().await {
            claimed.push(job);
        }
        claimed
    };
    let mut claimed = join_all((0..8).map(work)).await.concat();
    claimed.sort_unstable();
    assert_eq!(claimed, Vec::from_iter(0..1000));
}

async fn readers_share_a_row_and_keep_writers_out<DB: Db>(env: Env<DB>) {
    const ROW: &str = "SELECT n FROM log WHERE n = 1";
    async fn at_once<DB: Db>(
        locks: &SqlLocker<DB>,
        lock: RowLock<false>,
    ) -> Result<Vec<i64>, Error> {
        locks
            .with_transaction(async |tx| select(tx, ROW, lock).await)
            .await
    }

    let (locks, rival) = env.pair().await;
    env.run("INSERT INTO log VALUES (1)").await;
    let reader = locks.with_transaction(async |tx| {
        select(tx, ROW, RowLock::for_share()).await?;
        assert_eq!(at_once(&rival, RowLock::for_share().nowait()).await?, [1]);
        assert_eq!(
            at_once(&rival, RowLock::for_update().skip_locked()).await?,
            []
        );
        assert!(
            at_once(&rival, RowLock::for_update().nowait())
                .await
                .unwrap_err()
                .is_row_locked()
        );
        let impatient = env.spell(
            "SET LOCAL lock_timeout = 50",
            "SET innodb_lock_wait_timeout = 1",
        );
        let writer = rival.with_transaction(async |tx| {
            run::<DB>(tx, format!("{impatient}; DELETE FROM log")).await
        });
        assert!(writer.await.unwrap_err().is_row_locked());
        Ok::<_, Error>(())
    });
    reader.await.unwrap();
    assert_eq!(
        at_once(&rival, RowLock::for_update().nowait())
            .await
            .unwrap(),
        [1]
    );
    let duplicate = locks.with_transaction(async |tx| write::<DB>(tx, 1).await);
    assert!(!duplicate.await.unwrap_err().is_row_locked());
}
