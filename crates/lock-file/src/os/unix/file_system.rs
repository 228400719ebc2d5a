//! The file systems on which `flock` reaches every process that can open a file.

use std::{fs::File, io};

#[cfg(any(target_os = "linux", target_os = "android"))]
pub(super) fn is_local(dir: &File) -> io::Result<bool> {
    Ok(is_local_type(rustix::fs::fstatfs(dir)?.f_type as u32))
}

#[cfg(any(target_vendor = "apple", target_os = "freebsd", target_os = "openbsd"))]
pub(super) fn is_local(dir: &File) -> io::Result<bool> {
    // MNT_LOCAL
    Ok(rustix::fs::fstatfs(dir)?.f_flags & 0x1000 != 0)
}

#[cfg(not(any(
    target_os = "linux",
    target_os = "android",
    target_vendor = "apple",
    target_os = "freebsd",
    target_os = "openbsd"
)))]
pub(super) fn is_local(_: &File) -> io::Result<bool> {
    let why = "this system cannot tell whether a directory is local";
    Err(io::Error::new(io::ErrorKind::InvalidData, why))
}

#[cfg(any(target_os = "linux", target_os = "android"))]
fn is_local_type(magic: u32) -> bool {
    const REMOTE: [u32; 18] = [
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
        0x6a65_6a63, // Docker Desktop's file sharing
        0x6573_5546, // FUSE, which is all that sshfs, GlusterFS and virtiofs show
    ];
    !REMOTE.contains(&magic)
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn docker_desktops_file_sharing_is_not_local_but_a_containers_own_files_are() {
        assert!(!is_local_type(u32::from_be_bytes(*b"jejc")));
        let [ext4, overlay, tmpfs] = [0xef53, 0x794c_7630, 0x0102_1994];
        assert!([ext4, overlay, tmpfs].into_iter().all(is_local_type));
    }
}
