//! Stands in for a store such as etcd: numbered entries that expire unless they are renewed.

use std::{
    collections::BTreeMap,
    io,
    sync::{Arc, Mutex},
    time::Duration,
};

use fenced_lock::Fence;
use futures_util::future::BoxFuture;
use tokio::time::{Instant, sleep};

/// A client. Each request is sent at the call, in order, whether or not its answer is awaited.
#[derive(Clone)]
pub(crate) struct Store {
    pub(crate) ttl: Duration,
    state: Arc<Mutex<State>>,
}

pub(crate) type Answer<T> = BoxFuture<'static, io::Result<T>>;

/// Where an entry stands among those of its name.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Standing {
    /// It is the oldest, and has this number.
    First(Fence),
    Behind,
    Gone,
}

pub(crate) struct State {
    /// By the client's id for each.
    pub(crate) entries: BTreeMap<u128, Entry>,
    pub(crate) is_down: bool,
    last_number: u64,
}

pub(crate) struct Entry {
    pub(crate) name: String,
    number: u64,
    expires: Instant,
}

impl Store {
    pub(crate) fn new(ttl: Duration) -> Self {
        let state = State {
            entries: BTreeMap::new(),
            is_down: false,
            last_number: Fence::from_clock().get(),
        };
        let state = Arc::new(Mutex::new(state));
        Self { ttl, state }
    }

    /// Renews the entry `id`. One that is gone is made anew for `name`, if that is given.
    pub(crate) fn renew(&self, id: u128, name: Option<&str>) -> Answer<Standing> {
        self.request(|state| {
            let expires = Instant::now() + self.ttl;
            if let Some(entry) = state.entries.get_mut(&id) {
                entry.expires = expires;
            } else if let Some(name) = name {
                state.last_number += 1;
                let (name, number) = (name.to_owned(), state.last_number);
                state.entries.insert(
                    id,
                    Entry {
                        name,
                        number,
                        expires,
                    },
                );
            }
            state.standing(id)
        })
    }

    pub(crate) fn look(&self, id: u128) -> Answer<Standing> {
        self.request(|state| state.standing(id))
    }

    /// Says whether the entry was there.
    pub(crate) fn remove(&self, id: u128) -> Answer<bool> {
        self.request(|state| state.entries.remove(&id).is_some())
    }

    pub(crate) fn with_state<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock().unwrap();
        state
            .entries
            .retain(|_, entry| entry.expires > Instant::now());
        change(&mut state)
    }

    fn request<T: Send + 'static>(&self, change: impl FnOnce(&mut State) -> T) -> Answer<T> {
        let answer = self.with_state(|state| (!state.is_down).then(|| change(state)));
        Box::pin(async {
            sleep(Duration::from_millis(1)).await;
            answer.ok_or_else(|| io::ErrorKind::ConnectionRefused.into())
        })
    }
}

impl State {
    fn standing(&self, id: u128) -> Standing {
        let Some(Entry { name, number, .. }) = self.entries.get(&id) else {
            return Standing::Gone;
        };
        let mut others = self.entries.values();
        match others.any(|other| other.name == *name && other.number < *number) {
            true => Standing::Behind,
            false => Fence::new(*number).map_or(Standing::Gone, Standing::First),
        }
    }
}
