//! Whether a history keeps the contract.

use std::collections::BTreeMap;

use crate::{
    PERMITS,
    bank::{BRANCH, OPENING_BALANCE},
    history::{FaultKind, History, Hold, Outcome, Role, Time, Verdict},
};

#[derive(Default)]
pub(crate) struct Report {
    /// Holders that were still at work when a later one had begun.
    pub(crate) overlaps: usize,
    /// By kind.
    pub(crate) violations: BTreeMap<String, Violations>,
}

#[derive(Debug)]
pub(crate) struct Violations {
    pub(crate) count: usize,
    /// The first to be found, and when it happened, if that is known.
    pub(crate) first: String,
    pub(crate) time: Option<Time>,
}

impl Report {
    fn add(&mut self, kind: &str, time: Option<Time>, evidence: impl std::fmt::Debug) {
        let first = || Violations {
            count: 0,
            first: format!("{evidence:?}"),
            time,
        };
        self.violations
            .entry(kind.to_owned())
            .or_insert_with(first)
            .count += 1;
    }

    /// Says whose lock it was: a reader's, if one was involved.
    fn add_pair(&mut self, kind: &str, pair: [&Hold; 2]) {
        let (role, time) = (
            pair[0].role.max(pair[1].role),
            pair[0].granted.max(pair[1].granted),
        );
        self.add(&format!("{role:?}: {kind}"), Some(time), pair);
    }
}

pub(crate) fn check(history: &History) -> Report {
    let mut report = Report::default();
    let mut locks = BTreeMap::<_, Vec<_>>::new();
    for hold in &history.holds {
        let lock = (hold.role.lock(), hold.name);
        locks.entry(lock).or_default().push(hold);
        // With one holder a slot, this is what bounds the holders.
        if hold.role == Role::Permit && hold.name >= PERMITS {
            report.add("there was a permit too many", Some(hold.granted), hold);
        }
    }
    for holds in locks.into_values() {
        check_lock(history, holds, &mut report);
    }
    check_books(history, &mut report);
    check_runs(history, &mut report);
    for (leftover, time) in &history.leftovers {
        report.add(leftover, Some(*time), time);
    }
    report
}

fn check_lock(history: &History, mut holds: Vec<&Hold>, report: &mut Report) {
    let is_shared = |hold: &Hold| hold.role.is_shared();
    holds.sort_by_key(|hold| hold.fence);
    for pair in holds.windows(2) {
        if pair[0].fence == pair[1].fence && !(is_shared(pair[0]) && is_shared(pair[1])) {
            report.add_pair("a fence was repeated", [pair[0], pair[1]]);
        }
    }
    // From the highest fence down, against the first of the higher ones of each mode to be granted.
    let (mut exclusive, mut shared) = (None::<&Hold>, None);
    for hold in holds.into_iter().rev() {
        for next in [exclusive, shared.filter(|_| !is_shared(hold))]
            .into_iter()
            .flatten()
        {
            check_succession(history, hold, next, report);
        }
        let first = if is_shared(hold) {
            &mut shared
        } else {
            &mut exclusive
        };
        *first = first
            .filter(|next| next.granted < hold.granted)
            .or(Some(hold));
    }
}

fn check_runs(history: &History, report: &mut Report) {
    let mut runs = Vec::from_iter(&history.runs);
    runs.sort_by_key(|run| (run.job, run.period, run.returned));
    for pair in runs.windows(2) {
        let (first, again) = (pair[0], pair[1]);
        let could_be_erased = || {
            history.faults.iter().any(|fault| {
                history.erasing.contains(&fault.kind)
                    && fault.began <= again.returned
                    && first.called.min(again.called) <= fault.ended
            })
        };
        if (first.job, first.period) == (again.job, again.period) && !could_be_erased() {
            report.add(
                "a job succeeded twice in a period",
                Some(again.returned),
                pair,
            );
        }
    }
}

fn check_books(history: &History, report: &mut Report) {
    let (accounts, saved) = (&history.books.accounts, &history.books.transfers);
    let total: i64 = accounts.iter().map(|account| account.balance).sum();
    if total != OPENING_BALANCE * accounts.len() as i64 {
        report.add("the total changed", None, total);
    }
    let moves: i64 = accounts.iter().map(|account| account.moves).sum();
    if moves != 2 * saved.len() as i64 {
        report.add("an update was lost", None, (moves, saved.len()));
    }
    for &(total, time) in &history.audits {
        if total != OPENING_BALANCE * BRANCH as i64 {
            report.add("a reader saw a wrong total", Some(time), total);
        }
    }
    for (id, outcome, time) in &history.transfers {
        let mut add = |kind| report.add(kind, Some(*time), id);
        match (outcome, saved.contains(id)) {
            (Outcome::Acknowledged, true) | (Outcome::Refused, false) => {}
            (Outcome::Acknowledged, false) => add("an acknowledged transfer is missing"),
            (Outcome::Refused, true) => add("a refused transfer was saved"),
            (Outcome::RefusedWhileHeld, _) => add("a refused holder was not told"),
        }
    }
}

/// `next` has the higher fence.
fn check_succession(history: &History, hold: &Hold, next: &Hold, report: &mut Report) {
    if next.granted < hold.asked {
        report.add_pair("a fence fell", [next, hold]);
    } else if next.granted < hold.ended {
        report.overlaps += 1;
        if hold.verdict == Verdict::Held {
            report.add_pair(
                "holders overlapped, and the old one was not told",
                [hold, next],
            );
        } else if !could_be_lost(history, hold, next.granted) {
            report.add_pair(
                "holders overlapped without a documented fault",
                [hold, next],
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
            FaultKind::DeleteFiles
            | FaultKind::WipeDirectory
            | FaultKind::Crash
            | FaultKind::Failover => true,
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
        history::{Fault, Run},
    };

    fn hold(fence: u64, [asked, granted, ended]: [Time; 3], verdict: Verdict) -> Hold {
        Hold {
            worker: 0,
            role: Role::Writer,
            name: 0,
            fence: Fence::new(fence).unwrap(),
            asked,
            granted,
            ended,
            deadline: Time::MAX,
            verdict,
            in_scope: false,
        }
    }

    fn violations(holds: [Hold; 2], cut_worker: usize) -> Vec<String> {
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
            ["Writer: holders overlapped without a documented fault"]
        );
        assert_eq!(
            violations(overlap(Verdict::Held), 0),
            ["Writer: holders overlapped, and the old one was not told"]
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
        let sound = |(id, outcome)| violations(OPENING_BALANCE, 1, &[(id, outcome, 0)]);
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
    fn readers_exclude_only_writers() {
        use Role::{Reader, Writer};

        let overlap = |first, second| {
            let held = |role, fence, times| Hold {
                role,
                ..hold(fence, times, Verdict::Held)
            };
            violations([held(first, 1, [0, 1, 9]), held(second, 2, [0, 4, 5])], 0)
        };
        let untold = ["Reader: holders overlapped, and the old one was not told"];
        assert_eq!(overlap(Reader, Reader), [""; 0]);
        assert_eq!(overlap(Reader, Writer), untold);
        assert_eq!(overlap(Writer, Reader), untold);
    }

    #[test]
    fn only_an_erasing_fault_between_them_excuses_a_second_run() {
        let is_excused = |kind, began| {
            let run = |called| Run {
                job: 0,
                period: 7,
                called,
                returned: called + 1,
            };
            let history = History {
                runs: vec![run(2), run(6)],
                faults: vec![Fault {
                    kind,
                    worker: 0,
                    began,
                    ended: began + 1,
                }],
                erasing: &[FaultKind::WipeDirectory],
                ..History::default()
            };
            check(&history).violations.is_empty()
        };
        assert!(is_excused(FaultKind::WipeDirectory, 4));
        assert!(!is_excused(FaultKind::WipeDirectory, 0));
        assert!(!is_excused(FaultKind::WipeDirectory, 8));
        assert!(!is_excused(FaultKind::Kill, 4));
    }

    #[test]
    fn no_fault_excuses_a_fence_that_falls() {
        let holds = [
            hold(2, [0, 1, 2], Verdict::Told),
            hold(1, [3, 4, 5], Verdict::Told),
        ];
        assert_eq!(violations(holds, 0), ["Writer: a fence fell"]);
    }
}
