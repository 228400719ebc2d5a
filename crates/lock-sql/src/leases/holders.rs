//! Asking the server who holds a name.

use std::sync::Arc;

use lock_core::{Holder, Mode, backend::check_name};
use tokio::time::timeout;

use super::{driver::Driver, fault::Fault};
use crate::{options::PATIENCE, rows::Rows};

pub(super) async fn find(driver: &Arc<Driver>, name: &str) -> Result<Vec<Holder>, Fault> {
    let key = driver.server.key(name, Mode::Exclusive);
    let find = async {
        let own = driver.lease_on(key);
        let mut holders = ask(driver.server.holders(key), |sql| driver.query(sql)).await?;
        // A lease that was held before the query and after it is the holder that it found.
        if let (Some((link, fence)), [holder]) = (own, &mut holders[..])
            && driver.confirm(link).await.is_ok()
            && driver.lease_on(key) == own
        {
            holder.fence = Some(fence);
        }
        Ok(holders)
    };
    let answer = driver.clock.within(PATIENCE, find).await;
    answer.unwrap_or_else(|| Err(Fault::silent()))
}

/// For a caller that has no locker. `query` runs on a connection of its pool, and `is_primary`
/// gives a row unless the server is a standby, which knows nothing of the primary's locks.
pub(crate) async fn look<F: Future<Output = Result<Rows, Fault>>>(
    name: &str,
    is_primary: String,
    queries: [String; 2],
    query: impl Fn(String) -> F,
) -> lock_core::Result<Vec<Holder>> {
    check_name(name)?;
    let look = async {
        if query(is_primary).await?.len() == 0 {
            return Err(Fault::broken(
                "the server is a standby or read-only: ask the primary",
            ));
        }
        ask(queries, &query).await
    };
    let found = timeout(PATIENCE, look).await;
    let found = found.unwrap_or_else(|_| Err(Fault::silent()));
    found.map_err(|fault| fault.into_error("holders", name))
}

async fn ask<F: Future<Output = Result<Rows, Fault>>>(
    [detailed, bare]: [String; 2],
    query: impl Fn(String) -> F,
) -> Result<Vec<Holder>, Fault> {
    let rows = match query(detailed).await {
        Err(Fault::Statement(_)) => query(bare).await?,
        rows => rows?,
    };
    Ok((0..rows.len()).map(|row| read(&rows, row)).collect())
}

fn read(rows: &Rows, row: usize) -> Holder {
    let text = |column| rows.text(row, column).filter(|text| !text.is_empty());
    let mut holder = Holder::default();
    if rows.is_true(row, 0) {
        holder.mode = Mode::Shared;
    }
    holder.connection = text(1).and_then(|id| id.parse().ok());
    [holder.user, holder.host, holder.program] = [2, 3, 4].map(|n| text(n).map(str::to_owned));
    holder.pid = text(5).and_then(|pid| pid.parse().ok());
    holder
}
