//! The system calls that `rustix` does not offer in the form needed. None goes through a function
//! that this library replaces, and none is a cancellation point.

#![allow(unsafe_code)]

use std::os::fd::RawFd;
use std::ptr;
use std::time::Duration;

use libc::{c_int, c_long, epoll_event, pollfd, sigset_t};
use rustix::io::Errno;

use crate::Result;

/// The size of the kernel's own signal set.
const SIGSET_BYTES: usize = 8;

pub fn last_errno() -> Errno {
    Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)
}

fn checked(returned: c_long) -> Result<usize> {
    usize::try_from(returned).map_err(|_| last_errno())
}

pub fn ppoll(
    fds: &mut [pollfd],
    timeout: Option<Duration>,
    mask: Option<&sigset_t>,
) -> Result<usize> {
    let mut timeout = timeout.map(|timeout| libc::timespec {
        tv_sec: timeout.as_secs().try_into().unwrap_or(i32::MAX.into()),
        tv_nsec: timeout.subsec_nanos().into(),
    });
    // SAFETY: each pointer is null or comes from a live reference, and the length is the slice's.
    checked(unsafe {
        libc::syscall(
            libc::SYS_ppoll,
            fds.as_mut_ptr(),
            fds.len(),
            timeout.as_mut().map_or(ptr::null_mut(), ptr::from_mut),
            mask.map_or(ptr::null(), ptr::from_ref),
            SIGSET_BYTES,
        )
    })
}

pub fn epoll_ctl(set: RawFd, operation: c_int, fd: RawFd, mut event: epoll_event) -> Result<()> {
    // SAFETY: the only pointer is to a live event.
    checked(unsafe { libc::syscall(libc::SYS_epoll_ctl, set, operation, fd, &raw mut event) })
        .map(drop)
}

/// Takes the events that are ready now.
pub fn epoll_take(set: RawFd, events: &mut [epoll_event]) -> Result<usize> {
    let (start, len) = (events.as_mut_ptr(), events.len());
    // SAFETY: the kernel writes at most `len` events, and the signal mask is null.
    checked(unsafe { libc::syscall(libc::SYS_epoll_pwait, set, start, len, 0, 0usize, 0usize) })
}

pub fn close(fd: RawFd) -> Result<()> {
    // SAFETY: it takes no pointer, and callers pass on a close that the number's owner asked for.
    checked(unsafe { libc::syscall(libc::SYS_close, fd) }).map(drop)
}

pub fn close_range(first: u32, last: u32, flags: c_int) -> Result<()> {
    // SAFETY: as for `close`.
    checked(unsafe { libc::syscall(libc::SYS_close_range, first, last, flags) }).map(drop)
}

pub fn is_open(fd: RawFd) -> bool {
    // SAFETY: this command takes no pointer, and changes nothing.
    unsafe { libc::syscall(libc::SYS_fcntl, fd, libc::F_GETFD) >= 0 }
}
