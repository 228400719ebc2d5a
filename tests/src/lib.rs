//! Support for tests across crates, processes and real servers.
//!
//! - [`Kind::database`]: an empty database on a server that `tests/with-servers` shares out.
//! - [`Server`]: a private server, which a test may crash.
//! - [`Proxy`]: a network that a test may silence or cut.
//! - [`Delay`]: a network with a round trip of a given length.
//! - [`Network`]: a network namespace, in which a host can vanish.
//! - [`child::Child`]: a worker process, which a test may stop or kill.
//!
//! Everything here panics where it cannot do as asked, which fails the test that called it.

use std::time::Duration;

pub mod child;
#[cfg(unix)]
mod database;
#[cfg(unix)]
mod delay;
#[cfg(unix)]
mod network;
mod proxy;
#[cfg(unix)]
mod server;
pub mod sql;

#[cfg(unix)]
pub use database::{Database, PoolMode};
#[cfg(unix)]
pub use delay::Delay;
#[cfg(unix)]
pub use network::Network;
pub use proxy::Proxy;
#[cfg(unix)]
pub use server::{Kind, Server};

/// How long to wait for what must happen: long enough for a loaded machine.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Whether this system shows every file lock: Linux does, outside a container.
pub fn sees_every_lock() -> bool {
    std::fs::read_link("/proc/self/ns/pid")
        .is_ok_and(|namespace| namespace.as_os_str() == "pid:[4026531836]")
}
