//! What needs signals, Unix permissions, mounts or `/proc`.

mod bad_input;
mod cancellation;
mod descriptors;
mod fences;
mod holders;
mod marks;
mod mounts;
mod released;
mod root;
mod scripts;
mod sharing;
mod signals;
mod support;
mod waiting;
