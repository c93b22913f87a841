//! The Unix socket that clients connect to.

use std::fs::{self, DirBuilder, File, OpenOptions, Permissions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use mio::net::UnixListener;
use rds_sock::os::paths;
use socket2::{Domain, SockAddr, Socket, Type};

use super::Error;

const BACKLOG: i32 = 4096;
const ELSEWHERE: &str = "choose another path with --socket";

/// The right to a socket path: a lock on a file beside it, which the kernel drops if we die.
#[derive(Debug)]
pub(super) struct SocketPath {
    path: PathBuf,
    listening: bool,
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
        let own = paths::user_socket().filter(|_| named.is_none());
        let path = named.or(own.clone()).unwrap_or_else(paths::system_socket);
        let unusable = |cause| {
            Error::cannot(format_args!("listen at {}", path.display()), cause).hint_at(ELSEWHERE)
        };
        let path = std::path::absolute(&path).map_err(unusable)?;
        if SockAddr::unix(staging_path(&path)).is_err() {
            return Err(unusable(io::Error::other(
                "the path of a Unix socket must be under 107 bytes",
            )));
        }

        if let Some(dir) = path.parent() {
            let mode = if own.is_some() { 0o700 } else { 0o755 };
            DirBuilder::new()
                .recursive(true)
                .mode(mode)
                .create(dir)
                .map_err(unusable)?;
            if own.is_some() {
                paths::check_private(dir).map_err(unusable)?;
            }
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
            listening: false,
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

    /// The path appears only once the socket listens, so a client that sees it can connect.
    pub fn listen(&mut self) -> Result<UnixListener, Error> {
        let staging = staging_path(&self.path);
        let listen = || {
            if fs::symlink_metadata(&staging).is_ok_and(|found| found.file_type().is_socket()) {
                fs::remove_file(&staging)?;
            }
            let socket = new_socket()?;
            socket.bind(&SockAddr::unix(&staging)?)?;
            // Root's daemon serves every user. Anyone else's serves that user.
            let mode = if rustix::process::geteuid().is_root() {
                0o666
            } else {
                0o600
            };
            fs::set_permissions(&staging, Permissions::from_mode(mode))?;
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
