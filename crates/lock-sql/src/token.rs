use std::{
    fmt,
    hash::{BuildHasher, RandomState},
};

/// Marks a scope or a wait on the server, so that another connection can find and stop it.
/// A backend's id would not do: after a restart, or behind a pooler, it can be another client's.
#[derive(Clone, Copy)]
pub(crate) struct Token(u64);

impl Token {
    pub(crate) fn new() -> Self {
        Self(RandomState::new().hash_one(()))
    }
}

impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "fenced-lock {:016x}", self.0)
    }
}
