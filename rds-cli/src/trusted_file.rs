//! Reading a file that the daemon's safety rests on, once sure that no other user has a way to it.
//!
//! Every check is of the opened descriptor, so a link may lead to the file, and nothing can be put in
//! its place meanwhile.

use std::fs::{File, Metadata};
use std::io::Read;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

use rustix::fs::OFlags;
use rustix::process::geteuid;

use crate::failure::{Failure, Result};
use crate::units::bytes;

pub const ACL_ATTRIBUTE: &str = "system.posix_acl_access";

const READ: u32 = 4;
const WRITE: u32 = 2;

/// What other users must not be able to do.
#[derive(Clone, Copy, Debug)]
pub enum Forbid {
    Writing,
    ReadingAndWriting,
}

/// Whose file it is.
#[derive(Clone, Copy, Debug)]
pub enum Reader {
    /// This process's: any user but its own and root is another.
    ThisProcess,
    /// That of a daemon that may run as any user, if this process is root's.
    SomeDaemon,
}

impl Reader {
    fn trusts(self, uid: u32) -> bool {
        let own = geteuid();
        uid == 0 || uid == own.as_raw() || (matches!(self, Self::SomeDaemon) && own.is_root())
    }
}

#[derive(Debug)]
pub struct TrustedFile {
    pub file: File,
    pub metadata: Metadata,
    /// Its access control list in the kernel's form, if it has one.
    pub acl: Option<Vec<u8>>,
}

impl TrustedFile {
    pub fn open(path: &Path, forbid: Forbid, reader: Reader) -> Result<Self> {
        // Or a FIFO would block, and a terminal become ours.
        let flags = (OFlags::NONBLOCK | OFlags::NOCTTY).bits() as i32;
        let file = File::options().read(true).custom_flags(flags).open(path)?;
        let metadata = file.metadata()?;
        check_kind(&metadata)?;
        let mut acl = vec![0; 64 << 10];
        let acl = rustix::fs::fgetxattr(&file, ACL_ATTRIBUTE, &mut acl[..])
            .ok()
            .map(|len| acl[..len].to_vec());
        let opened = Self {
            file,
            metadata,
            acl,
        };
        opened.check_access(path, forbid, reader)?;
        Ok(opened)
    }

    fn check_access(&self, path: &Path, forbid: Forbid, reader: Reader) -> Result<()> {
        let (rights, verb, cure) = match forbid {
            Forbid::Writing => (WRITE, "write", "go-w"),
            Forbid::ReadingAndWriting => (READ | WRITE, "read or write", "600"),
        };
        let (mode, owner, path) = (self.metadata.mode(), self.metadata.uid(), path.display());
        // With a list, the group's bits are only a mask. systemd hands out credentials in that way.
        let group_has_rights = (mode >> 3) & rights != 0
            && (self.acl.as_ref()).is_none_or(|acl| acl_grants_others(acl, rights, reader));
        if group_has_rights || mode & rights != 0 {
            let mode = mode & 0o7777;
            return Err(
                Failure::new(format!("other users can {verb} it: its mode is {mode:04o}"))
                    .hint(format!("run `chmod {cure} {path}`")),
            );
        }
        if !reader.trusts(owner) {
            let own = geteuid().as_raw();
            return Err(Failure::new(format!(
                "another user can {verb} it: its owner is uid {owner}, and this is uid {own}"
            ))
            .hint(format!(
                "run `chown {own} {path}`, or run this as its owner"
            )));
        }
        Ok(())
    }

    /// All its text, without a byte-order mark, and with plain newlines.
    pub fn read(&self, limit: u64) -> Result<String> {
        let mut contents = Vec::new();
        (&self.file).take(limit + 1).read_to_end(&mut contents)?;
        if contents.len() as u64 > limit {
            let limit = bytes(limit);
            return Err(Failure::new(format!("it is over the limit of {limit}"))
                .hint("check that it is the file that you meant"));
        }
        let not_text = |cause: String| {
            Failure::new(cause)
                .hint("check that it is the file that you meant, and save it as UTF-8")
        };
        if contents.contains(&0) {
            return Err(not_text("it is binary, or UTF-16 text".into()));
        }
        let text = str::from_utf8(&contents).map_err(|error| {
            let lines = contents[..error.valid_up_to()].split(|&byte| byte == b'\n');
            not_text(format!("line {} is not UTF-8 text", lines.count()))
        })?;
        let text = text.trim_start_matches('\u{feff}');
        Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
    }
}

fn check_kind(metadata: &Metadata) -> Result<()> {
    let kind = match metadata.file_type() {
        kind if kind.is_file() => return Ok(()),
        kind if kind.is_dir() => "a directory",
        kind if kind.is_fifo() => "a pipe",
        _ => "a device",
    };
    Err(Failure::new(format!("it is {kind}"))
        .hint("name an ordinary file, which can be read again at a reload"))
}

/// The layout is that of Linux's `posix_acl_xattr.h`: a version, then a tag, rights and an id for each.
fn acl_grants_others(acl: &[u8], rights: u32, reader: Reader) -> bool {
    const OWNER: u16 = 0x01;
    const USER: u16 = 0x02;
    const MASK: u16 = 0x10;
    let [2, 0, 0, 0, entries @ ..] = acl else {
        return true;
    };
    let mut entries = entries.as_chunks::<8>().0.iter();
    entries.any(|&[tag0, tag1, granted, _, id @ ..]| {
        let is_other = match u16::from_le_bytes([tag0, tag1]) {
            OWNER | MASK => false,
            USER => !reader.trusts(u32::from_le_bytes(id)),
            _ => true,
        };
        is_other && u32::from(granted) & rights != 0
    })
}
