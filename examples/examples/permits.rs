//! Six exports, at most two at a time. With a file or SQL locker, the bound spans processes.

use std::{sync::Arc, time::Duration};

use fenced_lock::{Result, prelude::*};
use tokio::{task::JoinSet, time::sleep};

async fn export(id: u64, exports: Permits) -> Result<()> {
    let permit = exports.acquire().await?;
    let work = async {
        println!("export {id} runs in slot {}", permit.slot());
        sleep(Duration::from_millis(100 * id)).await;
        println!("export {id} is done");
        Ok(())
    };
    permit.run(work).await
}

#[tokio::main]
async fn main() -> Result<()> {
    let locks = Arc::new(LocalLocker::new(Duration::from_secs(30))?);
    let exports = Permits::new(locks, "exports", 2)?;
    let tasks = JoinSet::from_iter((1..=6).map(|id| export(id, exports.clone())));
    tasks.join_all().await.into_iter().collect()
}
