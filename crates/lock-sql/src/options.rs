//! A locker's settings, and the constants that all databases share.

use std::time::Duration;

/// The version of the SQL objects, and of the mapping from names to keys.
const FORMAT: i64 = 1;

/// How long a database may take over a step that has nothing to wait for.
pub(crate) const PATIENCE: Duration = Duration::from_secs(5);

/// PostgreSQL's lock table promises about 6,400 entries, for the whole server.
pub(crate) const MAX_HELD: usize = 512;

#[derive(Clone, Debug)]
pub(crate) struct Options {
    pub(crate) session_timeout: Duration,
    pub(crate) max_held: Option<usize>,
    pub(crate) max_connections: u32,
    pub(crate) isolation: Option<Isolation>,
    #[cfg(any(feature = "postgres", feature = "mysql"))]
    pub(crate) namespace: String,
    #[cfg(feature = "postgres")]
    pub(crate) schema: Option<String>,
    #[cfg(feature = "postgres")]
    pub(crate) pooled: Option<bool>,
    #[cfg(feature = "sqlite")]
    pub(crate) in_process_only: bool,
}

/// The isolation level of a locker's transactions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Isolation {
    /// Each statement sees all that was committed before it, and so the last holder's writes.
    ReadCommitted,
    /// A snapshot taken before a wait for a lock hides the last holder's writes.
    RepeatableRead,
    /// The server fails a transaction that it cannot put in order; retry it.
    Serializable,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            session_timeout: Duration::from_secs(30),
            max_held: None,
            max_connections: 4,
            isolation: None,
            #[cfg(any(feature = "postgres", feature = "mysql"))]
            namespace: String::new(),
            #[cfg(feature = "postgres")]
            schema: None,
            #[cfg(feature = "postgres")]
            pooled: None,
            #[cfg(feature = "sqlite")]
            in_process_only: false,
        }
    }
}

/// Why objects of another format are refused, if they are of one.
pub(crate) fn foreign_format(format: i64) -> Option<String> {
    (format != FORMAT).then(|| {
        format!("its fenced_lock objects have format {format}, and this version reads {FORMAT}")
    })
}
