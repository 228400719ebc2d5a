//! Whether a history keeps the contract.

use std::collections::BTreeMap;

use crate::{
    NAMES,
    bank::OPENING_BALANCE,
    history::{FaultKind, History, Hold, Outcome, Time, Verdict},
};

#[derive(Default)]
pub(crate) struct Report {
    /// Holders that were still at work when a later one had begun.
    pub(crate) overlaps: usize,
    /// By kind: how many, and the first.
    pub(crate) violations: BTreeMap<&'static str, (usize, String)>,
}

impl Report {
    fn add(&mut self, kind: &'static str, evidence: impl std::fmt::Debug) {
        self.violations
            .entry(kind)
            .or_insert_with(|| (0, format!("{evidence:?}")))
            .0 += 1;
    }
}

pub(crate) fn check(history: &History) -> Report {
    let mut report = Report::default();
    for name in 0..NAMES {
        let mut holds: Vec<_> = history
            .holds
            .iter()
            .filter(|hold| hold.name == name)
            .collect();
        holds.sort_by_key(|hold| hold.fence);
        for pair in holds
            .windows(2)
            .filter(|pair| pair[0].fence == pair[1].fence)
        {
            report.add("a fence was repeated", pair);
        }
        // From the highest fence down, against the first of the higher ones to be granted.
        let mut successor: Option<&Hold> = None;
        for hold in holds.into_iter().rev() {
            if let Some(next) = successor {
                check_succession(history, hold, next, &mut report);
            }
            successor = successor
                .filter(|next| next.granted < hold.granted)
                .or(Some(hold));
        }
    }
    check_books(history, &mut report);
    for leftover in &history.leftovers {
        report.add("something was left over", leftover);
    }
    report
}

fn check_books(history: &History, report: &mut Report) {
    let (accounts, saved) = (&history.books.accounts, &history.books.transfers);
    let total: i64 = accounts.iter().map(|account| account.balance).sum();
    if total != OPENING_BALANCE * accounts.len() as i64 {
        report.add("the total changed", total);
    }
    let moves: i64 = accounts.iter().map(|account| account.moves).sum();
    if moves != 2 * saved.len() as i64 {
        report.add("an update was lost", (moves, saved.len()));
    }
    for (id, outcome) in &history.transfers {
        match (outcome, saved.contains(id)) {
            (Outcome::Acknowledged, true) | (Outcome::Refused, false) => {}
            (Outcome::Acknowledged, false) => report.add("an acknowledged transfer is missing", id),
            (Outcome::Refused, true) => report.add("a refused transfer was saved", id),
            (Outcome::RefusedWhileHeld, _) => report.add("a refused holder was not told", id),
        }
    }
}

/// `next` has the higher fence.
fn check_succession(history: &History, hold: &Hold, next: &Hold, report: &mut Report) {
    if next.granted < hold.asked {
        report.add("a fence fell", (next, hold));
    } else if next.granted < hold.ended {
        report.overlaps += 1;
        if hold.verdict == Verdict::Held {
            report.add(
                "holders overlapped, and the old one was not told",
                (hold, next),
            );
        } else if !could_be_lost(history, hold, next.granted) {
            report.add(
                "holders overlapped without a documented fault",
                (hold, next),
            );
        }
    }
}

/// Whether something that the docs name could have taken the lease by `time`.
fn could_be_lost(history: &History, hold: &Hold, time: Time) -> bool {
    let mut during =
        (history.faults.iter()).filter(|fault| fault.began <= time && hold.asked <= fault.ended);
    hold.deadline <= time
        || during.any(|fault| match fault.kind {
            FaultKind::DeleteFiles | FaultKind::WipeDirectory | FaultKind::Crash => true,
            FaultKind::Cut => fault.worker == hold.worker,
            // These take a lease only by way of its deadline, or together with its holder.
            FaultKind::Kill | FaultKind::Stop | FaultKind::Silence => false,
        })
}

#[cfg(test)]
mod tests {
    use lock_core::Fence;

    use super::*;
    use crate::{
        bank::{Account, Books},
        history::Fault,
    };

    fn hold(fence: u64, [asked, granted, ended]: [Time; 3], verdict: Verdict) -> Hold {
        Hold {
            worker: 0,
            name: 0,
            fence: Fence::new(fence).unwrap(),
            asked,
            granted,
            ended,
            deadline: Time::MAX,
            verdict,
        }
    }

    fn violations(holds: [Hold; 2], cut_worker: usize) -> Vec<&'static str> {
        let cut = Fault {
            kind: FaultKind::Cut,
            worker: cut_worker,
            began: 2,
            ended: 3,
        };
        let history = History {
            holds: holds.into(),
            faults: vec![cut],
            ..History::default()
        };
        check(&history).violations.into_keys().collect()
    }

    #[test]
    fn an_overlap_needs_both_a_fault_and_a_holder_that_was_told() {
        let overlap = |verdict| {
            [
                hold(1, [0, 1, 9], verdict),
                hold(2, [0, 4, 5], Verdict::Held),
            ]
        };
        assert_eq!(violations(overlap(Verdict::Told), 0), [""; 0]);
        assert_eq!(
            violations(overlap(Verdict::Told), 1),
            ["holders overlapped without a documented fault"]
        );
        assert_eq!(
            violations(overlap(Verdict::Held), 0),
            ["holders overlapped, and the old one was not told"]
        );
    }

    #[test]
    fn the_books_must_match_what_workers_were_told() {
        let violations = |balance, moves, told: &[_]| {
            let books = Books {
                accounts: vec![Account { balance, moves }; 2],
                transfers: [7].into(),
            };
            let history = History {
                books,
                transfers: told.into(),
                ..History::default()
            };
            Vec::from_iter(check(&history).violations.into_keys())
        };
        let sound = |told| violations(OPENING_BALANCE, 1, &[told]);
        // Transfer 7 was saved, which its worker need not have learnt.
        assert_eq!(sound((8, Outcome::Refused)), [""; 0]);
        assert_eq!(
            sound((7, Outcome::Refused)),
            ["a refused transfer was saved"]
        );
        assert_eq!(
            sound((8, Outcome::Acknowledged)),
            ["an acknowledged transfer is missing"]
        );
        assert_eq!(violations(OPENING_BALANCE, 0, &[]), ["an update was lost"]);
        assert_eq!(
            violations(OPENING_BALANCE + 1, 1, &[]),
            ["the total changed"]
        );
    }

    #[test]
    fn no_fault_excuses_a_fence_that_falls() {
        let holds = [
            hold(2, [0, 1, 2], Verdict::Told),
            hold(1, [3, 4, 5], Verdict::Told),
        ];
        assert_eq!(violations(holds, 0), ["a fence fell"]);
    }
}
