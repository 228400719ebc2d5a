//! Two numbers that are kept in the name of a directory's only file, as the ledger's and a mark's are.
//!
//! They are changed by `rename`. That fails if another process renamed the file first, which makes
//! it a compare-and-swap: there is no write for a crash to tear and, on Unix, no lock for a stopped
//! process to sit on.

use sha2::{Digest, Sha256};

use crate::{
    failure::{Failure, Result},
    names,
    os::{Dir, EntryKind},
};

const VERSION: u64 = 1;

/// What a register holds. A new one holds two zeros.
pub(crate) trait Value: Copy {
    /// What error messages call the register.
    const KIND: &str;

    fn from_numbers(first: u64, second: u64) -> Option<Self>;

    fn numbers(self) -> (u64, u64);

    fn file_name(self) -> String {
        file_name(self.numbers())
    }
}

fn file_name((first, second): (u64, u64)) -> String {
    let text = format!("v{VERSION}-{first}-{second}");
    format!("{text}-{}", hex::encode(&Sha256::digest(&text)[..4]))
}

fn damaged<V: Value>(why: &str) -> String {
    format!("the {} is damaged: {why}", V::KIND)
}

fn parse<V: Value>(name: &str) -> std::result::Result<V, String> {
    let mut numbers = name.strip_prefix('v').unwrap_or_default().split('-');
    let mut next = || numbers.next()?.parse::<u64>().ok();
    let value = match (next(), next(), next()) {
        (Some(version), ..) if version > VERSION => {
            return Err(format!(
                "the {} has the newer format {version}, and this program knows {VERSION}",
                V::KIND
            ));
        }
        (_, Some(first), Some(second)) => V::from_numbers(first, second),
        _ => None,
    };
    let value = value.filter(|value| value.file_name() == name);
    value.ok_or_else(|| damaged::<V>("this is not a valid state"))
}

/// Needs the directory's [guard](Dir::guard_renames).
pub(crate) fn read<V: Value>(dir: &Dir) -> Result<V> {
    let damaged = |path, why| Err(Failure::refused(path, damaged::<V>(why)));
    loop {
        let names = dir.names()?;
        let mut values = Vec::new();
        for name in &names {
            let path = dir.path().join(name);
            let value = parse(name).map_err(|why| Failure::refused(&path, why))?;
            match dir.kind_of(name)? {
                Some(EntryKind::EmptyFile) => values.push(value),
                Some(EntryKind::Symlink) => return damaged(path, "this is a symlink"),
                Some(EntryKind::Other) => return damaged(path, "this is not an empty file"),
                // Renamed since it was listed.
                None => {}
            }
        }
        match values[..] {
            [value] => return Ok(value),
            [] if names.is_empty() => return Err(Failure::removed(dir.path())),
            [] => {}
            _ => return damaged(dir.path().to_owned(), "it has more than one state"),
        }
    }
}

/// Opens the register `name`, and makes it if there is none.
pub(crate) fn open(parent: &Dir, name: &str) -> Result<Dir> {
    find(parent, name)?.map_or_else(|| create(parent, name), Ok)
}

/// A register whose file was removed counts as none.
fn find(parent: &Dir, name: &str) -> Result<Option<Dir>> {
    match parent.open_dir(name)? {
        Some(dir) if !dir.names()?.is_empty() => Ok(Some(dir)),
        _ => Ok(None),
    }
}

/// Puts a register in place, unless another process is first: `rename` replaces only an empty
/// directory.
fn create(parent: &Dir, name: &str) -> Result<Dir> {
    parent.sync_ancestors()?;
    let draft = names::draft();
    let placed = parent.create_dir(&draft).and_then(|dir| {
        dir.create_file(&file_name((0, 0)))?.sync()?;
        parent.rename(&draft, name)
    });
    remove_draft(parent, &draft);
    match find(parent, name)? {
        Some(dir) => Ok(dir),
        None => Err(match placed {
            Ok(()) => Failure::removed(parent.path().join(name)),
            Err(failure) => failure.at(parent.path()),
        }),
    }
}

/// Removes a draft that is a directory. Only the first value goes, so this can at worst make those
/// who have just put the draft in place start again, before they have stored anything in it.
pub(crate) fn remove_draft(parent: &Dir, draft: &str) {
    if let Ok(Some(dir)) = parent.open_dir(draft) {
        dir.remove_file(&file_name((0, 0)));
    }
    parent.remove_empty_dir(draft);
}
