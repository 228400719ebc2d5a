//! Tasks share a name; then a stalled holder is taken over, and the fence refuses its late write.

use std::{sync::Arc, time::Duration};

use fenced_lock::{Result, prelude::*};
use tokio::{task::JoinSet, time::sleep};

#[tokio::main]
async fn main() -> Result<()> {
    let locks = LocalLocker::new(Duration::from_millis(500))?;
    let balance = Arc::new(Fenced::new(0));

    println!("Three tasks deposit into one account, in turn.");
    let mut tasks = JoinSet::new();
    for task in 1..=3 {
        let (locks, balance) = (locks.clone(), Arc::clone(&balance));
        tasks.spawn(async move {
            let deposit = locks.with_lock("account:7", async |fence| {
                let before = balance.peek(|balance| *balance);
                sleep(Duration::from_millis(10)).await;
                balance.write(fence, |balance| *balance = before + 100)?;
                println!(
                    "  task {task} has fence {fence}, and writes {}",
                    before + 100
                );
                Ok(())
            });
            deposit.await
        });
    }
    tasks.join_all().await.into_iter().collect::<Result<()>>()?;

    println!("A holder stalls for longer than its lease.");
    let stalled = locks.acquire("account:7").await?;
    let stale = balance.peek(|balance| *balance);
    println!(
        "  it has fence {}, reads {stale}, and stops",
        stalled.fence()
    );

    let next = locks.acquire("account:7").await?;
    balance.write(next.fence(), |balance| *balance += 50)?;
    println!(
        "  at its deadline a waiter takes over with fence {}, and adds 50",
        next.fence()
    );
    next.release().await?;

    println!("The stalled holder wakes up, and would overwrite that.");
    let late = balance.write(stalled.fence(), |balance| *balance = stale + 1);
    println!(
        "  its write is refused: {}",
        late.expect_err("the fence is stale")
    );
    println!(
        "  and so is its {}",
        stalled.release().await.expect_err("the lease is over")
    );

    println!(
        "The balance is {}: nothing was lost.",
        balance.peek(|balance| *balance)
    );
    Ok(())
}
