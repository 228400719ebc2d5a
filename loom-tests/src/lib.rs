//! Loom models of the lock-local source.
//!
//! The locker's own files are compiled here unchanged. Only `sync`, `clock` and `reaper` are
//! replaced, since loom cannot see inside tokio.

#![cfg(test)]
// The included files are the public face of their own crate, and the models use only part of it.
#![allow(dead_code, unreachable_pub)]

#[path = "../../crates/lock-local/src/effects.rs"]
mod effects;
#[path = "../../crates/lock-local/src/entries.rs"]
mod entries;
#[path = "../../crates/lock-local/src/entry.rs"]
mod entry;
#[path = "../../crates/lock-local/src/inspect.rs"]
mod inspect;
#[path = "../../crates/lock-local/src/lease.rs"]
mod lease;
#[path = "../../crates/lock-local/src/locker.rs"]
mod locker;
#[path = "../../crates/lock-local/src/marks.rs"]
mod marks;
#[path = "../../crates/lock-local/src/owner.rs"]
mod owner;
#[path = "../../crates/lock-local/src/readers.rs"]
mod readers;
#[path = "../../crates/lock-local/src/shard.rs"]
mod shard;
#[allow(clippy::modulo_one)]
#[path = "../../crates/lock-local/src/shards.rs"]
mod shards;
#[path = "../../crates/lock-local/src/table.rs"]
mod table;

mod clock;
mod models;
mod notify;
mod reaper;
mod sync;
