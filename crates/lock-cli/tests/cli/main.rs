//! The command as a real process.

#![cfg(target_os = "linux")]

mod backends;
mod command;
mod connecting;
mod ending;
mod support;
mod terminal;
mod usage;
mod users;
