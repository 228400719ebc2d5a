//! The marks of periodic jobs: a [register](crate::register) for each name, which nothing removes.

use lock_core::{Fence, Mark};

use crate::{
    failure::{Failure, Result},
    names,
    os::Dir,
    register::{self, Value},
};

#[derive(Clone, Copy)]
struct Stored {
    /// The highest that has read or raised the mark.
    fence: Option<Fence>,
    mark: Option<Mark>,
}

impl Value for Stored {
    const KIND: &str = "mark";

    fn from_numbers(fence: u64, mark: u64) -> Option<Self> {
        let (fence, mark) = (Fence::new(fence), Mark::new(mark.try_into().ok()?));
        Some(Self { fence, mark })
    }

    fn numbers(self) -> (u64, u64) {
        let mark = self.mark.map_or(0, |mark| mark.get().unsigned_abs());
        (self.fence.map_or(0, Fence::get), mark)
    }
}

pub(crate) enum Access {
    Allowed(Option<Mark>),
    Stale { highest: Fence },
}

/// Records `fence` at the mark of `name`, and raises that if asked to, both in one rename.
/// Fails as removed if another process gets in between.
pub(crate) fn access(
    parent: &Dir,
    name: &str,
    fence: Fence,
    raise: Option<Mark>,
) -> Result<Access> {
    let dir = register::open(parent, &names::mark(name))?;
    let mark = {
        let _guard = dir.guard_renames()?;
        let old: Stored = register::read(&dir)?;
        if let Some(highest) = old.fence.filter(|highest| *highest > fence) {
            return Ok(Access::Stale { highest });
        }
        let new = Stored {
            fence: Some(fence),
            mark: old.mark.max(raise),
        };
        dir.rename(&old.file_name(), &new.file_name())?;
        new.mark
    };
    // A read's fence needs no sync: no stale holder outlives a power loss.
    if raise.is_some() {
        dir.sync()?;
        parent.sync()?;
    }
    if !dir.in_place()? {
        return Err(Failure::removed(dir.path()));
    }
    Ok(Access::Allowed(mark))
}

/// Brings this user's marks in line with a lock directory that was shared after they were made.
pub(crate) fn update_permissions(parent: &Dir) -> Result<()> {
    if !parent.sets_permissions() {
        return Ok(());
    }
    for entry in parent.names()?.iter().filter(|it| names::is_mark(it)) {
        // Another writer may have given that name to a directory of ours that is no mark.
        if let Ok(Some(dir)) = parent.open_dir(entry)
            && register::read::<Stored>(&dir).is_ok()
        {
            dir.update_permissions();
        }
    }
    Ok(())
}
