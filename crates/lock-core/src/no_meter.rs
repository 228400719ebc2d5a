//! `meter.rs` without the feature `metrics`: empty types, and calls that compile to nothing.

use std::time::Duration;

use crate::{Fence, Loss};

#[inline]
pub(crate) fn granted(_: &'static str, _: Duration) {}

#[inline]
pub(crate) fn held_for(_: &'static str, _: Duration) {}

#[inline]
pub(crate) fn lost(_: &'static str, _: Loss) {}

#[inline]
pub(crate) fn failed(_: &'static str, _: &'static str) {}

pub(crate) struct Count;

impl Count {
    #[inline]
    pub(crate) fn waiting(_: &'static str) -> Self {
        Self
    }
}

#[derive(Debug)]
pub(crate) struct HeldLease;

impl HeldLease {
    pub(crate) fn new(_: &'static str) -> Self {
        Self
    }

    pub(crate) fn end(&self) {}
}

#[derive(Debug, Default)]
pub(crate) struct HeldLeases(());

impl HeldLeases {
    #[inline]
    pub(crate) fn add(&self, _: &'static str, _: Fence) {}

    #[inline]
    pub(crate) fn end(&self, _: Fence) {}
}
