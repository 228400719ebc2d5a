use std::{path::Path, sync::Arc, time::Duration};

use lock_core::Fence;

use super::tickets::{self, Ticket};
use crate::{
    failure::{Failure, Result},
    names::{self, EntryNames},
    os::{Changes, Dir, Mode, OpenFile},
};

/// One request's place in the queue for a name. Dropping it leaves the queue.
pub(crate) struct Place {
    dir: Arc<Dir>,
    mode: Mode,
    marker_name: String,
    queue_name: String,
    marker: Option<OpenFile>,
    position: Position,
    /// What its ticket is or would be called. It outlasts the ticket, so that a waiter that was
    /// overtaken comes back where it was. Without one, a request is behind all who wait.
    ticket_name: Option<String>,
    ticket: Option<Ticket>,
}

enum Position {
    /// It has the marker locked, perhaps along with other readers.
    First,
    /// Another has the marker locked, and there is no ticket before this one.
    Second,
    Later {
        tickets_ahead: Vec<String>,
        /// The last of them.
        predecessor: OpenFile,
    },
}

impl Place {
    /// A place that means nothing until its first [`update`](Self::update).
    pub(crate) fn new(dir: &Arc<Dir>, entries: &EntryNames, mode: Mode) -> Self {
        Self {
            dir: Arc::clone(dir),
            mode,
            marker_name: entries.marker.clone(),
            queue_name: entries.queue(),
            marker: None,
            position: Position::Second,
            ticket_name: None,
            ticket: None,
        }
    }

    pub(crate) fn is_in(&self, dir: &Arc<Dir>) -> bool {
        Arc::ptr_eq(&self.dir, dir)
    }

    /// How many waiters are before this one at most.
    pub(crate) fn ahead(&self) -> usize {
        match &self.position {
            Position::First => 0,
            Position::Second => 1,
            Position::Later { tickets_ahead, .. } => 1 + tickets_ahead.len(),
        }
    }

    /// For how long the first writer with a ticket has waited, if there is one.
    pub(crate) fn longest_writers_wait(&self) -> Result<Option<Duration>> {
        let Some(queue) = self.dir.open_dir(&self.queue_name)? else {
            return Ok(None);
        };
        let tickets = tickets::list(&queue)?;
        let first = tickets.iter().find(|it| !names::is_readers_ticket(it));
        let waited = |since| Duration::from_micros(Fence::from_clock().get().saturating_sub(since));
        Ok(first.and_then(|it| names::ticket_number(it)).map(waited))
    }

    /// Whether the marker that it found locked was only being removed.
    pub(crate) fn marker_is_leaving(&self) -> Result<bool> {
        let size = self.marker.as_ref().map(OpenFile::size_in_place);
        let size = size.transpose()?.flatten();
        Ok(size.is_none_or(|size| size == OpenFile::BEING_REMOVED))
    }

    /// Moves up as far as it can. If it `waits` and is not first, it then has a ticket.
    pub(crate) fn update(&mut self, waits: bool) -> Result<()> {
        if !self.marker_in_place()? {
            self.marker = None;
            self.position = Position::Second;
            self.marker = Some(self.dir.open_or_create_file(&self.marker_name)?);
        }
        while self.ahead() > 0 {
            let last_number = self.find_predecessor()?;
            if self.take_marker()? || !waits || self.ticket_in_place()? {
                break;
            }
            // By the clock, so that numbers do not start again while an overtaken waiter is away.
            let number = Fence::from_clock().get().max(last_number.saturating_add(1));
            // Another may be taking a ticket too, so the loop then looks again.
            self.take_ticket(number)?;
        }
        Ok(())
    }

    /// Whether [`update`](Self::update) has something to do. This opens and closes no file,
    /// so that waiters do not keep waking each other.
    pub(crate) fn is_out_of_date(&self) -> Result<bool> {
        if let Position::Later { predecessor, .. } = &self.position
            && !(predecessor.is_locked()? && predecessor.in_place()?)
        {
            return Ok(true);
        }
        Ok(!self.marker_in_place()? || self.ahead() > 0 && !self.ticket_in_place()?)
    }

    /// The files whose changes concern this waiter, given the path of the `lock` file.
    pub(crate) fn watched<'a>(&'a self, lock: &'a Path) -> Vec<(&'a Path, Changes)> {
        let (next, of_marker) = match &self.position {
            Position::First => (lock, Changes::Announced),
            Position::Second => (lock, Changes::All),
            Position::Later { predecessor, .. } => (&*predecessor.path, Changes::Announced),
        };
        let marker = self.marker.iter().map(|file| (&*file.path, of_marker));
        marker.chain([(next, Changes::All)]).collect()
    }

    pub(crate) fn wake_all(&self) {
        self.marker.iter().for_each(OpenFile::wake_watchers);
    }

    /// Removes the waiters before this one where the system allows, so that they delay no later
    /// grant. They come back when they next run.
    pub(crate) fn overtake(&mut self) -> Result<()> {
        let passed = std::mem::replace(&mut self.position, Position::Second);
        if let Position::Later { tickets_ahead, .. } = passed
            && let Some(queue) = self.dir.open_dir(&self.queue_name)?
        {
            tickets_ahead
                .iter()
                .for_each(|name| queue.remove_file(name));
        }
        if let Some(marker) = self.marker.take() {
            self.dir.remove(marker);
        }
        self.update(false)
    }

    fn is_shared(&self) -> bool {
        self.mode == Mode::Shared
    }

    fn marker_in_place(&self) -> Result<bool> {
        self.marker.as_ref().map_or(Ok(false), OpenFile::in_place)
    }

    fn ticket_in_place(&self) -> Result<bool> {
        self.ticket.as_ref().map_or(Ok(false), Ticket::in_place)
    }

    /// Finds the nearest live ticket before ours, and gives the highest number in the queue.
    fn find_predecessor(&mut self) -> Result<u64> {
        self.position = Position::Second;
        let Some(queue) = self.dir.open_dir(&self.queue_name)? else {
            return Ok(0);
        };
        let mut tickets_ahead = tickets::list(&queue)?;
        let last_number = tickets_ahead.last().and_then(|t| names::ticket_number(t));
        tickets_ahead.retain(|other| self.ticket_name.as_ref().is_none_or(|own| other < own));
        if self.is_shared() {
            tickets_ahead.retain(|other| !names::is_readers_ticket(other));
        }
        while let Some(nearest) = tickets_ahead.last() {
            if let Some(predecessor) = tickets::open_if_alive(&queue, nearest)? {
                self.position = Position::Later {
                    tickets_ahead,
                    predecessor,
                };
                break;
            }
            tickets_ahead.pop();
        }
        Ok(last_number.unwrap_or(0))
    }

    /// Moves from second to first, if the marker is free.
    pub(crate) fn take_marker(&mut self) -> Result<bool> {
        let taken = match (&self.position, &self.marker) {
            (Position::Second, Some(marker)) => marker.try_lock_as(self.mode)?,
            _ => false,
        };
        if taken {
            self.position = Position::First;
            let shared = self.is_shared();
            (self.ticket_name).get_or_insert_with(|| names::ticket(0, shared));
            if self.ticket.take().is_some() {
                self.dir.remove_empty_dir(&self.queue_name);
            }
        }
        Ok(taken)
    }

    fn take_ticket(&mut self, number: u64) -> Result<()> {
        self.ticket = None;
        if !self.dir.has(&self.queue_name) {
            self.dir.ensure_dir(&self.queue_name)?;
        }
        let queue = self.dir.open_dir(&self.queue_name)?;
        let queue =
            queue.ok_or_else(|| Failure::removed(self.dir.path().join(&self.queue_name)))?;
        // Under a new name, so that whoever is removing the old ticket cannot remove this one.
        let earlier = self.ticket_name.as_deref().and_then(names::ticket_number);
        let name = names::ticket(earlier.unwrap_or(number), self.is_shared());
        let name = self.ticket_name.insert(name);
        self.ticket = Some(Ticket::create(queue, name)?);
        Ok(())
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let was_first = self.ahead() == 0;
        // Closes the predecessor's ticket, which Windows could not remove otherwise.
        self.position = Position::Second;
        self.ticket = None;
        let Some(marker) = self.marker.take() else {
            return;
        };
        if was_first {
            let _ = marker.unlock();
        }
        // After the unlock, so that of several who leave at once, the last removes the marker.
        if tickets::remove_unless_in_use(&self.dir, &self.queue_name) {
            return;
        }
        match self.mode {
            Mode::Exclusive => self.dir.remove_if_unlocked(marker),
            // Other readers must not take the lock that the removal needs for a writer's.
            Mode::Shared => self.dir.remove_lock_file(marker),
        }
    }
}
