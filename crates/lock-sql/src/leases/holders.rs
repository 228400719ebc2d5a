//! Asking the server who holds a name.

use std::sync::Arc;

use lock_core::{Holder, Mode};

use super::{driver::Driver, fault::Fault};
use crate::{options::PATIENCE, rows::Rows};

pub(super) async fn find(driver: &Arc<Driver>, name: &str) -> Result<Vec<Holder>, Fault> {
    let key = driver.server.key(name, Mode::Exclusive);
    let [detailed, bare] = driver.server.holders(key);
    let ask = async {
        let own = driver.lease_on(key);
        let rows = match driver.query(detailed).await {
            Err(Fault::Statement(_)) => driver.query(bare).await?,
            rows => rows?,
        };
        let mut holders: Vec<_> = (0..rows.len()).map(|row| read(&rows, row)).collect();
        // A lease that was held before the query and after it is the holder that it found.
        if let (Some((link, fence)), [holder]) = (own, &mut holders[..])
            && driver.confirm(link).await.is_ok()
            && driver.lease_on(key) == own
        {
            holder.fence = Some(fence);
        }
        Ok(holders)
    };
    let answer = driver.clock.within(PATIENCE, ask).await;
    answer.unwrap_or_else(|| Err(Fault::silent()))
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
