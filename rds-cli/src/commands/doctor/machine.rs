//! What this machine can tell without the daemon's help. Any of it may block.

use std::fs;
use std::io::ErrorKind;
use std::net::{IpAddr, ToSocketAddrs};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use rds_sock::Error;
use rds_sock::shared::check_host;
use rustix::fs::{Access, AtFlags, CWD, accessat};
use rustix::io::Errno;

use super::evidence::{Barrier, Target, Unavailable};

/// Why a connection to the daemon, or a request, ended in `error`.
pub fn explain(error: Error, socket: Option<&Path>) -> Unavailable {
    match error {
        Error::NoDaemon { paths, cause } => {
            let is_socket = |path: &&PathBuf| {
                fs::metadata(path).is_ok_and(|found| found.file_type().is_socket())
            };
            if cause.kind() == ErrorKind::TimedOut {
                stuck(None)
            } else if let Some(barrier) = paths.iter().find_map(|path| barrier(path)) {
                Unavailable::Barred(barrier)
            } else if let Some(path) = paths.iter().find(is_socket) {
                match cause.kind() {
                    // The modes allow it, so a security module must be what does not.
                    ErrorKind::PermissionDenied => Unavailable::Forbidden(cause.to_string()),
                    _ => Unavailable::Stale(path.clone()),
                }
            } else {
                let why = cause.to_string();
                Unavailable::Absent { paths, why }
            }
        }
        Error::UntrustedDaemon { path, cause, .. } => Unavailable::Untrusted { path, why: cause },
        Error::Forbidden(why) => Unavailable::Forbidden(why),
        Error::Exhausted(why) => Unavailable::Full(why),
        other => Unavailable::Absent {
            paths: Vec::from_iter(socket.map(Path::to_owned)),
            why: other.problem(),
        },
    }
}

/// The first thing on the way to `socket` that this user may not pass.
fn barrier(socket: &Path) -> Option<Barrier> {
    let socket = std::path::absolute(socket).ok()?;
    let way = Vec::from_iter(socket.ancestors());
    way.into_iter().rev().find_map(|path| {
        let found = fs::metadata(path).ok()?;
        let needed = match found.is_dir() {
            true => Access::EXEC_OK,
            false => Access::WRITE_OK,
        };
        (accessat(CWD, path, needed, AtFlags::EACCESS) == Err(Errno::ACCESS)).then(|| Barrier {
            path: path.to_owned(),
            is_directory: found.is_dir(),
            owner: found.uid(),
            mode: found.mode() & 0o7777,
        })
    })
}

pub fn stuck(pid: Option<u32>) -> Unavailable {
    let stat = pid.and_then(|pid| fs::read(format!("/proc/{pid}/stat")).ok());
    // The state follows the name, which is in parentheses and may hold any.
    let state = stat.and_then(|stat| {
        let name_end = stat.iter().rposition(|&byte| byte == b')')?;
        stat.get(name_end + 2).copied()
    });
    let is_stopped = state == Some(b'T');
    Unavailable::Stuck { pid, is_stopped }
}

/// What `host` is to a daemon at `local`. Of several addresses it is the one that a send would take.
pub fn resolve(host: &str, local: IpAddr) -> Target {
    let unresolved = |why| Target::Unresolved {
        name: host.into(),
        why,
    };
    let checked: Vec<_> = match (host, 0).to_socket_addrs() {
        Ok(found) => found.map(|addr| check_host(addr.ip(), local)).collect(),
        Err(cause) => return unresolved(cause.to_string()),
    };
    match checked.iter().find(|it| it.is_ok()).or(checked.first()) {
        Some(&Ok(addr)) if addr == local => Target::ThisHost,
        Some(&Ok(addr)) => Target::Peer(addr),
        Some(Err(error)) => Target::Unusable(error.problem()),
        None => unresolved("it has no address".into()),
    }
}
