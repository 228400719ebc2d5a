//! Tasks share a name; then a holder stalls between its read and its write, which is refused.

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
                let before = balance.read(fence, |balance| *balance)?;
                sleep(Duration::from_millis(10)).await;
                balance.write(fence, |balance| *balance = before + 100)?;
                println!(
                    "  task {task} has fence {fence}, and writes {}",
                    before + 100
                );
                Ok::<_, LockError>(())
            });
            deposit.await
        });
    }
    tasks.join_all().await.into_iter().collect::<Result<()>>()?;

    println!("A holder stalls for longer than its lease.");
    let stalled = locks.acquire("account:7").await?;
    let stale = balance.read(stalled.fence(), |balance| *balance)?;
    println!(
        "  it has fence {}, reads {stale}, and stops",
        stalled.fence()
    );

    let next = locks.acquire("account:7").await?;
    let seen = balance.read(next.fence(), |balance| *balance)?;
    println!(
        "  a waiter takes over with fence {}, and reads {seen}",
        next.fence()
    );

    println!("The stalled holder wakes up before the new one has written.");
    let late = balance.write(stalled.fence(), |balance| *balance = stale + 1);
    println!(
        "  its write is refused: {}",
        late.expect_err("the fence is stale")
    );
    balance.write(next.fence(), |balance| *balance = seen + 50)?;
    println!("  the new holder adds 50 to what it read, which is still true");
    next.release().await?;

    println!(
        "The balance is {}: nothing was lost.",
        balance.peek(|balance| *balance)
    );
    Ok(())
}
