//! Stands in for `bell` where there is no inotify, so that waiters just poll.

use std::path::Path;

#[derive(Default)]
pub(super) struct Bell(());

pub(super) enum Listener {}

impl Bell {
    pub(super) fn listen(&self, _: &Path) -> Option<Listener> {
        None
    }
}

impl Listener {
    pub(super) async fn rung(&self) {
        match *self {}
    }
}
