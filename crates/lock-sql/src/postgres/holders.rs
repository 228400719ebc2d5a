//! How a locker's connections say whose they are, and the queries that read that.

use std::{env, process};

use sqlx::PgPool;

use super::sql::spell;
use crate::leases::rules::Key;

/// The server keeps so many bytes of an `application_name`, and only printable ASCII.
const LONGEST: usize = 63;

/// What is left of a program's name, however long its host's is.
const SHORTEST_PROGRAM: usize = 12;

/// `program[pid]@host`. The pool's own `application_name`, if it has one, is the program.
pub(super) fn application_name(pool: &PgPool) -> String {
    let options = pool.connect_options();
    let program = options.get_application_name().map(str::to_owned);
    let program =
        program.or_else(|| Some(env::current_exe().ok()?.file_name()?.display().to_string()));
    let host = whoami::hostname().unwrap_or_default();
    label(&program.unwrap_or_default(), process::id(), &host)
}

fn label(program: &str, pid: u32, host: &str) -> String {
    let ascii = |text: &str, most| -> String {
        let printable = |c| if matches!(c, ' '..='~') { c } else { '?' };
        text.chars().map(printable).take(most).collect()
    };
    let tail = format!("[{pid}]@{host}");
    let tail = ascii(&tail, LONGEST - program.len().min(SHORTEST_PROGRAM));
    ascii(program, LONGEST - tail.len()) + &tail
}

/// For [`Server::holders`](crate::leases::dialect::Server::holders). A prepared transaction holds
/// its locks with no backend.
pub(super) fn queries(key: Key) -> [String; 2] {
    let bare = format!(
        "SELECT bool_and(mode = 'ShareLock') AS shared, pid FROM pg_locks
         WHERE locktype = 'advisory' AND objsubid = 1 AND granted
             AND (classid::int8 << 32 | objid::int8) = {}
             AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
         GROUP BY pid, virtualtransaction ORDER BY pid",
        spell(key)
    );
    // As the role that logged in, which may see the addresses of its own backends.
    let detailed = format!(
        "SET LOCAL ROLE NONE;
         SELECT shared, pid, usename, coalesce(label[3], host(client_addr) || ':' || client_port),
             coalesce(label[1], application_name), label[2]
         FROM ({bare}) held LEFT JOIN pg_stat_activity USING (pid),
             regexp_match(application_name, '^(.*)[[]([0-9]+)[]]@(.*)$') label"
    );
    [detailed, bare]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_fits_and_keeps_its_process_id_and_as_much_of_its_host_as_it_can() {
        assert_eq!(label("café\n", 7, "db-1"), "caf??[7]@db-1");
        let (program, host) = ("p".repeat(99), "h".repeat(99));
        let kept = |p, h| format!("{}[4194304]@{}", &program[..p], &host[..h]);
        assert_eq!(label(&program, 4_194_304, &host[..30]), kept(23, 30));
        assert_eq!(label(&program, 4_194_304, &host), kept(12, 41));
        assert_eq!(label(&program[..3], 4_194_304, &host), kept(3, 50));
    }
}
