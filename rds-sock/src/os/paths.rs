//! Where a daemon's socket is when nobody says, and who may be listening there.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

const SYSTEM_SOCKET: &str = "/run/rds/rds.sock";

const ROOT: u32 = 0;
const OTHERS_WRITE: u32 = 0o022;
const STICKY: u32 = 0o1000;

fn own_uid() -> u32 {
    rustix::process::geteuid().as_raw()
}

/// `$RDS_SOCKET`, if it is set and not empty.
pub fn from_environment() -> Option<PathBuf> {
    std::env::var_os("RDS_SOCKET")
        .filter(|path| !path.is_empty())
        .map(PathBuf::from)
}

/// The socket of the daemon that serves every user.
pub fn system_socket() -> PathBuf {
    SYSTEM_SOCKET.into()
}

/// The socket of this user's own daemon. Root has none.
pub fn user_socket() -> Option<PathBuf> {
    let uid = own_uid();
    if uid == ROOT {
        return None;
    }
    let runtime_dir = std::env::var_os("XDG_RUNTIME_DIR")
        .map(PathBuf::from)
        .filter(|dir| dir.is_absolute() && check_private(dir).is_ok());
    Some(runtime_dir.map_or_else(fallback_socket, |dir| dir.join("rds/rds.sock")))
}

/// For a user who has no runtime directory.
fn fallback_socket() -> PathBuf {
    format!("/dev/shm/rds-{}/rds.sock", own_uid()).into()
}

/// What kind of path a socket has. A default one is so even if it was named.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    System,
    Own,
    /// Whoever chose it answers for it.
    Other,
}

impl Place {
    /// `socket` is absolute.
    pub fn of(socket: &Path) -> Self {
        if socket == Path::new(SYSTEM_SOCKET) {
            Self::System
        } else if user_socket().is_some_and(|own| own == socket || fallback_socket() == socket) {
            Self::Own
        } else {
            Self::Other
        }
    }

    /// Checks the directory of a socket in this place. Returns the user who may be listening there
    /// besides this one and root, or None if anyone may.
    pub(crate) fn keeper(self, socket: &Path) -> Result<Option<u32>, Distrust> {
        let (Self::System | Self::Own, Some(dir)) = (self, socket.parent()) else {
            return Ok(None);
        };
        let owner = sole_writer(dir)?;
        // Where only root can make a directory, its owner is root's choice.
        let was_given_by_root = || dir.parent().is_some_and(is_closed_to_others);
        if owner == own_uid() || (self == Self::System && (owner == ROOT || was_given_by_root())) {
            Ok(Some(owner))
        } else {
            Err(Distrust::owned_by(dir, owner))
        }
    }
}

/// Checks who is listening at a socket that has a [`keeper`](Place::keeper).
pub(crate) fn check_listener(listener: u32, keeper: u32) -> Result<(), Distrust> {
    if [ROOT, own_uid(), keeper].contains(&listener) {
        return Ok(());
    }
    let why = format!("the process that listens there is user {listener}'s");
    Err(Distrust::Unsafe(why))
}

/// Why a socket or a directory is not used.
#[derive(Debug)]
pub(crate) enum Distrust {
    /// It is missing, or out of reach.
    Unreachable(io::Error),
    /// Another user may be behind it.
    Unsafe(String),
}

impl Distrust {
    fn owned_by(dir: &Path, owner: u32) -> Self {
        Self::Unsafe(format!("{} belongs to user {owner}", dir.display()))
    }
}

impl From<io::Error> for Distrust {
    fn from(cause: io::Error) -> Self {
        Self::Unreachable(cause)
    }
}

/// The owner of a real directory that nobody else can write. An access list that lets somebody
/// write shows in the group's bits.
fn sole_writer(dir: &Path) -> Result<u32, Distrust> {
    let found = dir.symlink_metadata()?;
    let fault = if found.is_symlink() {
        "is a symbolic link"
    } else if !found.is_dir() {
        "is not a directory"
    } else if found.mode() & OTHERS_WRITE != 0 {
        "can be written by other users"
    } else {
        return Ok(found.uid());
    };
    Err(Distrust::Unsafe(format!("{} {fault}", dir.display())))
}

/// Checks that `dir` is a directory of this user's that nobody else can write.
pub fn check_private(dir: &Path) -> io::Result<()> {
    let fault = match sole_writer(dir) {
        Ok(owner) if owner == own_uid() => return Ok(()),
        Ok(owner) => Distrust::owned_by(dir, owner),
        Err(fault) => fault,
    };
    Err(match fault {
        Distrust::Unreachable(cause) => cause,
        Distrust::Unsafe(why) => io::Error::new(io::ErrorKind::PermissionDenied, why),
    })
}

/// The mode of `dir`, if it is this user's or root's.
fn trusted_mode(dir: &Path) -> Option<u32> {
    let found = dir.metadata().ok()?;
    ([ROOT, own_uid()].contains(&found.uid())).then(|| found.mode())
}

fn is_closed_to_others(dir: &Path) -> bool {
    trusted_mode(dir).is_some_and(|mode| mode & OTHERS_WRITE == 0)
}

/// Whether what this user makes in `dir` is safe from being moved or replaced by another.
pub fn keeps_entries(dir: &Path) -> bool {
    trusted_mode(dir).is_some_and(|mode| mode & OTHERS_WRITE == 0 || mode & STICKY != 0)
}
