//! The Unix socket that clients connect to.

use std::fs::{self, DirBuilder, File, OpenOptions, Permissions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use mio::net::UnixListener;
use rds_ib::Time;
use rds_sock::os::paths::{self, Place};
use rustix::fs::{Mode, OFlags};
use socket2::{Domain, SockAddr, Socket, Type};

use super::{Error, RealNode};
use crate::policy::{Access, Policy};

const BACKLOG: i32 = 4096;
const OPEN_MODE: u32 = 0o666;
const ELSEWHERE: &str = "choose another path with --socket";

/// The right to a socket path: a lock on a file beside it, which the kernel drops if we die.
#[derive(Debug)]
pub(super) struct SocketPath {
    path: PathBuf,
    place: Place,
    listening: bool,
    /// Whether other users can connect. The policy then decides whom to serve.
    is_open: bool,
    _lock: File,
}

fn new_socket() -> io::Result<Socket> {
    let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}

impl SocketPath {
    pub fn claim(chosen: Option<&Path>) -> Result<Self, Error> {
        let named = chosen.map(Path::to_owned).or_else(paths::from_environment);
        let path = (named.or_else(paths::user_socket)).unwrap_or_else(paths::system_socket);
        let unusable = |cause| {
            Error::cannot(format_args!("listen at {}", path.display()), cause).hint_at(ELSEWHERE)
        };
        let path = std::path::absolute(&path).map_err(unusable)?;
        if SockAddr::unix(staging_path(&path)).is_err() {
            return Err(unusable(io::Error::other(
                "the path of a Unix socket must be under 107 bytes",
            )));
        }

        let place = Place::of(&path);
        if let Some(dir) = path.parent() {
            make_directory(dir, place).map_err(unusable)?;
        }
        match fs::symlink_metadata(&path) {
            Ok(found) if !found.file_type().is_socket() => {
                return Err(unusable(io::Error::other(
                    "a file that is not a socket is there",
                )));
            }
            _ => {}
        }
        let taken = || {
            unusable(io::Error::other("another daemon is listening there"))
                .hint_at("stop that one, or choose another path with --socket")
        };
        let lock = lock(&lock_path(&path))
            .map_err(unusable)?
            .ok_or_else(taken)?;
        let claimed = Self {
            path,
            place,
            listening: false,
            is_open: false,
            _lock: lock,
        };
        // A socket file that nobody answers at was left by a daemon that died.
        match new_socket().and_then(|probe| probe.connect(&SockAddr::unix(&claimed.path)?)) {
            Err(cause)
                if matches!(
                    cause.kind(),
                    ErrorKind::NotFound | ErrorKind::ConnectionRefused
                ) =>
            {
                Ok(claimed)
            }
            Err(cause) if cause.kind() != ErrorKind::WouldBlock => Err(unusable(cause)),
            _ => Err(taken()),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Puts `policy` in force, and lets those whom it admits connect. A socket that others can
    /// connect to stays so, since they may have sockets to come back to.
    pub fn set_policy(&mut self, now: Time, node: &mut RealNode, policy: &Policy) {
        let own = rustix::process::geteuid();
        let is_public = own.is_root() || self.place == Place::System;
        node.set_access(now, Access::new(policy.clone(), own.as_raw(), is_public));
        let is_guest = |uid| uid != 0 && uid != own.as_raw();
        if self.is_open
            || !(is_public || node.access().admits_others() || node.users().any(is_guest))
        {
            return;
        }
        if self.listening
            && let Err(cause) = set_socket_mode(&self.path, OPEN_MODE)
        {
            let path = self.path.display();
            return tracing::warn!("cannot let other users connect to {path}: {cause}");
        }
        self.is_open = true;
    }

    /// The path appears only once the socket listens, so a client that sees it can connect.
    pub fn listen(&mut self) -> Result<UnixListener, Error> {
        let staging = staging_path(&self.path);
        let listen = || {
            if fs::symlink_metadata(&staging).is_ok_and(|found| found.file_type().is_socket()) {
                fs::remove_file(&staging)?;
            }
            let socket = new_socket()?;
            socket.bind(&SockAddr::unix(&staging)?)?;
            set_socket_mode(&staging, if self.is_open { OPEN_MODE } else { 0o600 })?;
            socket.listen(BACKLOG)?;
            fs::rename(&staging, &self.path)?;
            io::Result::Ok(UnixListener::from_std(socket.into()))
        };
        let listener = listen().map_err(|cause| {
            Error::cannot(format_args!("listen at {}", self.path.display()), cause)
                .hint_at(ELSEWHERE)
        })?;
        self.listening = true;
        Ok(listener)
    }
}

impl Drop for SocketPath {
    fn drop(&mut self) {
        // Neither file is an obstacle if it stays.
        if self.listening {
            let _ = fs::remove_file(&self.path);
        }
        let _ = fs::remove_file(lock_path(&self.path));
    }
}

/// At a default path, only a directory that clients will trust will do.
fn make_directory(dir: &Path, place: Place) -> io::Result<()> {
    let mode = if place == Place::Own { 0o700 } else { 0o755 };
    let is_new = fs::symlink_metadata(dir).is_err();
    if is_new || place == Place::Other {
        DirBuilder::new().recursive(true).mode(mode).create(dir)?;
    }
    if place != Place::Other {
        paths::check_private(dir)?;
        if is_new {
            // Whatever the umask.
            fs::set_permissions(dir, Permissions::from_mode(mode))?;
        }
    }
    Ok(())
}

/// It follows no link, in case another user can write the directory and has put one there.
fn set_socket_mode(path: &Path, mode: u32) -> io::Result<()> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
    let found = file.metadata()?;
    if !found.file_type().is_socket() || found.nlink() != 1 {
        return Err(io::Error::other("the socket has been replaced"));
    }
    let mode = Permissions::from_mode(mode);
    // `fchmod` does not take such a descriptor.
    let by_descriptor = format!("/proc/thread-self/fd/{}", file.as_raw_fd());
    match fs::set_permissions(by_descriptor, mode.clone()) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => fs::set_permissions(path, mode),
        outcome => outcome,
    }
}

fn staging_path(socket: &Path) -> PathBuf {
    let mut path = socket.as_os_str().to_owned();
    path.push("~");
    path.into()
}

fn lock_path(socket: &Path) -> PathBuf {
    socket.with_added_extension("lock")
}

/// None means that another process has the lock.
fn lock(path: &Path) -> io::Result<Option<File>> {
    loop {
        let file = OpenOptions::new()
            .write(true)
            .create(true)
            .truncate(false)
            .mode(0o600)
            .custom_flags(libc::O_NOFOLLOW)
            .open(path)?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => return Ok(None),
            Err(TryLockError::Error(cause)) => return Err(cause),
            // Its last holder removes the file, perhaps just after we opened it.
            Ok(()) if file.metadata()?.nlink() == 0 => {}
            Ok(()) => return Ok(Some(file)),
        }
    }
}
