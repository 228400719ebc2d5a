//! Two readers share a name, a writer waits for both, and a later reader waits for the writer.

use std::time::Duration;

use fenced_lock::{Result, prelude::*};
use tokio::time::sleep;

#[tokio::main]
async fn main() -> Result<()> {
    let locks = LocalLocker::new(Duration::from_secs(30))?;
    let price = Fenced::new(100);

    let read = async |id: u32| -> Result<()> {
        let lease = locks.acquire_shared("prices").await?;
        println!(
            "reader {id} sees {}",
            price.read(lease.fence(), |price| *price)?
        );
        sleep(Duration::from_millis(200)).await;
        println!("reader {id} is done");
        lease.release().await
    };
    let write = locks.with_lock("prices", async |fence| {
        println!("the writer raises the price");
        price.write(fence, |price| *price += 10)
    });
    tokio::try_join!(read(1), read(2), write, read(3))?;
    Ok(())
}
