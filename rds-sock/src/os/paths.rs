//! Where a daemon's socket is, when nobody says.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

const SYSTEM_SOCKET: &str = "/run/rds/rds.sock";

/// `$RDS_SOCKET`, if it is set and not empty.
pub fn from_environment() -> Option<PathBuf> {
    std::env::var_os("RDS_SOCKET")
        .filter(|path| !path.is_empty())
        .map(PathBuf::from)
}

/// The socket of root's daemon, which serves every user.
pub fn system_socket() -> PathBuf {
    SYSTEM_SOCKET.into()
}

/// The socket of this user's own daemon. Root has none.
pub fn user_socket() -> Option<PathBuf> {
    let uid = rustix::process::geteuid();
    if uid.is_root() {
        return None;
    }
    let runtime_dir = std::env::var_os("XDG_RUNTIME_DIR")
        .map(PathBuf::from)
        .filter(|dir| dir.is_absolute() && check_private(dir).is_ok());
    let dir = match runtime_dir {
        Some(dir) => dir.join("rds"),
        None => format!("/dev/shm/rds-{}", uid.as_raw()).into(),
    };
    Some(dir.join("rds.sock"))
}

/// Checks that `dir` is a directory of this user's that nobody else can write.
pub fn check_private(dir: &Path) -> io::Result<()> {
    let found = dir.symlink_metadata()?;
    if found.is_dir()
        && found.uid() == rustix::process::geteuid().as_raw()
        && found.mode() & 0o022 == 0
    {
        return Ok(());
    }
    let problem = format!(
        "{} is not a directory that only this user can write",
        dir.display()
    );
    Err(io::Error::new(io::ErrorKind::PermissionDenied, problem))
}
