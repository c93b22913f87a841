//! Who is at the other end of a Unix socket: as it was when it connected, or began to listen.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

#[derive(Clone, Copy, Debug)]
pub struct Peer {
    /// Zero for a process outside our PID namespace, which rustix's type cannot hold.
    pub pid: u32,
    pub uid: u32,
    pub gid: u32,
}

const _: () = assert!(size_of::<libc::ucred>() == size_of::<[u32; 3]>());

pub fn credentials(socket: BorrowedFd<'_>) -> io::Result<Peer> {
    let mut ucred = [u32::MAX; 3];
    read_option(socket, libc::SO_PEERCRED, &mut ucred)?;
    let [pid, uid, gid] = ucred;
    Ok(Peer { pid, uid, gid })
}

/// The supplementary groups. It fails with `ERANGE` if they do not fit in `room`.
pub fn groups<'a>(socket: BorrowedFd<'_>, room: &'a mut [u32]) -> io::Result<&'a [u32]> {
    match read_option(socket, libc::SO_PEERGROUPS, room) {
        // Linux has it from 4.13.
        Err(cause) if cause.raw_os_error() == Some(libc::ENOPROTOOPT) => Ok(&[]),
        outcome => outcome,
    }
}

fn read_option<'a>(
    socket: BorrowedFd<'_>,
    option: libc::c_int,
    room: &'a mut [u32],
) -> io::Result<&'a [u32]> {
    let mut len = size_of_val(room) as libc::socklen_t;
    // SAFETY: the kernel writes at most `len` bytes to `room`, which has that many, and any bytes
    // are valid integers.
    let status = unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            option,
            room.as_mut_ptr().cast(),
            &raw mut len,
        )
    };
    match status {
        0 => Ok(&room[..len as usize / size_of::<u32>()]),
        _ => Err(io::Error::last_os_error()),
    }
}
