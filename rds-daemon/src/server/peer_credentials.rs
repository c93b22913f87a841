//! Who is at the other end of a Unix socket.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use crate::host::Owner;

/// The pid is zero for a process outside our PID namespace, which rustix's type cannot hold.
pub(super) fn peer_credentials(socket: BorrowedFd<'_>) -> io::Result<Owner> {
    let mut found = libc::ucred {
        pid: 0,
        uid: 0,
        gid: 0,
    };
    let mut len = size_of::<libc::ucred>() as libc::socklen_t;
    // SAFETY: the kernel writes at most `len` bytes to `found`, which has that size, and any bytes
    // are a valid `ucred`.
    let status = unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            (&raw mut found).cast(),
            &raw mut len,
        )
    };
    if status != 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(Owner {
        pid: found.pid as u32,
        uid: found.uid,
        token: 0,
    })
}
