//! From the path that a user gave to a lock directory: what is made on the way, and what is refused.

use std::{
    fs::{self, DirBuilder, Metadata},
    io::{self, ErrorKind},
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Component, Path, PathBuf},
};

use rustix::{
    io::Errno,
    process::{getegid, geteuid, getgroups},
};

use super::{Dir, file_system::is_local, writers::Writers};
use crate::failure::{Failure, Result};

const ANYONE_WRITES: u32 = 0o002;
const STICKY: u32 = 0o1000;
const SETGID: u32 = 0o2000;
const MAX_LINKS: u32 = 40;

impl Dir {
    /// Opens a lock directory at an absolute path. A missing one is made private, or for the
    /// writers of the `wiped` one.
    pub(crate) fn open(path: &Path, wiped: Option<&Self>) -> Result<Self> {
        let mut walk = Walk {
            path,
            wiped,
            links: 0,
        };
        let dir = Self::open_exact(walk.follow(PathBuf::new(), path, true)?)?;
        let handle = &dir.handle;
        let why = if !is_local(&handle.file).map_err(|error| handle.failure(error))? {
            "it is on a network, FUSE or host-shared file system, where `flock` cannot be relied on"
        } else if is_like_tmp(&handle.file.metadata().map_err(|e| handle.failure(e))?) {
            "every account keeps temporary files there; use a subdirectory"
        } else {
            return Ok(dir);
        };
        Err(Failure::refused(dir.path(), why))
    }
}

struct Walk<'a> {
    path: &'a Path,
    wiped: Option<&'a Dir>,
    links: u32,
}

impl Walk<'_> {
    /// Where `rest` leads from `real`. Neither that nor the result has a symlink in it.
    fn follow(&mut self, mut real: PathBuf, rest: &Path, create: bool) -> Result<PathBuf> {
        let mut parts = rest.components().peekable();
        while let Some(part) = parts.next() {
            match part {
                Component::Normal(name) => {
                    let child = real.join(name);
                    let parent = self.inspect(&real)?;
                    if create && fs::symlink_metadata(&child).is_err_and(|e| is_missing(&e)) {
                        let wiped = self.wiped.filter(|_| parts.peek().is_none());
                        create_dir(&child, &parent, wiped).map_err(|e| e.at(self.path))?;
                    }
                    let entry = self.inspect(&child)?;
                    if is_like_tmp(&parent) && is_a_strangers(&entry) {
                        let why = format!("user {} made it where any account can", entry.uid());
                        return Err(Failure::refused(child, why));
                    }
                    real = if entry.is_symlink() {
                        self.follow_link(real, &child, entry.uid())?
                    } else {
                        child
                    };
                }
                Component::ParentDir => drop(real.pop()),
                Component::CurDir => {}
                root => real.push(root),
            }
        }
        Ok(real)
    }

    fn follow_link(&mut self, parent: PathBuf, link: &Path, maker: u32) -> Result<PathBuf> {
        self.links += 1;
        if self.links > MAX_LINKS {
            return Err(Failure::refused(self.path, Errno::LOOP.to_string()));
        }
        let target = fs::read_link(link).map_err(|error| Failure::new(link, error))?;
        let real = self.follow(parent, &target, false)?;
        let found = self.inspect(&real)?;
        let makers_own = found.uid() == maker || found.mode() & ANYONE_WRITES != 0;
        if geteuid().is_root() && maker != 0 && !makers_own {
            let why = format!(
                "root does not follow a symlink of user {maker} to another's directory; \
                 give the real path"
            );
            return Err(Failure::refused(link, why));
        }
        Ok(real)
    }

    fn inspect(&self, path: &Path) -> Result<Metadata> {
        fs::symlink_metadata(path).map_err(|error| Failure::new(self.path, error))
    }
}

/// What root makes in a user's directory is that user's, who would otherwise be shut out.
fn create_dir(path: &Path, parent: &Metadata, wiped: Option<&Dir>) -> Result<()> {
    let writers = match wiped {
        Some(Dir { handle, writers }) => {
            let mode = handle
                .file
                .metadata()
                .map_err(|e| handle.failure(e))?
                .mode();
            writers
                .as_ref()
                .map(|all| all.with_flags(mode & (SETGID | STICKY)))
        }
        None => (geteuid().is_root() && parent.uid() != 0 && !is_like_tmp(parent))
            .then(|| Writers::only(parent.uid(), parent.gid())),
    };
    // Root never goes by path: the owner of a directory above may have just planted a symlink.
    if let (Some(parent), Some(name)) = (path.parent(), path.file_name())
        && (writers.is_some() || geteuid().is_root())
    {
        let mut parent = Dir::open_exact(parent.to_owned())?;
        parent.writers = writers.map(Into::into);
        return parent.ensure_dir(name);
    }
    match DirBuilder::new().mode(0o700).create(path) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(Failure::new(path, error)),
        _ => Ok(()),
    }
}

fn is_missing(error: &io::Error) -> bool {
    error.kind() == ErrorKind::NotFound
}

/// Nobody can replace another's entry there, but anybody can have made it first.
fn is_like_tmp(dir: &Metadata) -> bool {
    dir.mode() & (ANYONE_WRITES | STICKY) == ANYONE_WRITES | STICKY
}

fn is_a_strangers(entry: &Metadata) -> bool {
    let mut groups = getgroups().into_iter().flatten().chain([getegid()]);
    ![0, geteuid().as_raw()].contains(&entry.uid())
        && !groups.any(|group| group.as_raw() == entry.gid())
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs root"]
    fn no_directory_is_made_through_a_symlink_that_has_just_appeared_as_root() {
        let scratch = tempfile::tempdir().unwrap();
        let root = scratch.path().canonicalize().unwrap();
        fs::create_dir(root.join("real")).unwrap();
        std::os::unix::fs::symlink("real", root.join("link")).unwrap();
        let inspected = fs::metadata(&root).unwrap();
        assert!(create_dir(&root.join("link/locks"), &inspected, None).is_err());
        assert!(!root.join("real/locks").exists());
    }
}
