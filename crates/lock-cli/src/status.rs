//! `fenced-lock status`.

use std::io::{ErrorKind, Write, stdout};

use fenced_lock::{
    FileLocker, Holder,
    backend::check_name,
    sql::{MySqlLocker, PgLocker},
};
use serde_json::{Value, json};
use tokio::time::timeout;

use crate::{
    args::StatusArgs,
    backend::{CLOSE_TIMEOUT, pool},
    failure::Failure,
    location::Location,
    say::say,
};

pub(crate) async fn status(args: StatusArgs) -> Result<(), Failure> {
    let name = &args.name;
    check_name(name)?;
    let holders = holders(args.location.resolve()?, name).await?;
    let text = if args.json {
        let holders: Vec<_> = holders.iter().map(to_json).collect();
        json!({ "name": name, "free": holders.is_empty(), "holders": holders }).to_string()
    } else if holders.is_empty() {
        "free".to_owned()
    } else {
        let lines: Vec<_> = holders.iter().map(Holder::to_string).collect();
        lines.join("\n")
    };
    match writeln!(stdout(), "{text}") {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

/// It opens no locker, which would create its files or tables, and for whoever is looking.
async fn holders(location: Location, name: &str) -> Result<Vec<Holder>, Failure> {
    let found = match location {
        Location::Dir(path) | Location::Sqlite(path) if matches!(path.try_exists(), Ok(false)) => {
            say(format_args!("{path:?} does not exist"));
            Ok(Vec::new())
        }
        Location::Dir(dir) => FileLocker::builder(dir).holders(name).await,
        Location::Sqlite(file) => {
            let unusable = |why| Failure::unavailable(format_args!("cannot use {file:?}: {why}"));
            let mut dir = file.canonicalize().map_err(unusable)?.into_os_string();
            dir.push("-locks");
            FileLocker::builder(dir).holders(name).await
        }
        Location::Postgres {
            server, namespace, ..
        } => {
            let pool = pool(*server, "PostgreSQL").await?;
            let builder = PgLocker::builder(pool.clone()).namespace(namespace);
            let found = builder.holders(name).await;
            let _ = timeout(CLOSE_TIMEOUT, pool.close()).await;
            found
        }
        Location::MySql { server, namespace } => {
            let pool = pool(*server, "MySQL").await?;
            let builder = MySqlLocker::builder(pool.clone()).namespace(namespace);
            let found = builder.holders(name).await;
            let _ = timeout(CLOSE_TIMEOUT, pool.close()).await;
            found
        }
    };
    Ok(found?)
}

fn to_json(holder: &Holder) -> Value {
    json!({
        "mode": holder.mode.to_string(),
        "program": holder.program,
        "pid": holder.pid,
        "host": holder.host,
        "user": holder.user,
        "connection": holder.connection,
        "fence": holder.fence.map(|fence| fence.get()),
    })
}
