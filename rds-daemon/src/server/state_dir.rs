//! The state directory: where it is, its lock, and the node stored in it.

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rds_ib::{Hca, Time};
use rds_sock::os::paths::{check_private, keeps_entries};

use super::mapped_file::MappedFile;
use super::{Error, RealNode};
use crate::limits::MIN_STORE_BYTES;
use crate::node::NodeConfig;
use crate::store::{Damage, store_file_bytes};

const STORE_FILE: &str = "store";
pub(super) const OWNERS_DIR: &str = "owners";

/// Where a store that cannot be used goes. Only the last is kept, so that they cannot pile up.
const SET_ASIDE_FILE: &str = "store.set-aside";

const SHARED_TMPFS: &str = "/dev/shm";
const ELSEWHERE: &str =
    "give this daemon a directory of its own with --state-dir, on tmpfs if you can";

#[derive(Debug)]
pub(super) struct StateDir {
    path: PathBuf,
    /// We chose it, so we also remove it when there is nothing in it worth keeping.
    is_default: bool,
    _lock: File,
}

fn is_tmpfs(dir: &Path) -> bool {
    rustix::fs::statfs(dir).is_ok_and(|found| found.f_type == libc::TMPFS_MAGIC)
}

/// `socket` is absolute, so that the same socket always gets the same directory.
fn default_path(socket: &Path) -> PathBuf {
    let is_fit = |dir: &Path| is_tmpfs(dir) && keeps_entries(dir);
    if socket.parent().is_some_and(is_fit) || !is_tmpfs(Path::new(SHARED_TMPFS)) {
        return socket.with_added_extension("state");
    }
    let uid = rustix::process::geteuid().as_raw();
    format!(
        "{SHARED_TMPFS}/rds-{uid}-{:08x}.state",
        crc32fast::hash(socket.as_os_str().as_bytes())
    )
    .into()
}

impl StateDir {
    pub fn lock(chosen: Option<&Path>, socket: &Path) -> Result<Self, Error> {
        let path = chosen.map_or_else(|| default_path(socket), Path::to_owned);
        let unusable = |cause| {
            Error::cannot(
                format_args!("use the state directory {}", path.display()),
                cause,
            )
            .hint_at(ELSEWHERE)
        };
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&path)
            .map_err(unusable)?;
        // A link that the operator named is theirs to trust. One in a public directory is not.
        let real = if chosen.is_some() {
            path.canonicalize().map_err(unusable)?
        } else {
            path.clone()
        };
        check_private(&real).map_err(unusable)?;
        let lock = File::open(&real).map_err(unusable)?;
        match lock.try_lock() {
            Ok(()) => Ok(Self {
                path: real,
                is_default: chosen.is_none(),
                _lock: lock,
            }),
            Err(TryLockError::WouldBlock) => {
                Err(unusable(io::Error::other("another daemon has it")))
            }
            Err(TryLockError::Error(cause)) => Err(unusable(cause)),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Recovers the stored node. A store that cannot be trusted is set aside, and the node is new.
    pub fn open_node(
        &self,
        config: NodeConfig,
        now: Time,
        hca: &mut impl Hca,
    ) -> Result<RealNode, Error> {
        let store = self.path.join(STORE_FILE);
        // An eighth is left for records, and for whatever else is there.
        let room = rustix::fs::statvfs(&self.path).map_or(u64::MAX, |found| {
            found.f_blocks.saturating_mul(found.f_frsize) / 8 * 7
        });
        let config = NodeConfig {
            store_bytes: config.store_bytes.min(room.max(MIN_STORE_BYTES)),
            ..config
        };
        let unusable = |cause| {
            Error::cannot(
                format_args!("use the state file {}", store.display()),
                cause,
            )
            .hint_at(ELSEWHERE)
        };
        let mut open = || {
            Ok(RealNode::open(
                config.clone(),
                map(&store, config.store_bytes).map_err(unusable)?,
                now,
                hca,
            ))
        };
        let opened = match open()? {
            Err(damage) if damage != Damage::NoRoom => {
                let aside = self.path.join(SET_ASIDE_FILE);
                fs::rename(&store, &aside).map_err(unusable)?;
                tracing::warn!(
                    "starting with no state: the old was moved to {} because {damage}",
                    aside.display()
                );
                open()?
            }
            opened => opened,
        };
        opened.map_err(|damage| unusable(io::Error::other(damage)))
    }

    /// Removes a directory that nobody asked for, unless it holds something set aside.
    pub fn remove_if_default(&self) {
        if self.is_default {
            let _ = fs::remove_file(self.path.join(STORE_FILE));
            let _ = fs::remove_dir(self.path.join(OWNERS_DIR));
            let _ = fs::remove_dir(&self.path);
        }
    }
}

fn map(path: &Path, capacity_bytes: u64) -> io::Result<MappedFile> {
    let file = OpenOptions::new()
        .read(true)
        .write(true)
        .create(true)
        .truncate(false)
        .mode(0o600)
        .open(path)?;
    if file.metadata()?.len() == 0 {
        file.set_len(store_file_bytes(capacity_bytes) as u64)?;
    }
    MappedFile::new(file)
}
