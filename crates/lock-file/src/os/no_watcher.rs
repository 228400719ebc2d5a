//! Stands in for `inotify` where there is none, so that waiters just poll.

use std::path::Path;

use super::Changes;

#[derive(Default)]
pub(crate) struct Watcher(());

pub(crate) enum Watch {}

impl Watcher {
    pub(crate) fn watch(&self, _: &[(&Path, Changes)]) -> Option<Watch> {
        None
    }
}

impl Watch {
    pub(crate) async fn changed(&self) {
        match *self {}
    }
}

impl Drop for Watch {
    fn drop(&mut self) {}
}
