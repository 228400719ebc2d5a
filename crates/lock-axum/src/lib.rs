//! A tower layer that serialises an axum route by key, with a fenced lease.
