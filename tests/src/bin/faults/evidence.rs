//! What is kept of a run that went wrong.

use std::{
    io::{self, BufWriter, Write},
    path::PathBuf,
};

use crate::{
    checker::Report,
    history::{History, Time},
};

/// How much is kept on either side of a violation.
const MARGIN: Time = 3_000_000_000;

/// Writes a file of the faults, the servers' logs, and all that workers did around the first
/// violation of each kind.
pub(crate) fn save(history: &History, report: &Report) -> io::Result<PathBuf> {
    let (file, path) = tempfile::NamedTempFile::with_prefix("fenced-lock-faults-")?.keep()?;
    let mut file = BufWriter::new(file);
    let is_near = |from: Time, to: Time| {
        let mut times = report.violations.values().filter_map(|found| found.time);
        times.any(|time| from - MARGIN <= time && time <= to + MARGIN)
    };
    writeln!(file, "{:#?}", report.violations)?;
    for fault in &history.faults {
        writeln!(file, "{fault:?}")?;
    }
    for hold in (history.holds.iter()).filter(|hold| is_near(hold.asked, hold.ended)) {
        writeln!(file, "{hold:?}")?;
    }
    for (id, outcome, time) in &history.transfers {
        if is_near(*time, *time) {
            let saved = history.books.transfers.contains(id);
            writeln!(file, "Transfer {id}: {outcome:?} at {time}, saved: {saved}")?;
        }
    }
    for run in (history.runs.iter()).filter(|run| is_near(run.called, run.returned)) {
        writeln!(file, "{run:?}")?;
    }
    writeln!(file, "{:?}\n{}", history.books.accounts, history.logs)?;
    file.flush()?;
    Ok(path)
}
