//! Runnable programs, and the examples of the docs as doctests.

#[cfg(all(doctest, feature = "web"))]
#[doc = include_str!("../../docs/axum.md")]
mod axum {}

#[cfg(all(doctest, feature = "sql"))]
#[doc = include_str!("../../docs/sql.md")]
mod sql {}

#[cfg(all(doctest, feature = "sql"))]
#[doc = include_str!("../../docs/transactions.md")]
mod transactions {}

#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
mod readme {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/guarantees.md")]
mod guarantees {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/local.md")]
mod local {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/patterns.md")]
mod patterns {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/file.md")]
mod file {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/operations.md")]
mod operations {}
