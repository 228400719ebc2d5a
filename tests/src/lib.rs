//! Tests across crates, processes and real servers.
