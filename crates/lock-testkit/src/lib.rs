//! The fenced-lock contract as a test suite for any backend.
