//! Who may write to a directory, and how to give just those accounts a file.

use std::{
    collections::BTreeMap,
    fs::{File, Permissions},
    io,
    os::unix::fs::{MetadataExt, PermissionsExt, fchown},
};

use rustix::process::geteuid;

const ROOT: u32 = 0;

/// What it takes to make an entry in a directory.
const WRITE_AND_SEARCH: u32 = 0o3;

/// The tags of an ACL's entries, in the order that they must have.
mod tag {
    pub(super) const OWNER: u16 = 0x01;
    pub(super) const USER: u16 = 0x02;
    pub(super) const OWNING_GROUP: u16 = 0x04;
    pub(super) const GROUP: u16 = 0x08;
    pub(super) const MASK: u16 = 0x10;
    pub(super) const OTHERS: u16 = 0x20;
}

/// A tag, the id of a named user or group, and three permission bits.
type AclEntry = (u16, u32, u32);

/// The accounts that may write to a directory. `false` excepts one from a wider class.
#[derive(Clone)]
pub(super) struct Writers {
    owner: u32,
    group: u32,
    users: BTreeMap<u32, bool>,
    groups: BTreeMap<u32, bool>,
    others: bool,
    /// Setgid and sticky bits to put on what is made.
    flags: u32,
}

impl Writers {
    pub(super) fn only(owner: u32, group: u32) -> Self {
        Self {
            owner,
            group,
            users: BTreeMap::from([(owner, true)]),
            groups: BTreeMap::new(),
            others: false,
            flags: 0,
        }
    }

    pub(super) fn of(dir: &File) -> io::Result<Self> {
        let metadata = dir.metadata()?;
        let mut writers = Self::only(metadata.uid(), metadata.gid());
        let writes = |bits: u32| bits & WRITE_AND_SEARCH == WRITE_AND_SEARCH;
        writers.others = writes(metadata.mode());
        // With an ACL, the group's bits are a mask on all the entries below.
        let mask = metadata.mode() >> 3;
        let acl = acl::read(dir)?.unwrap_or_else(|| vec![(tag::OWNING_GROUP, 0, mask)]);
        for (tag, id, bits) in acl {
            let (class, id) = match tag {
                tag::USER => (&mut writers.users, id),
                tag::GROUP => (&mut writers.groups, id),
                tag::OWNING_GROUP => (&mut writers.groups, writers.group),
                _ => continue,
            };
            *class.entry(id).or_default() |= writes(bits & mask);
        }
        Ok(writers)
    }

    pub(super) fn with_flags(&self, flags: u32) -> Self {
        Self {
            flags,
            ..self.clone()
        }
    }

    /// Whether a private file of this process is already right for them.
    pub(super) fn are_only_us(&self) -> bool {
        let us = geteuid().as_raw();
        let mut users = self.users.iter();
        users.all(|(user, writes)| *user == us || !writes)
            && !self.groups.values().any(|writes| *writes)
            && !self.others
    }

    /// Gives them `bits` on an entry that this process has just made, whatever the umask and
    /// whether or not setgid is on.
    pub(super) fn give(&self, entry: &File, bits: u32) -> io::Result<()> {
        // Only root can give a file away, and only a member can give it to a group.
        let _ = fchown(entry, Some(self.owner), Some(self.group))
            .or_else(|_| fchown(entry, None, Some(self.group)));
        self.permit(entry, bits)?;
        if self.flags != 0 {
            let mode = entry.metadata()?.mode() | self.flags;
            entry.set_permissions(Permissions::from_mode(mode))?;
        }
        Ok(())
    }

    /// Gives them `bits` on an entry and takes all rights from the rest, but leaves its owner.
    /// Whoever the owner and the group do not cover is named in an ACL, where there are ACLs.
    pub(super) fn permit(&self, entry: &File, bits: u32) -> io::Result<()> {
        let metadata = entry.metadata()?;
        let bits_if = |writes| if writes { bits } else { 0 };
        let (mut users, mut groups) = (self.users.clone(), self.groups.clone());
        users.retain(|user, _| ![metadata.uid(), ROOT].contains(user));
        let group = groups.remove(&metadata.gid()).unwrap_or(self.others);
        groups.retain(|_, writes| *writes || self.others);
        if group && self.others && users.values().chain(groups.values()).all(|writes| *writes) {
            users.clear();
            groups.clear();
        }

        let named = |tag| move |(id, writes): (&u32, &bool)| (tag, *id, bits_if(*writes));
        let mut acl = vec![(tag::OWNER, 0, bits)];
        acl.extend(users.iter().map(named(tag::USER)));
        acl.push((tag::OWNING_GROUP, 0, bits_if(group)));
        acl.extend(groups.iter().map(named(tag::GROUP)));
        acl.extend((acl.len() > 2).then_some((tag::MASK, 0, bits)));
        acl.push((tag::OTHERS, 0, bits_if(self.others)));
        // Even an ACL that a mode could express is written, since that drops the entries of a
        // default ACL, which `chmod` would put in force.
        if acl::write(entry, &acl)? {
            return Ok(());
        }
        let mode = bits << 6 | bits_if(group) << 3 | bits_if(self.others);
        entry.set_permissions(Permissions::from_mode(mode))
    }
}

#[cfg(target_os = "linux")]
mod acl {
    use std::{fs::File, io};

    use rustix::{
        fs::{XattrFlags, fgetxattr, fsetxattr},
        io::Errno,
    };

    use super::AclEntry;

    const ATTRIBUTE: &str = "system.posix_acl_access";
    const VERSION: u32 = 2;
    const LARGEST_ATTRIBUTE: usize = 1 << 16;

    pub(super) fn read(dir: &File) -> io::Result<Option<Vec<AclEntry>>> {
        let mut bytes = vec![0; LARGEST_ATTRIBUTE];
        let len = match fgetxattr(dir, ATTRIBUTE, &mut bytes[..]) {
            Err(Errno::NODATA | Errno::NOTSUP) => return Ok(None),
            len => len?,
        };
        let entries = bytes.get(size_of_val(&VERSION)..len).unwrap_or_default();
        let entries = entries.as_chunks().0.iter().map(|entry| {
            let entry = u64::from_le_bytes(*entry);
            (
                entry as u16,
                (entry >> 32) as u32,
                (entry >> 16) as u32 & 0o7,
            )
        });
        Ok(Some(entries.collect()))
    }

    /// Gives `false` if the file system has no ACLs, or a user namespace lacks one of the ids.
    pub(super) fn write(entry: &File, acl: &[AclEntry]) -> io::Result<bool> {
        let mut bytes = VERSION.to_le_bytes().to_vec();
        for &(tag, id, bits) in acl {
            let entry = u64::from(id) << 32 | u64::from(bits) << 16 | u64::from(tag);
            bytes.extend(entry.to_le_bytes());
        }
        match fsetxattr(entry, ATTRIBUTE, &bytes, XattrFlags::empty()) {
            Ok(()) => Ok(true),
            Err(Errno::NOTSUP | Errno::INVAL) => Ok(false),
            Err(errno) => Err(errno.into()),
        }
    }
}

/// Other systems keep their ACLs behind calls that need `unsafe`.
#[cfg(not(target_os = "linux"))]
mod acl {
    use std::{fs::File, io};

    use super::AclEntry;

    pub(super) fn read(_: &File) -> io::Result<Option<Vec<AclEntry>>> {
        Ok(None)
    }

    pub(super) fn write(_: &File, _: &[AclEntry]) -> io::Result<bool> {
        Ok(false)
    }
}
