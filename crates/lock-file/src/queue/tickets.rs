//! The files in a queue directory.

use std::io::ErrorKind;

use crate::{
    failure::{Failure, Result},
    names::ticket_number,
    os::{Dir, OpenFile},
};

/// A waiter's own ticket, locked. Dropping it removes it.
pub(super) struct Ticket {
    queue: Dir,
    /// Taken only by the drop.
    file: Option<OpenFile>,
}

impl Ticket {
    /// Fails as removed if another waiter took it for a dead one before it was locked.
    pub(super) fn create(queue: Dir, name: &str) -> Result<Self> {
        let (path, file) = (queue.path().join(name), queue.create_file(name)?);
        let locked = file.try_lock();
        let ticket = Self {
            queue,
            file: Some(file),
        };
        if locked? && ticket.in_place()? {
            return Ok(ticket);
        }
        Err(Failure::removed(path))
    }

    pub(super) fn in_place(&self) -> Result<bool> {
        self.file.as_ref().map_or(Ok(false), OpenFile::in_place)
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if let Some(file) = self.file.take() {
            let _ = file.unlock();
            self.queue.remove(file);
        }
    }
}

/// The names of the tickets, in order.
pub(super) fn list(queue: &Dir) -> Result<Vec<String>> {
    let mut tickets = queue.names()?;
    tickets.retain(|name| ticket_number(name).is_some());
    tickets.sort_unstable();
    Ok(tickets)
}

/// Opens a ticket if its waiter is alive, and otherwise removes it.
pub(super) fn open_if_alive(queue: &Dir, name: &str) -> Result<Option<OpenFile>> {
    match queue.open_file(name) {
        Ok(Some(ticket)) if ticket.is_locked()? => return Ok(Some(ticket)),
        Ok(Some(ticket)) => queue.remove(ticket),
        Ok(None) => {}
        // Its maker has not yet shared it. If that is alive, it starts again.
        Err(failure) if failure.kind() == ErrorKind::PermissionDenied => queue.remove_file(name),
        Err(failure) => return Err(failure),
    }
    Ok(None)
}

/// Removes the queue `name` unless a live waiter has a ticket there, and says whether one has.
pub(crate) fn remove_unless_in_use(dir: &Dir, name: &str) -> bool {
    let Ok(Some(queue)) = dir.open_dir(name) else {
        return false;
    };
    let alive = |ticket: &String| !matches!(open_if_alive(&queue, ticket), Ok(None));
    // From the back, since nobody watches the last ticket, and closing one wakes its watcher.
    let in_use = list(&queue).unwrap_or_default().iter().rev().any(alive);
    if !in_use {
        dir.remove_empty_dir(name);
    }
    in_use
}
