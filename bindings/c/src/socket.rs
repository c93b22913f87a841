//! Binding, closing, and what a socket is.

use std::ffi::{CStr, OsStr, c_char, c_int};
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::AtomicBool;

use rds_sock::RdsSocket;

use crate::address::Addr;
use crate::arguments::{self, required};
use crate::failure::{Result, guard, status};

/// A bound socket.
pub struct Socket {
    pub(crate) core: RdsSocket,
    pub(crate) nonblocking: AtomicBool,
}

#[inline]
pub(crate) fn core(socket: Option<&Socket>) -> Result<&RdsSocket> {
    Ok(&required(socket, "socket")?.core)
}

/// The version of the library in use, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn rds_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Binds a port on this host's daemon: the one at $RDS_SOCKET, else this user's, else the system's.
/// Port 0 picks a free one. The port is in host byte order.
#[unsafe(no_mangle)]
pub extern "C" fn rds_bind(port: u16) -> *mut Socket {
    // SAFETY: the path may be null.
    unsafe { rds_bind_at(std::ptr::null(), port) }
}

/// Like rds_bind, on the daemon whose Unix socket is at `path`, unless that is NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rds_bind_at(path: *const c_char, port: u16) -> *mut Socket {
    guard(std::ptr::null_mut(), || {
        let core = if path.is_null() {
            RdsSocket::bind(port)?
        } else {
            // SAFETY: it is not null, so it is terminated.
            let path = unsafe { CStr::from_ptr(path) };
            RdsSocket::bind_at(OsStr::from_bytes(path.to_bytes()), port)?
        };
        let nonblocking = AtomicBool::new(false);
        Ok(Box::into_raw(Box::new(Socket { core, nonblocking })))
    })
}

/// Frees the port and the socket, even when it fails. What was sent is still delivered, within the
/// linger time. No other call on the socket may be running, or follow. NULL does nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rds_close(socket: *mut Socket) -> c_int {
    status(|| {
        if !socket.is_null() {
            // SAFETY: `rds_bind_at` made it from a box, and the caller gives it up.
            unsafe { Box::from_raw(socket) }.core.close()?;
        }
        Ok(())
    })
}

/// Gives the node's address and this socket's port.
#[unsafe(no_mangle)]
pub extern "C" fn rds_local_addr(
    socket: Option<&Socket>,
    addr: Option<&mut MaybeUninit<Addr>>,
) -> c_int {
    status(|| {
        required(addr, "addr")?.write(core(socket)?.local_addr().into());
        Ok(())
    })
}

/// The id of this bind, which receivers see; or 0 on failure.
#[unsafe(no_mangle)]
pub extern "C" fn rds_id(socket: Option<&Socket>) -> u64 {
    guard(0, || Ok(core(socket)?.id().to_bits()))
}

/// The descriptor to poll for reading, for sends too. It is readable while rds_receive,
/// rds_take_report or rds_take_room has something. Do not read, write or close it.
#[unsafe(no_mangle)]
pub extern "C" fn rds_fd(socket: Option<&Socket>) -> c_int {
    guard(-1, || Ok(core(socket)?.as_raw_fd()))
}

/// Gives the address that a text destination leads to now. It may wait, even on a non-blocking
/// socket. A send to that address does not follow a service that moves.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rds_resolve(
    socket: Option<&Socket>,
    destination: *const c_char,
    addr: Option<&mut MaybeUninit<Addr>>,
) -> c_int {
    status(|| {
        // SAFETY: it is null or terminated.
        let destination = unsafe { arguments::text(destination, "destination") }?;
        required(addr, "addr")?.write(core(socket)?.resolve(destination)?.into());
        Ok(())
    })
}
