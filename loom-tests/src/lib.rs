//! Loom models of the lock-local source.
