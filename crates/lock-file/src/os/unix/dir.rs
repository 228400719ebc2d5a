use std::{
    ffi::OsStr,
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use rustix::{
    fs::{
        self, AtFlags, FileType, Mode, OFlags, linkat, mkdirat, openat, renameat, statat, unlinkat,
    },
    io::Errno,
    process::geteuid,
};

use super::writers::Writers;
use crate::{
    failure::{Failure, Result},
    names::{self, Temporary},
    os::{EntryKind, OpenFile},
};

/// `NONBLOCK` is for a planted FIFO or device.
const ALWAYS: OFlags = OFlags::CLOEXEC
    .union(OFlags::NOFOLLOW)
    .union(OFlags::NONBLOCK);

const FILE_BITS: u32 = 0o6;
const DIR_BITS: u32 = 0o7;

/// An open directory. Entries are made through its descriptor, so none lands in another directory
/// that has taken its path.
pub(crate) struct Dir {
    pub(super) handle: OpenFile,
    /// Who must be able to use what is made here, unless that is this user alone.
    pub(super) writers: Option<Arc<Writers>>,
}

/// Of two renames from one name only the first succeeds, so there is nothing to guard.
pub(crate) struct RenameGuard;

impl Dir {
    pub(super) fn open_exact(path: PathBuf) -> Result<Self> {
        let handle = open_handle(path)?;
        let writers = Writers::of(&handle.file).map_err(|error| handle.failure(error))?;
        let writers = (!writers.are_only_us()).then(|| Arc::new(writers));
        Ok(Self { handle, writers })
    }

    pub(crate) fn path(&self) -> &Path {
        &self.handle.path
    }

    /// Whether the path still leads to this directory.
    pub(crate) fn in_place(&self) -> Result<bool> {
        self.handle.in_place()
    }

    fn failure(&self, name: impl AsRef<OsStr>, cause: impl Into<io::Error>) -> Failure {
        Failure::new(self.path().join(name.as_ref()), cause)
    }

    /// Gives `None` if the entry is missing, or exists though `flags` ask for a new one.
    fn open_entry(&self, name: &str, flags: OFlags) -> Result<Option<OpenFile>> {
        let path = self.path().join(name);
        match openat(
            &self.handle.file,
            name,
            flags | ALWAYS,
            Mode::RUSR | Mode::WUSR,
        ) {
            Ok(fd) => OpenFile::new(fd, path).map(Some),
            Err(Errno::NOENT | Errno::EXIST) => Ok(None),
            Err(_) if path.is_symlink() => Err(Failure::refused(path, "it is a symlink")),
            Err(errno) => Err(Failure::new(path, errno)),
        }
    }

    pub(crate) fn open_file(&self, name: &str) -> Result<Option<OpenFile>> {
        let Some(file) = self.open_entry(name, OFlags::RDWR)? else {
            return Ok(None);
        };
        if FileType::from_raw_mode(file.stat.st_mode) != FileType::RegularFile {
            return Err(Failure::refused(file.path, "it is not a regular file"));
        }
        // We overwrite our files, so none may be a second name for somebody's data. Asking by path
        // also catches a link that is taken away once we have opened it.
        let links = || Ok(file.stat_in_place()?.map(|stat| stat.st_nlink));
        let (mut found, mut drafts) = (links()?, 0);
        if found > Some(1) {
            drafts = self.remove_drafts_of(&file)?;
            found = links()?;
        }
        match found {
            None => Ok(None),
            Some(links) if links as usize <= 1 + drafts => Ok(Some(file)),
            Some(_) => Err(Failure::refused(
                file.path,
                "it is a hard link to another file",
            )),
        }
    }

    /// A shared file has two names for a moment, or for good if its maker is killed just then.
    /// Gives the number that a sticky directory made us leave.
    fn remove_drafts_of(&self, file: &OpenFile) -> Result<usize> {
        let stays = |name: &&String| {
            matches!(Temporary::parse(name), Some(Temporary::Draft))
                && self.stat(name).is_ok_and(|draft| file.is(&draft))
                && unlinkat(&self.handle.file, *name, AtFlags::empty()) == Err(Errno::PERM)
        };
        Ok(self.names()?.iter().filter(stays).count())
    }

    /// Makes a file whose name nobody else knows. Others cannot open it until this returns.
    pub(crate) fn create_file(&self, name: &str) -> Result<OpenFile> {
        let file = self.create_private_file(name)?;
        let file = file.ok_or_else(|| self.failure(name, Errno::NOENT))?;
        if let Err(failure) = self.give_to_writers(&file, FILE_BITS) {
            self.remove_file(name);
            return Err(failure);
        }
        Ok(file)
    }

    fn create_private_file(&self, name: &str) -> Result<Option<OpenFile>> {
        self.open_entry(name, OFlags::RDWR | OFlags::CREATE | OFlags::EXCL)
    }

    pub(crate) fn open_or_create_file(&self, name: &str) -> Result<OpenFile> {
        let made = match self.writers {
            None => self.create_private_file(name)?,
            Some(_) if self.has(name) => None,
            Some(_) => self.create_shared_file(name)?,
        };
        let file = made.map_or_else(|| self.open_file(name), |made| Ok(Some(made)))?;
        file.ok_or_else(|| self.failure(name, Errno::NOENT))
    }

    /// The file gets its name only once all can use it, so that a process that dies or stops
    /// halfway shuts nobody out.
    fn create_shared_file(&self, name: &str) -> Result<Option<OpenFile>> {
        let (dir, draft, path) = (&self.handle.file, names::draft(), self.path().join(name));
        let file = self.create_file(&draft).map_err(|e| e.at(&path))?;
        let linked = linkat(dir, &draft, dir, name, AtFlags::empty());
        self.remove_file(&draft);
        match linked {
            Ok(()) => Ok(Some(OpenFile { path, ..file })),
            Err(Errno::EXIST) => Ok(None),
            Err(errno) => Err(Failure::new(path, errno)),
        }
    }

    fn give_to_writers(&self, entry: &OpenFile, bits: u32) -> Result<()> {
        let given = self.writers.as_ref().map(|all| all.give(&entry.file, bits));
        given.unwrap_or(Ok(())).map_err(|e| entry.failure(e))
    }

    pub(crate) fn open_dir(&self, name: &str) -> Result<Option<Self>> {
        let handle = self.open_entry(name, OFlags::DIRECTORY)?;
        let writers = self.writers.clone();
        Ok(handle.map(|handle| Self { handle, writers }))
    }

    /// Makes a directory whose name nobody else knows. Others cannot use it until this returns.
    pub(crate) fn create_dir(&self, name: &str) -> Result<Self> {
        mkdirat(&self.handle.file, name, Mode::RWXU).map_err(|e| self.handle.failure(e))?;
        let dir = self.open_dir(name)?;
        let dir = dir.ok_or_else(|| self.failure(name, Errno::NOENT))?;
        // Another writer may have put a directory in its place that is not ours to give away.
        if self.writers.is_some() && dir.is_ours() && dir.names()?.is_empty() {
            self.give_to_writers(&dir.handle, DIR_BITS)?;
        }
        Ok(dir)
    }

    /// Makes a directory unless there is one. It gets its name only once all can use it.
    pub(crate) fn ensure_dir(&self, name: impl AsRef<OsStr>) -> Result<()> {
        let (fd, name) = (&self.handle.file, name.as_ref());
        let made = if self.writers.is_none() {
            mkdirat(fd, name, Mode::RWXU)
        } else {
            let draft = names::draft();
            let renamed = self
                .create_dir(&draft)
                .map(|_| renameat(fd, &draft, fd, name));
            self.remove_empty_dir(&draft);
            renamed?
        };
        match made {
            Ok(()) | Err(Errno::EXIST | Errno::NOTEMPTY) => Ok(()),
            // A sticky directory, or a planted file.
            Err(_) if self.stat(name).is_ok() => Ok(()),
            Err(errno) => Err(self.failure(name, errno)),
        }
    }

    /// Whether what is made here has to be given to others.
    pub(crate) fn sets_permissions(&self) -> bool {
        self.writers.is_some()
    }

    /// Brings a subdirectory of ours in line with a lock directory that was shared later.
    pub(crate) fn update_permissions(&self) {
        if let Some(writers) = self.writers.as_ref().filter(|_| self.is_ours()) {
            let _ = writers.permit(&self.handle.file, DIR_BITS);
        }
    }

    fn is_ours(&self) -> bool {
        self.handle.stat.st_uid == geteuid().as_raw()
    }

    pub(crate) fn guard_renames(&self) -> Result<RenameGuard> {
        Ok(RenameGuard)
    }

    /// Replaces a file, or an empty directory.
    pub(crate) fn rename(&self, old: &str, new: &str) -> Result<()> {
        let fd = &self.handle.file;
        renameat(fd, old, fd, new).map_err(|errno| self.handle.failure(errno))
    }

    fn stat(&self, name: impl AsRef<OsStr>) -> rustix::io::Result<fs::Stat> {
        statat(&self.handle.file, name.as_ref(), AtFlags::SYMLINK_NOFOLLOW)
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.stat(name).is_ok()
    }

    pub(crate) fn kind_of(&self, name: &str) -> Result<Option<EntryKind>> {
        match self.stat(name) {
            Ok(stat) => Ok(Some(match FileType::from_raw_mode(stat.st_mode) {
                FileType::RegularFile if stat.st_size == 0 => EntryKind::EmptyFile,
                FileType::Symlink => EntryKind::Symlink,
                _ => EntryKind::Other,
            })),
            Err(Errno::NOENT) => Ok(None),
            Err(errno) => Err(self.failure(name, errno)),
        }
    }

    pub(crate) fn names(&self) -> Result<Vec<String>> {
        let listed = fs::Dir::read_from(&self.handle.file).and_then(|entries| {
            entries
                .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
                .collect()
        });
        let mut names: Vec<String> = listed.map_err(|errno| self.handle.failure(errno))?;
        names.retain(|name| name != "." && name != "..");
        Ok(names)
    }

    /// What cannot be removed now is left to a sweep.
    pub(crate) fn remove_file(&self, name: &str) {
        let _ = unlinkat(&self.handle.file, name, AtFlags::empty());
    }

    pub(crate) fn remove_empty_dir(&self, name: &str) {
        let _ = unlinkat(&self.handle.file, name, AtFlags::REMOVEDIR);
    }

    /// Removes `file`, and not another that has taken its name.
    pub(crate) fn remove(&self, file: OpenFile) {
        self.unlink_in_place(&file);
    }

    fn unlink_in_place(&self, file: &OpenFile) {
        if let (Ok(true), Some(name)) = (file.in_place(), file.path.file_name()) {
            let _ = unlinkat(&self.handle.file, name, AtFlags::empty());
        }
    }

    /// Removes `file` unless somebody has it locked.
    pub(crate) fn remove_if_unlocked(&self, file: OpenFile) {
        if let Ok(true) = file.try_lock() {
            self.unlink_in_place(&file);
            let _ = file.unlock();
        }
    }

    /// As [`remove_if_unlocked`](Self::remove_if_unlocked), but tells `try_acquire` that the lock
    /// which that takes is no lease. Losing the file's record is safe.
    pub(crate) fn remove_lock_file(&self, file: OpenFile) {
        let size = file.file.metadata().map(|file| file.len());
        let _ = file.file.set_len(OpenFile::BEING_REMOVED);
        if let Ok(true) = file.try_lock() {
            self.unlink_in_place(&file);
            let _ = file.unlock();
        } else if !matches!(size, Ok(OpenFile::BEING_REMOVED)) {
            // Another remover's mark is left, since it may be the one that has the lock.
            let _ = file.file.set_len(0);
        }
    }

    /// Makes this directory's entries outlast a power loss.
    pub(crate) fn sync(&self) -> Result<()> {
        self.handle.sync()
    }

    /// Makes the path to this directory outlast a power loss, whoever created its parts.
    pub(crate) fn sync_ancestors(&self) -> Result<()> {
        for path in self.path().ancestors().skip(1) {
            match open_handle(path.to_owned()) {
                Ok(dir) if dir.stat.st_dev == self.handle.stat.st_dev => dir.sync()?,
                Err(failure) if failure.kind() != io::ErrorKind::PermissionDenied => {
                    return Err(failure);
                }
                _ => {}
            }
        }
        Ok(())
    }
}

/// Opens a resolved path. On Linux that goes part by part, so that the owner of one cannot lead
/// root astray by swapping it for a symlink. Elsewhere it would take the right to read each part.
fn open_handle(path: PathBuf) -> Result<OpenFile> {
    let flags = ALWAYS | OFlags::DIRECTORY;
    #[cfg(target_os = "linux")]
    let fd = {
        let step = |dir, part| openat(dir, part, flags | OFlags::PATH, Mode::empty());
        let root = fs::open("/", flags | OFlags::PATH, Mode::empty());
        let found = root.and_then(|root| path.iter().skip(1).try_fold(root, step));
        found.and_then(|dir| openat(dir, ".", flags, Mode::empty()))
    };
    #[cfg(not(target_os = "linux"))]
    let fd = fs::open(&path, flags, Mode::empty());
    OpenFile::new(fd.map_err(|errno| Failure::new(&path, errno))?, path)
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn a_resolved_path_is_not_opened_through_a_symlink_that_has_appeared_since() {
        let scratch = tempfile::tempdir().unwrap();
        let root = scratch.path().canonicalize().unwrap();
        std::fs::create_dir_all(root.join("real/locks")).unwrap();
        std::os::unix::fs::symlink("real", root.join("link")).unwrap();
        assert!(Dir::open_exact(root.join("real/locks")).is_ok());
        assert!(Dir::open_exact(root.join("link/locks")).is_err());
    }
}
