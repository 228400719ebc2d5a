//! `fenced-lock status`.

use std::io::{ErrorKind, Write, stdout};

use fenced_lock::{Holder, backend::check_name};
use serde_json::{Value, json};

use crate::{args::StatusArgs, backend::Backend, failure::Failure, location::Location};

pub(crate) async fn status(args: StatusArgs) -> Result<(), Failure> {
    let name = &args.name;
    check_name(name)?;
    let holders = match args.location.resolve()? {
        // Opening would create it, and for whoever is looking rather than for its service.
        Location::Dir(path) | Location::Sqlite(path) if matches!(path.try_exists(), Ok(false)) => {
            Vec::new()
        }
        location => {
            let backend = Backend::open(location, None).await?;
            let holders = backend.inspect.holders(name).await;
            backend.close().await;
            holders?
        }
    };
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
