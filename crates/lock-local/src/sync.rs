//! Every primitive that the loom models replace.

pub(crate) use std::sync::{
    Arc, Mutex,
    atomic::{AtomicI64, AtomicU32},
};

pub(crate) use foldhash::fast::RandomState as Hasher;
pub(crate) use tokio::sync::Notify;

/// Enough that threads rarely meet, and few enough for the reaper to visit them all.
pub(crate) const SHARDS: usize = 64;
