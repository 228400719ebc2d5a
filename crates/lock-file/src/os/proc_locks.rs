//! Who has a file's `flock`, by Linux's `/proc`. Trying the lock would get in others' way.

use std::{
    collections::{BTreeSet, HashSet},
    fs::{self, File, Metadata},
    io::{self, ErrorKind, Read},
    os::{fd::AsRawFd, unix::fs::MetadataExt},
    path::Path,
};

use lock_core::{Holder, Mode};
use rustix::fs::OFlags;

/// The kernel's constant name for the one PID namespace from which it hides no lock.
const FIRST_NAMESPACE: &str = "pid:[4026531836]";

/// Two of these fit in the page that the kernel fills at a time.
const STEP: usize = 1536;

const ATTEMPTS: usize = 20;

/// One holder for each process. The error is `Unsupported` if one could be hidden, and none is seen.
pub(crate) fn holders(path: &Path) -> io::Result<Vec<Holder>> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let file = match rustix::fs::open(path, flags, rustix::fs::Mode::empty()) {
        Err(rustix::io::Errno::NOENT) => return Ok(Vec::new()),
        opened => File::from(opened?),
    };
    let stat = file.metadata()?;
    if !stat.is_file() {
        let why = "it is not a regular file";
        return Err(io::Error::new(ErrorKind::InvalidData, why));
    }
    let id = format!("{}:{}", device(&file)?, stat.ino());
    let mut holders = Vec::new();
    for lock in listed(&id, || open("/proc/locks"))? {
        if let Some(pid) = keeper(lock, &id, &stat) {
            let mut holder = Holder::default();
            let program = fs::read_to_string(format!("/proc/{pid}/comm")).ok();
            holder.program = program.map(|name| name.trim_end_matches('\n').to_owned());
            (holder.mode, holder.pid) = (lock.0, Some(pid));
            holders.push(holder);
        }
    }
    // A lock that changed hands meanwhile can be listed with each of them.
    if holders.first().is_some_and(|it| it.mode == Mode::Exclusive) {
        holders.truncate(1);
    }
    let sees_all =
        fs::read_link("/proc/self/ns/pid").is_ok_and(|it| it.as_os_str() == FIRST_NAMESPACE);
    if holders.is_empty() && !sees_all {
        let why = "no holder is visible, but this PID namespace hides the locks of others: look from the host";
        return Err(io::Error::new(ErrorKind::Unsupported, why));
    }
    Ok(holders)
}

fn open(path: &str) -> io::Result<File> {
    File::open(path).map_err(|error| match error.kind() {
        ErrorKind::NotFound => {
            io::Error::new(ErrorKind::Unsupported, format!("there is no {path}"))
        }
        _ => error,
    })
}

fn read(path: &str) -> io::Result<String> {
    let mut bytes = Vec::new();
    open(path)?.read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// The device as `/proc/locks` spells it. On btrfs and overlayfs, `stat` gives another.
fn device(file: &File) -> io::Result<String> {
    let info = read(&format!("/proc/self/fdinfo/{}", file.as_raw_fd()))?;
    let mount = info.lines().find_map(|line| line.strip_prefix("mnt_id:"));
    let mounts = read("/proc/self/mountinfo")?;
    let device = mounts.lines().find_map(|line| {
        let mut fields = line.split(' ');
        fields
            .next()
            .filter(|id| Some(*id) == mount.map(str::trim))?;
        let (major, minor) = fields.nth(1)?.split_once(':')?;
        let (major, minor): (u32, u32) = (major.parse().ok()?, minor.parse().ok()?);
        Some(format!("{major:02x}:{minor:02x}"))
    });
    device.ok_or_else(|| io::Error::new(ErrorKind::Unsupported, "/proc does not list its mount"))
}

/// The mode and the taker of each `flock` that `text` lists on the file `id`. A waiter's line has
/// an arrow before `FLOCK`.
fn flocks(text: &str, id: &str) -> impl Iterator<Item = (Mode, u32)> {
    text.lines().filter_map(move |line| {
        let line = line.strip_prefix("lock:").unwrap_or(line);
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            [_, "FLOCK", _, mode, pid, file, ..] if file == id => match mode {
                "READ" => Some((Mode::Shared, pid.parse().ok()?)),
                _ => Some((Mode::Exclusive, pid.parse().ok()?)),
            },
            _ => None,
        }
    })
}

/// The process that has `lock` now. Its taker may have left it to another, as `flock 9` in a shell
/// does. `None` if it is on another file: each btrfs subvolume has the same inode numbers.
fn keeper(lock: (Mode, u32), id: &str, ours: &Metadata) -> Option<u32> {
    let locked_files = |pid: u32| -> io::Result<Vec<Metadata>> {
        let files = fs::read_dir(format!("/proc/{pid}/fd"))?.filter_map(|fd| {
            let fd = fd.ok()?;
            let info = read(&format!("/proc/{pid}/fdinfo/{}", fd.file_name().display())).ok()?;
            flocks(&info, id).find(|found| *found == lock)?;
            fs::metadata(fd.path()).ok()
        });
        // A descriptor can be closed, and its number used again, between the two looks.
        Ok(files.filter(|file| file.ino() == ours.ino()).collect())
    };
    let is_ours = |files: Vec<Metadata>| files.iter().any(|file| file.dev() == ours.dev());
    let taker = lock.1;
    match locked_files(taker) {
        Ok(files) if !files.is_empty() => is_ours(files).then_some(taker),
        Err(error) if error.kind() == ErrorKind::PermissionDenied => Some(taker),
        _ => {
            let processes = fs::read_dir("/proc").into_iter().flatten();
            let mut pids = processes.filter_map(|it| it.ok()?.file_name().to_str()?.parse().ok());
            (pids.find(|pid| locked_files(*pid).is_ok_and(is_ours))).or(Some(taker))
        }
    }
}

/// The [`flocks`] on the file `id`. Many locks that are freed and taken again on another processor
/// can pass for an overlap in [`read_table`] and so hide a gap, so "none" has to be seen twice.
fn listed<R: Read>(
    id: &str,
    open: impl Fn() -> io::Result<R>,
) -> io::Result<BTreeSet<(Mode, u32)>> {
    let look = || table(&open).map(|table| flocks(&table, id).collect::<BTreeSet<_>>());
    match look()? {
        locks if locks.is_empty() => look(),
        locks => Ok(locks),
    }
}

/// Lists, perhaps several times, the locks that last from the call to its return.
fn table<R: Read>(open: impl Fn() -> io::Result<R>) -> io::Result<String> {
    for _ in 0..ATTEMPTS {
        if let Some(table) = read_table([open()?, open()?])? {
            return Ok(table);
        }
    }
    Err(io::Error::other("/proc/locks changes too fast to be read"))
}

/// Only a single `read` is atomic. The next goes on at the same line number, and so skips a lock for
/// each earlier one that has gone. So two readers leapfrog, and `None` means that a piece did not
/// overlap the last.
fn read_table(files: [impl Read; 2]) -> io::Result<Option<String>> {
    fn read_once((file, text): &mut (impl Read, Vec<u8>), most: usize) -> io::Result<usize> {
        let mut piece = vec![0; most];
        let len = file.read(&mut piece)?;
        text.extend(&piece[..len]);
        Ok(len)
    }
    // Pairs, since one lock can be freed and taken again elsewhere in the list.
    fn neighbours(piece: &[u8]) -> HashSet<(&[u8], &[u8])> {
        let lines = piece.split(|byte| *byte == b'\n');
        let locks = lines.filter_map(|line| line.splitn(2, |byte| *byte == b' ').nth(1));
        locks.clone().zip(locks.skip(1)).collect()
    }

    let [mut behind, mut ahead] = files.map(|file| (file, Vec::new()));
    loop {
        let start = behind.1.len();
        let wanted = ahead.1.len() + STEP - start;
        let is_short = read_once(&mut behind, wanted)? < wanted;
        let (piece, last) = (&behind.1[start..], &ahead.1[start.saturating_sub(STEP)..]);
        if start > 0 && neighbours(piece).is_disjoint(&neighbours(last)) {
            return Ok(None);
        }
        if is_short && read_once(&mut behind, STEP)? == 0 {
            return Ok(Some(
                String::from_utf8_lossy(&[behind.1, ahead.1].concat()).into_owned(),
            ));
        }
        if behind.1.len() > ahead.1.len() {
            std::mem::swap(&mut behind, &mut ahead);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    /// Reads as `/proc/locks` does. After so many reads, locks 100 to 139 move from the front of
    /// the list to its middle.
    struct Shifting<'a> {
        reads_until_move: &'a Cell<usize>,
        line: usize,
        unread: Vec<u8>,
    }

    impl Read for Shifting<'_> {
        fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
            let reads = self.reads_until_move;
            let list = match reads.replace(reads.get().saturating_sub(1)) {
                0 => [0..45, 100..140, 45..100],
                _ => [100..140, 0..45, 45..100],
            };
            let mut files = list.into_iter().flatten().skip(self.line);
            while self.unread.len() < out.len()
                && let Some(file) = files.next()
            {
                self.line += 1;
                let lock = format!("FLOCK  ADVISORY  WRITE 12345 fe:00:{file:07} 0 EOF");
                self.unread
                    .extend(format!("{}: {lock}\n", self.line).bytes());
            }
            let len = self.unread.as_slice().read(out)?;
            self.unread.drain(..len);
            Ok(len)
        }
    }

    #[test]
    fn locks_that_move_together_hide_no_other() {
        for (reads, file) in (0..5).flat_map(|reads| (0..100).map(move |file| (reads, file))) {
            let reads_until_move = &Cell::new(reads);
            let open = || {
                Ok(Shifting {
                    reads_until_move,
                    line: 0,
                    unread: Vec::new(),
                })
            };
            let found = listed(&format!("fe:00:{file:07}"), open).unwrap();
            assert_eq!(found.len(), 1, "file {file}, after {reads} reads");
        }
    }
}
