//! Anybody who may write to a lock directory may have planted things in it, and we may be root.
//! So every change goes through the directory's descriptor, one name at a time, and follows no link.

mod dir;
mod file;
mod file_system;
mod resolve;
mod writers;

pub(crate) use dir::Dir;
