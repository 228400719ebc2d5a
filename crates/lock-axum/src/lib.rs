//! One line to serialise an axum route by key: [`LockLayer`] takes a lock named after the request,
//! and the handler gets its fence from [`Locked`].
//!
//! ```
//! use std::sync::Arc;
//!
//! use axum::{Router, extract::Path, routing::post};
//! use lock_axum::{LockLayer, Locked};
//! use lock_local::LocalLocker;
//!
//! async fn withdraw(lock: Locked) -> String {
//!     format!("alone, with fence {}", lock.fence())
//! }
//!
//! let locker = Arc::new(LocalLocker::without_expiry());
//! let by_account = LockLayer::new(locker, |Path(id): Path<u64>| format!("account:{id}"));
//! let app: Router = Router::new().route("/accounts/{id}", post(withdraw).route_layer(by_account));
//! ```

#![forbid(unsafe_code)]

mod acquire;
mod body;
mod budget;
mod hold;
mod layer;
mod locked;
mod rejection;
mod service;
mod upload;
mod waiters;

pub use layer::LockLayer;
pub use locked::Locked;
pub use rejection::LockRejection;
pub use service::LockService;
