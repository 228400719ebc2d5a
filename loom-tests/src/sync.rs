//! Loom's primitives, one shard and a fixed hasher.

// Nothing relies on the ordering of its counts, and loom's `Arc` would multiply the schedules.
pub(crate) use std::sync::Arc;

pub(crate) use foldhash::fast::FixedState as Hasher;
pub(crate) use loom::sync::{
    Mutex,
    atomic::{AtomicI64, AtomicU32},
};

pub(crate) use crate::notify::Notify;

pub(crate) const SHARDS: usize = 1;
