//! Faults that need a file system of their own.

use std::{
    ffi::CString,
    fs::{self, File},
    io::{Read, Write},
    os::fd::AsRawFd,
    path::{Path, PathBuf},
    process::Command,
};

use lock_core::Mode;
use lock_file::FileLocker;
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};

use super::{
    holders::{seen, worker},
    support::*,
};

struct Mount(PathBuf);

impl Mount {
    fn new(kind: &str, at: &Path, options: &str) -> Self {
        fs::create_dir_all(at).unwrap();
        let options = CString::new(options).unwrap();
        mount("test", at, kind, MountFlags::empty(), &*options).unwrap();
        Self(at.to_owned())
    }

    /// The long commit interval keeps the kernel from syncing what nobody asked it to.
    fn image(image: &Path, at: &Path, journal: bool) -> Self {
        fs::create_dir_all(at).unwrap();
        let options = if journal { "loop,commit=600" } else { "loop" };
        run("mount", &[&"-o", &options, &image, &at]);
        Self(at.to_owned())
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        let _ = unmount(&self.0, UnmountFlags::DETACH);
    }
}

/// A copy of a mounted image has only what was sent to the disk. The clock is set back too, or it
/// alone would keep the fences rising.
#[tokio::test]
#[ignore = "needs root"]
async fn fences_rise_after_a_power_loss_as_root() {
    for (journal, grants) in [(true, 1), (true, 5000), (false, 1), (false, 5000)] {
        let mut sandbox = Sandbox::new();
        let [image, copy, disk] = ["image", "copy", "disk"].map(|name| sandbox.root.join(name));
        sandbox.dir = disk.join("new/parents/locks");
        let features = if journal {
            "has_journal"
        } else {
            "^has_journal"
        };
        run("mkfs.ext4", &[&"-q", &"-O", &features, &image, &"8M"]);

        let mounted = Mount::image(&image, &disk, journal);
        let mut worker = sandbox.worker().await;
        let last = fence(&mut worker, &format!("cycle job {grants}")).await;
        fs::write(disk.join("unsynced"), "lost").unwrap();
        fs::copy(&image, &copy).unwrap();
        worker.kill().await;
        drop(mounted);

        let repair = Command::new("e2fsck")
            .arg("-fy")
            .arg(&copy)
            .output()
            .unwrap();
        assert!(matches!(repair.status.code(), Some(0 | 1)), "{repair:?}");
        let _mounted = Mount::image(&copy, &disk, journal);
        assert!(
            fs::read(disk.join("unsynced"))
                .unwrap_or_default()
                .is_empty()
        );
        sandbox.fault("clock-back", true);
        let next = fence(&mut sandbox.faulty_worker().await, "acquire job").await;
        assert!(next > last, "journal: {journal}; {next} came after {last}");
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_full_disk_is_an_error_and_never_busy_as_root() {
    let sandbox = Sandbox::new();
    let _mounted = Mount::new("tmpfs", &sandbox.dir, "size=64k,nr_inodes=32,mode=700");
    let locks = sandbox.locker().await;
    let before = cycle(&locks, "job", 1).await;
    let filler = sandbox.dir.join("filler");
    fs::create_dir(&filler).unwrap();
    fs::write(filler.join("bytes"), [1; 1 << 17]).unwrap_err();
    (0..32)
        .try_for_each(|n| fs::write(filler.join(n.to_string()), ""))
        .unwrap_err();

    // One needs room for a record, and the other for a file.
    for name in ["job", "new"] {
        let path = locks.lock_path(name).unwrap();
        assert_error(
            &shown(locks.try_acquire(name).await),
            FAILED,
            &path,
            "No space",
        );
        assert_error(&shown(locks.acquire(name).await), FAILED, &path, "No space");
    }
    let outcome = FileLocker::open(&sandbox.dir).await;
    assert_error(&shown(outcome), FAILED, &sandbox.dir, "No space");
    fs::remove_dir_all(filler).unwrap();
    assert!(cycle(&sandbox.locker().await, "job", 1).await > before);
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_file_system_that_may_be_remote_is_refused_as_root() {
    let sandbox = Sandbox::new();
    let device = File::options()
        .read(true)
        .write(true)
        .open("/dev/fuse")
        .unwrap();
    let fd = device.as_raw_fd();
    let options = format!("fd={fd},rootmode=40000,user_id=0,group_id=0");
    let _mounted = Mount::new("fuse", &sandbox.dir, &options);
    std::thread::spawn(|| serve_an_empty_directory(device));
    let outcome = FileLocker::open(&sandbox.dir).await;
    assert_error(&shown(outcome), MISCONFIGURED, &sandbox.dir, "network");
}

/// With layers on two file systems, `stat` gives a file a device that `/proc/locks` does not.
#[tokio::test]
#[ignore = "needs root"]
async fn a_holder_on_overlayfs_is_seen_as_root() {
    let mut sandbox = Sandbox::new();
    let [lower, top, both] = ["lower", "top", "both"].map(|name| sandbox.root.join(name));
    let _layers = [&lower, &top].map(|at| Mount::new("tmpfs", at, "mode=755"));
    let (upper, work) = (top.join("upper"), top.join("work"));
    fs::create_dir(&upper).and(fs::create_dir(&work)).unwrap();
    let [lower, upper, work] = [&lower, &upper, &work].map(|path| path.display());
    let options = format!("lowerdir={lower},upperdir={upper},workdir={work},xino=off");
    let _mounted = Mount::new("overlay", &both, &options);
    sandbox.dir = both.join("locks");

    let (locks, mut holder) = (sandbox.locker().await, sandbox.worker().await);
    fence(&mut holder, "acquire job").await;
    assert_eq!(seen(&locks).await, [worker(Mode::Exclusive, &holder)]);
}

/// Just enough FUSE for a directory to be opened, as one of sshfs can be. Ends at the unmount.
fn serve_an_empty_directory(mut device: File) {
    const NOT_IMPLEMENTED: i32 = -38;
    let mut request = vec![0; 1 << 16];
    while device.read(&mut request).is_ok() {
        let words = |len, set: &[(usize, u32)]| {
            let mut words = vec![0; len];
            set.iter().for_each(|(at, word)| words[*at] = *word);
            words.into_iter().flat_map(u32::to_ne_bytes).collect()
        };
        let (error, body) = match u32::from_ne_bytes(request[4..8].try_into().unwrap()) {
            26 => (0, words(16, &[(0, 7), (1, 31)])), // INIT: the protocol's version
            3 => (0, words(26, &[(19, 0o40700)])),    // GETATTR: the mode
            17 => (0, words(20, &[])),                // STATFS
            27 => (0, words(4, &[])),                 // OPENDIR
            _ => (NOT_IMPLEMENTED, Vec::new()),
        };
        let len = (16 + body.len() as u32).to_ne_bytes();
        let _ = device.write(&[&len[..], &error.to_ne_bytes(), &request[8..16], &body].concat());
    }
}
