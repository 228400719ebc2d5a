//! Where a lock directory must not be.

use std::{
    fs::{self, Metadata},
    io,
    os::unix::fs::MetadataExt,
    path::Path,
};

use rustix::process::{getegid, geteuid, getgroups};

use super::opened::Opened;
use crate::failure::{Failure, Result};

pub(super) const GROUP_WRITES: u32 = 0o020;
const ANYONE_WRITES: u32 = 0o002;
const STICKY: u32 = 0o1000;

/// Refuses a path that any account could make lead elsewhere. Parts that do not exist yet pass.
pub(super) fn check_ancestors(path: &Path) -> Result<()> {
    for (child, parent) in path.ancestors().zip(path.ancestors().skip(1)) {
        let Ok(mode) = fs::metadata(parent).map(|parent| parent.mode()) else {
            continue;
        };
        if mode & ANYONE_WRITES == 0 || !parent.is_dir() {
            continue;
        }
        if mode & STICKY == 0 {
            let why = "any account can replace what is in it; remove that right with `chmod o-w`";
            return Err(Failure::refused(parent, why));
        }
        // As in /tmp: nobody can replace an entry, but anybody can have made it first.
        if let Ok(entry) = fs::symlink_metadata(child)
            && !is_ours(&entry)
            && !is_our_group(entry.gid())
        {
            let why = format!("user {} made it where any account can", entry.uid());
            return Err(Failure::refused(child, why));
        }
    }
    Ok(())
}

/// Refuses a directory whose files strangers can replace, or whose locks may not reach everyone.
pub(super) fn check_directory(dir: &Opened, metadata: &Metadata) -> Result<()> {
    let why = if !is_local(dir).map_err(|error| dir.failure(error))? {
        "it is on a network or FUSE file system, where `flock` cannot be relied on".to_owned()
    } else if metadata.mode() & ANYONE_WRITES != 0 {
        "any account can write to it; use a directory of your own, or `chmod o-w`".to_owned()
    } else if !is_ours(metadata) && metadata.mode() & GROUP_WRITES == 0 {
        let owner = metadata.uid();
        format!("it belongs to user {owner}, and is not shared with a group")
    } else {
        return Ok(());
    };
    Err(Failure::refused(&dir.path, why))
}

fn is_ours(entry: &Metadata) -> bool {
    entry.uid() == 0 || entry.uid() == geteuid().as_raw()
}

fn is_our_group(gid: u32) -> bool {
    let mut groups = getgroups().into_iter().flatten().chain([getegid()]);
    groups.any(|group| group.as_raw() == gid)
}

fn is_local(dir: &Opened) -> io::Result<bool> {
    cfg_select! {
        any(target_os = "linux", target_os = "android") => {
            const REMOTE: [u32; 17] = [
                0x0000_6969, // NFS
                0x0000_517b, // SMB
                0xff53_4d42, // CIFS
                0xfe53_4d42, // SMB2
                0x0102_1997, // 9P
                0x00c3_6400, // Ceph
                0x5346_414f, // OpenAFS
                0x6b41_4653, // kAFS
                0x7375_7245, // Coda
                0x0bd0_0bd0, // Lustre
                0x4750_4653, // GPFS
                0x1983_0326, // BeeGFS
                0x2003_0528, // OrangeFS
                0x0116_1970, // GFS2
                0x7461_636f, // OCFS2
                0x786f_4256, // VirtualBox shared folders
                0x6573_5546, // FUSE, which is all that sshfs, GlusterFS and virtiofs show
            ];
            Ok(!REMOTE.contains(&(rustix::fs::fstatfs(&dir.file)?.f_type as u32)))
        }
        any(target_vendor = "apple", target_os = "freebsd", target_os = "openbsd") => {
            // MNT_LOCAL
            Ok(rustix::fs::fstatfs(&dir.file)?.f_flags & 0x1000 != 0)
        }
        _ => {
            let why = format!("cannot tell whether {:?} is local on this system", dir.path);
            Err(io::Error::new(io::ErrorKind::InvalidData, why))
        }
    }
}
