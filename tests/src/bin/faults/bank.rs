//! The resource that the locks protect: one account for each name.

use std::collections::HashSet;

use lock_core::{Fence, Fenced, Result};

use crate::NAMES;

pub(crate) const OPENING_BALANCE: i64 = 1000;

/// Money stays within a branch of this many accounts, so a reader needs only those for a total.
pub(crate) const BRANCH: usize = 3;

/// The accounts of some branch, in rising order.
pub(crate) fn random_branch(random: &mut fastrand::Rng) -> [usize; BRANCH] {
    let first = BRANCH * random.usize(..NAMES / BRANCH);
    std::array::from_fn(|index| first + index)
}

/// Padded, so that `acquire_all` takes names in the order of their numbers.
pub(crate) fn lock_name(account: usize) -> String {
    format!("{account:02}")
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Account {
    pub(crate) balance: i64,
    /// How many transfers have touched it. Lost updates cannot cancel out here.
    pub(crate) moves: i64,
}

/// Moves money between two accounts, by reading both and writing both back.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Transfer {
    /// Saved with the balances, so that the checker knows whether it happened.
    pub(crate) id: i64,
    /// In rising order.
    pub(crate) names: [usize; 2],
    /// From the first to the second, or back if negative.
    pub(crate) amount: i64,
}

impl Transfer {
    pub(crate) fn random(random: &mut fastrand::Rng) -> Self {
        let mut branch = random_branch(random);
        random.shuffle(&mut branch);
        let mut names = [branch[0], branch[1]];
        names.sort_unstable();
        Self {
            id: random.i64(1..),
            names,
            amount: random.i64(-99..100),
        }
    }

    pub(crate) fn apply(&self, [from, to]: [Account; 2]) -> [Account; 2] {
        [(from, -self.amount), (to, self.amount)].map(|(account, change)| Account {
            balance: account.balance + change,
            moves: account.moves + 1,
        })
    }
}

/// What a bank has at the end of a run.
#[derive(Default)]
pub(crate) struct Books {
    pub(crate) accounts: Vec<Account>,
    pub(crate) transfers: HashSet<i64>,
}

/// The bank of the backends that have no database. It lives in the supervisor.
pub(crate) struct MemoryBank {
    accounts: [Fenced<Account>; NAMES],
    transfers: HashSet<i64>,
}

impl Default for MemoryBank {
    fn default() -> Self {
        let opened = Account {
            balance: OPENING_BALANCE,
            moves: 0,
        };
        Self {
            accounts: [opened; NAMES].map(Fenced::new),
            transfers: HashSet::new(),
        }
    }
}

impl MemoryBank {
    pub(crate) fn read(&self, name: usize, fence: Option<Fence>) -> Result<Account> {
        match fence {
            Some(fence) => self.accounts[name].read(fence, |account| *account),
            None => Ok(self.accounts[name].peek(|account| *account)),
        }
    }

    /// Writes both accounts or neither.
    pub(crate) fn write(&mut self, id: i64, [a, b]: [(usize, Fence, Account); 2]) -> Result<()> {
        self.accounts[a.0].write(a.1, |first| {
            self.accounts[b.0].write(b.1, |second| (*first, *second) = (a.2, b.2))
        })??;
        self.transfers.insert(id);
        Ok(())
    }

    pub(crate) fn close(self) -> Books {
        Books {
            accounts: self.accounts.map(Fenced::into_inner).into(),
            transfers: self.transfers,
        }
    }
}
