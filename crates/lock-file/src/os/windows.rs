//! Windows has no calls relative to a directory, so this goes by path. Files are opened without
//! delete sharing instead: while one is open, nobody can remove it or rename a directory above it.

use std::{
    fs::{self, File},
    io::{self, ErrorKind},
    os::windows::fs::{FileExt, OpenOptionsExt},
    path::{Component, Path, PathBuf, Prefix},
    thread::sleep,
    time::{Duration, Instant},
};

use super::{EntryKind, OpenFile};
use crate::failure::{Failure, Result};

/// The file whose lock guards the renames in the ledger and in every mark.
const RENAME_GUARD: &str = "ledger.lock";

const FILE_SHARE_READ_AND_WRITE: u32 = 0x3;
const FILE_FLAG_OPEN_REPARSE_POINT: u32 = 0x0020_0000;
const FILE_FLAG_BACKUP_SEMANTICS: u32 = 0x0200_0000;
const ERROR_ACCESS_DENIED: i32 = 5;
const ERROR_SHARING_VIOLATION: i32 = 32;
const ERROR_INVALID_NAME: i32 = 123;
const ERROR_DELETE_PENDING: i32 = 303;

/// How long a file may be in the middle of its removal, or in a virus scanner's hands.
const IN_USE_PATIENCE: Duration = Duration::from_secs(2);

/// How long another process may take over one rename.
const GUARD_PATIENCE: Duration = Duration::from_secs(10);

const PAUSE: Duration = Duration::from_millis(1);

impl OpenFile {
    /// A shared lock keeps its own holder from writing too, though not from changing the size.
    pub(crate) const READERS_CAN_WRITE: bool = false;

    /// The file's size. Its path always leads to it.
    pub(crate) fn size_in_place(&self) -> Result<Option<u64>> {
        let metadata = self.file.metadata().map_err(|e| self.failure(e))?;
        Ok(Some(metadata.len()))
    }

    /// Only under the lock, which keeps other descriptors from reading.
    pub(crate) fn read_start(&self, bytes: &mut [u8]) -> Result<usize> {
        self.file.seek_read(bytes, 0).map_err(|e| self.failure(e))
    }

    pub(crate) fn write_start(&self, bytes: &[u8]) -> Result<()> {
        match self.file.seek_write(bytes, 0) {
            Ok(written) if written == bytes.len() => Ok(()),
            Ok(_) => Err(self.failure(ErrorKind::WriteZero)),
            Err(error) => Err(self.failure(error)),
        }
    }

    pub(crate) fn wake_watchers(&self) {}
}

/// A directory. What is made in it inherits its ACL.
pub(crate) struct Dir(PathBuf);

/// Keeps other processes from renaming in a directory.
pub(crate) struct RenameGuard(OpenFile);

impl Drop for RenameGuard {
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

impl Dir {
    /// Opens a lock directory at an absolute path, and makes it if it is missing.
    pub(crate) fn open(path: &Path, _wiped: Option<&Self>) -> Result<Self> {
        let real = fs::create_dir_all(path).and_then(|()| fs::canonicalize(path));
        let real = real.map_err(|error| Failure::new(path, error))?;
        // A mapped drive resolves to its share.
        if let Some(Component::Prefix(prefix)) = real.components().next()
            && matches!(prefix.kind(), Prefix::UNC(..) | Prefix::VerbatimUNC(..))
        {
            let why = "it is on a network share, where locks cannot be relied on";
            return Err(Failure::refused(path, why));
        }
        Ok(Self(real))
    }

    pub(crate) fn path(&self) -> &Path {
        &self.0
    }

    pub(crate) fn in_place(&self) -> Result<bool> {
        Ok(inspect(&self.0)?.is_some_and(|found| found.is_dir()))
    }

    pub(crate) fn open_file(&self, name: &str) -> Result<Option<OpenFile>> {
        match open_file(self.0.join(name), false) {
            Err(failure) if failure.kind() == ErrorKind::NotFound => Ok(None),
            opened => opened.map(Some),
        }
    }

    pub(crate) fn create_file(&self, name: &str) -> Result<OpenFile> {
        self.open_or_create_file(name)
    }

    pub(crate) fn open_or_create_file(&self, name: &str) -> Result<OpenFile> {
        open_file(self.0.join(name), true)
    }

    pub(crate) fn open_dir(&self, name: &str) -> Result<Option<Self>> {
        let path = self.0.join(name);
        match inspect(&path)? {
            None => Ok(None),
            Some(found) if found.is_dir() => Ok(Some(Self(path))),
            Some(_) => Err(Failure::refused(path, "it is a symlink or a file")),
        }
    }

    pub(crate) fn create_dir(&self, name: &str) -> Result<Self> {
        self.ensure_dir(name).map(|()| Self(self.0.join(name)))
    }

    pub(crate) fn ensure_dir(&self, name: &str) -> Result<()> {
        let path = self.0.join(name);
        match once_unused(|| fs::create_dir(&path)) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => {
                Err(Failure::new(path, error))
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn sets_permissions(&self) -> bool {
        false
    }

    pub(crate) fn update_permissions(&self) {}

    /// A rename opens its file and then goes by the handle, so two from one name can both succeed.
    pub(crate) fn guard_renames(&self) -> Result<RenameGuard> {
        let (guard, start) = (
            open_file(self.0.with_file_name(RENAME_GUARD), true)?,
            Instant::now(),
        );
        while !guard.try_lock()? {
            if start.elapsed() > GUARD_PATIENCE {
                let why = "a process that is suspended keeps it locked";
                return Err(guard.failure(io::Error::new(ErrorKind::TimedOut, why)));
            }
            sleep(PAUSE);
        }
        Ok(RenameGuard(guard))
    }

    /// Replaces a file, or an empty directory.
    pub(crate) fn rename(&self, old: &str, new: &str) -> Result<()> {
        let (old, new) = (self.0.join(old), self.0.join(new));
        let renamed = once_unused(|| {
            if new.is_dir() {
                fs::remove_dir(&new)?;
            }
            fs::rename(&old, &new)
        });
        renamed.map_err(|error| Failure::new(&self.0, error))
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        fs::symlink_metadata(self.0.join(name)).is_ok()
    }

    pub(crate) fn kind_of(&self, name: &str) -> Result<Option<EntryKind>> {
        Ok(inspect(&self.0.join(name))?.map(|found| match found.len() {
            _ if found.is_symlink() => EntryKind::Symlink,
            0 if found.is_file() => EntryKind::EmptyFile,
            _ => EntryKind::Other,
        }))
    }

    pub(crate) fn names(&self) -> Result<Vec<String>> {
        let name = |entry: io::Result<fs::DirEntry>| Ok(entry?.file_name().display().to_string());
        match once_unused(|| fs::read_dir(&self.0)?.map(name).collect()) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            listed => listed.map_err(|error| Failure::new(&self.0, error)),
        }
    }

    /// Fails while anybody has the file open, which leaves it to the last of them.
    pub(crate) fn remove_file(&self, name: &str) {
        let _ = fs::remove_file(self.0.join(name));
    }

    pub(crate) fn remove_empty_dir(&self, name: &str) {
        let _ = fs::remove_dir(self.0.join(name));
    }

    pub(crate) fn remove(&self, OpenFile { file, path }: OpenFile) {
        drop(file);
        let _ = fs::remove_file(path);
    }

    pub(crate) fn remove_if_unlocked(&self, file: OpenFile) {
        self.remove(file);
    }

    pub(crate) fn remove_lock_file(&self, file: OpenFile) {
        self.remove(file);
    }

    pub(crate) fn sync(&self) -> Result<()> {
        once_unused(|| sync_dir(&self.0)).map_err(|error| Failure::new(&self.0, error))
    }

    /// Passes over those that this user cannot write to, and so has made nothing in.
    pub(crate) fn sync_ancestors(&self) -> Result<()> {
        for path in self.0.ancestors().skip(1) {
            match sync_dir(path) {
                Err(error) if !is_in_use(&error) => return Err(Failure::new(path, error)),
                _ => {}
            }
        }
        Ok(())
    }
}

fn open_file(path: PathBuf, create: bool) -> Result<OpenFile> {
    let mut options = File::options();
    options
        .read(true)
        .write(true)
        .create(create)
        .truncate(false);
    options.share_mode(FILE_SHARE_READ_AND_WRITE);
    // So that a link or a directory is opened itself, and refused below.
    options.custom_flags(FILE_FLAG_OPEN_REPARSE_POINT | FILE_FLAG_BACKUP_SEMANTICS);
    let opened = once_unused(|| options.open(&path)).and_then(|file| {
        let links = winapi_util::file::information(&file)?.number_of_links();
        Ok((file.metadata()?.is_file(), links, file))
    });
    match opened {
        Ok((true, ..=1, file)) => Ok(OpenFile { file, path }),
        Ok((true, ..)) => Err(Failure::refused(path, "it is a hard link to another file")),
        Ok(_) => Err(Failure::refused(path, "it is not a regular file")),
        Err(error) => Err(Failure::new(path, error)),
    }
}

fn inspect(path: &Path) -> Result<Option<fs::Metadata>> {
    match once_unused(|| fs::symlink_metadata(path)) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        found => found.map(Some).map_err(|error| Failure::new(path, error)),
    }
}

fn sync_dir(path: &Path) -> io::Result<()> {
    let mut options = File::options();
    options.write(true).custom_flags(FILE_FLAG_BACKUP_SEMANTICS);
    options.open(path)?.sync_all()
}

/// Repeats `call` for a while if its file is in use.
fn once_unused<T>(mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let start = Instant::now();
    loop {
        match call() {
            Err(error) if is_in_use(&error) && start.elapsed() < IN_USE_PATIENCE => sleep(PAUSE),
            done => return done,
        }
    }
}

/// A file that is being removed gives the same error as one that we have no right to. Wine can call
/// the name of a queue invalid while others make and remove it.
fn is_in_use(error: &io::Error) -> bool {
    matches!(
        error.raw_os_error(),
        Some(
            ERROR_ACCESS_DENIED
                | ERROR_SHARING_VIOLATION
                | ERROR_DELETE_PENDING
                | ERROR_INVALID_NAME
        )
    )
}
