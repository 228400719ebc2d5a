use std::{
    fs::{self, DirBuilder, File, Permissions},
    io::{self, ErrorKind},
    os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, chown, fchown},
    path::Path,
};

use rustix::{
    fs::{AtFlags, Dir, FileType, Mode, OFlags, linkat, mkdirat, open, openat, statat, unlinkat},
    io::Errno,
};

use super::{
    opened::Opened,
    surroundings::{GROUP_WRITES, check_ancestors, check_directory},
};
use crate::failure::{Failure, Result};

/// Begins the name of an entry that is still being prepared.
pub(super) const DRAFT: &str = "draft-";

/// `NONBLOCK` is for a planted FIFO or device.
const ALWAYS: OFlags = OFlags::CLOEXEC
    .union(OFlags::NOFOLLOW)
    .union(OFlags::NONBLOCK);

/// A directory that was found safe. Entries are made through its descriptor, so none lands in
/// another directory that has taken its path.
pub(super) struct Directory {
    pub(super) opened: Opened,
    /// The group that shares it, if one does.
    group: Option<u32>,
    mode: u32,
}

impl Directory {
    /// Opens an absolute path. A missing directory is made private, or as the `wiped` one was.
    pub(super) fn open(path: &Path, wiped: Option<&Self>) -> Result<Self> {
        check_ancestors(path)?;
        let real = match fs::canonicalize(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                Self::create(path, wiped).and_then(|()| fs::canonicalize(path))
            }
            found => found,
        };
        let real = real.map_err(|error| match Errno::from_io_error(&error) {
            Some(Errno::LOOP) => Failure::refused(path, error.to_string()),
            _ => Failure::new(path, error),
        })?;
        // Again, for the parts that have appeared since, and then for those behind symlinks.
        check_ancestors(path)?;
        check_ancestors(&real)?;
        let fd = open(&real, ALWAYS | OFlags::DIRECTORY, Mode::empty());
        Self::checked(Opened::new(fd.map_err(|e| Failure::new(&real, e))?, real)?)
    }

    fn create(path: &Path, wiped: Option<&Self>) -> io::Result<()> {
        let mut private = DirBuilder::new();
        private.mode(0o700);
        let (Some(shared), Some(parent)) = (wiped.filter(|dir| dir.group.is_some()), path.parent())
        else {
            return private.recursive(true).create(path);
        };
        // The group must never find it private.
        let draft = parent.join(draft_name());
        private.create(&draft)?;
        let made = chown(&draft, None, shared.group)
            .and_then(|()| fs::set_permissions(&draft, Permissions::from_mode(shared.mode)))
            .and_then(|()| fs::rename(&draft, path));
        let _ = fs::remove_dir(&draft);
        if path.exists() { Ok(()) } else { made }
    }

    fn checked(opened: Opened) -> Result<Self> {
        let metadata = opened.file.metadata().map_err(|e| opened.failure(e))?;
        check_directory(&opened, &metadata)?;
        let mode = metadata.mode();
        let group = (mode & GROUP_WRITES != 0).then_some(metadata.gid());
        Ok(Self {
            opened,
            group,
            mode,
        })
    }

    pub(super) fn failure(&self, name: &str, cause: impl Into<io::Error>) -> Failure {
        Failure::new(self.opened.path.join(name), cause)
    }

    /// Gives `None` if the entry is missing, or exists though `flags` ask for a new one.
    fn open_entry(&self, name: &str, flags: OFlags, kind: FileType) -> Result<Option<Opened>> {
        let path = self.opened.path.join(name);
        let private = Mode::RUSR | Mode::WUSR;
        let entry = match openat(&self.opened.file, name, flags | ALWAYS, private) {
            Ok(fd) => Opened::new(fd, path)?,
            Err(Errno::NOENT | Errno::EXIST) => return Ok(None),
            Err(_) if path.is_symlink() => return Err(Failure::refused(path, "it is a symlink")),
            Err(errno) => return Err(Failure::new(path, errno)),
        };
        if FileType::from_raw_mode(entry.stat.st_mode) != kind {
            return Err(Failure::refused(entry.path, "it is not a regular file"));
        }
        // We overwrite our files, so none may be a second name for somebody's data.
        if kind == FileType::RegularFile && entry.stat.st_nlink > 1 && entry.stat.st_size > 8 {
            return Err(Failure::refused(
                entry.path,
                "it is a hard link to another file",
            ));
        }
        Ok(Some(entry))
    }

    pub(super) fn open_file(&self, name: &str) -> Result<Option<Opened>> {
        self.open_entry(name, OFlags::RDWR, FileType::RegularFile)
    }

    pub(super) fn open_or_create_file(&self, name: &str) -> Result<Opened> {
        let create = OFlags::RDWR | OFlags::CREATE;
        let file = match self.group {
            None => self.open_entry(name, create, FileType::RegularFile)?,
            Some(_) => match self.open_file(name)? {
                None => self.create_shared_file(name)?,
                found => found,
            },
        };
        file.ok_or_else(|| self.failure(name, Errno::NOENT))
    }

    /// The file gets its name only once the group can use it, so that a process that dies or
    /// stops halfway shuts nobody out.
    fn create_shared_file(&self, name: &str) -> Result<Option<Opened>> {
        let (dir, draft) = (&self.opened.file, draft_name());
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL;
        let Some(file) = self.open_entry(&draft, flags, FileType::RegularFile)? else {
            return Ok(None);
        };
        let linked = (self.share(&file.file, 0o660))
            .and_then(|()| Ok(linkat(dir, &draft, dir, name, AtFlags::empty())?));
        self.remove_file(&draft);
        match linked {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => {
                Err(self.failure(name, error))
            }
            _ => self.open_file(name),
        }
    }

    /// Gives an entry to the group, whatever the umask and whether or not setgid is on.
    fn share(&self, entry: &File, mode: u32) -> io::Result<()> {
        if self.group.is_some() {
            fchown(entry, None, self.group)?;
            entry.set_permissions(Permissions::from_mode(mode))?;
        }
        Ok(())
    }

    pub(super) fn open_dir(&self, name: &str) -> Result<Option<Self>> {
        let dir = self.open_entry(name, OFlags::DIRECTORY, FileType::Directory)?;
        dir.map(Self::checked).transpose()
    }

    /// Makes a directory that is shared as this one is.
    pub(super) fn create_dir(&self, name: &str) -> Result<Self> {
        mkdirat(&self.opened.file, name, Mode::RWXU).map_err(|e| self.opened.failure(e))?;
        let dir = self.open_dir(name)?;
        let dir = dir.ok_or_else(|| self.failure(name, Errno::NOENT))?;
        let shared = self.share(&dir.opened.file, 0o770);
        shared.map_err(|error| self.failure(name, error))?;
        Ok(dir)
    }

    pub(super) fn check_writable(&self) -> Result<()> {
        let draft = draft_name();
        self.open_or_create_file(&draft)?;
        self.remove_file(&draft);
        Ok(())
    }

    pub(super) fn has(&self, name: &str) -> bool {
        statat(&self.opened.file, name, AtFlags::SYMLINK_NOFOLLOW).is_ok()
    }

    pub(super) fn names(&self) -> Result<Vec<String>> {
        let listed = Dir::read_from(&self.opened.file).and_then(|entries| {
            entries
                .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
                .collect()
        });
        let mut names: Vec<String> = listed.map_err(|errno| self.opened.failure(errno))?;
        names.retain(|name| name != "." && name != "..");
        Ok(names)
    }

    /// What cannot be removed now is left to a sweep.
    pub(super) fn remove_file(&self, name: &str) {
        let _ = unlinkat(&self.opened.file, name, AtFlags::empty());
    }

    /// Removes `file`, and not another that has taken its name.
    pub(super) fn remove_in_place(&self, file: &Opened) {
        if let (Ok(true), Some(name)) = (file.in_place(), file.path.file_name()) {
            let _ = unlinkat(&self.opened.file, name, AtFlags::empty());
        }
    }

    pub(super) fn remove_empty_dir(&self, name: &str) {
        let _ = unlinkat(&self.opened.file, name, AtFlags::REMOVEDIR);
    }

    /// Makes the path to this directory outlast a power loss, whoever created its parts.
    pub(super) fn sync_ancestors(&self) -> Result<()> {
        for path in self.opened.path.ancestors().skip(1) {
            let ancestor = match open(path, ALWAYS | OFlags::DIRECTORY, Mode::empty()) {
                Ok(fd) => Opened::new(fd, path.to_owned())?,
                Err(Errno::ACCESS) => continue,
                Err(errno) => return Err(Failure::new(path, errno)),
            };
            if ancestor.stat.st_dev == self.opened.stat.st_dev {
                ancestor.sync()?;
            }
        }
        Ok(())
    }
}

pub(super) fn draft_name() -> String {
    format!("{DRAFT}{:016x}", fastrand::u64(..))
}
