//! Side-by-side benchmarks against other lock crates.
