//! Keeps files and descriptors in proportion to the names in use.

mod idle;
mod sweep;

pub(crate) use idle::IdleFiles;
pub(crate) use sweep::Sweeper;
