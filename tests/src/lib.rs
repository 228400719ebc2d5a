//! Support for tests across crates, processes and real servers.
//!
//! Everything here panics where it cannot do as asked, which fails the test that called it.

use std::time::Duration;

pub mod child;

/// How long to wait for what must happen: long enough for a loaded machine.
pub const PATIENCE: Duration = Duration::from_secs(60);
