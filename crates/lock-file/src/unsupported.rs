//! Stands in for `unix` on other platforms, where no store can be opened.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use lock_core::Fence;

use crate::failure::{Failure, Result};

pub(crate) enum Store {}

pub(crate) struct Hold(Arc<Store>);

impl Store {
    pub(crate) async fn open(path: &Path, _: Duration) -> Result<Arc<Self>> {
        Err(Failure::refused(path, "file locks need a Unix system"))
    }

    pub(crate) fn path(&self) -> &Path {
        match *self {}
    }

    pub(crate) fn lock_path(&self, _: &str) -> PathBuf {
        match *self {}
    }

    pub(crate) async fn acquire(&self, _: &str, _: impl FnMut()) -> Result<Hold> {
        match *self {}
    }

    pub(crate) async fn try_acquire(&self, _: &str) -> Result<Option<Hold>> {
        match *self {}
    }
}

impl Hold {
    pub(crate) fn name(&self) -> Arc<str> {
        match *self.0 {}
    }

    pub(crate) fn fence(&self) -> Fence {
        match *self.0 {}
    }

    pub(crate) fn in_place(&self) -> Result<bool> {
        match *self.0 {}
    }
}
