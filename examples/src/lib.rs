//! Runnable programs, and the examples of the docs as doctests.
