//! Keeps the library's own descriptors out of the application's way, and out of its reach.

use std::cell::Cell;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};

use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use crate::table::{self, Entry, Kind};
use crate::{Result, sys};

thread_local! {
    static INSIDE: Cell<bool> = const { Cell::new(false) };
}

/// While one lives, this thread's `close` calls are taken to be the library's.
#[derive(Debug)]
pub struct Inside(bool);

impl Inside {
    #[inline]
    pub fn enter() -> Self {
        Self(INSIDE.replace(true))
    }

    pub fn is_entered() -> bool {
        INSIDE.get()
    }
}

impl Drop for Inside {
    #[inline]
    fn drop(&mut self) {
        INSIDE.set(self.0);
    }
}

/// A protected duplicate of `fd`, above the numbers that `select` can name or as far up as the limit
/// allows. With none, `fd` is protected where it is.
pub fn move_up(fd: BorrowedFd<'_>) -> Option<OwnedFd> {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let floor = (limit / 2).min(libc::FD_SETSIZE as u64) as RawFd;
    let moved = (fd.as_raw_fd() < floor)
        .then(|| rustix::io::fcntl_dupfd_cloexec(fd, floor).ok())
        .flatten();
    protect(moved.as_ref().map_or(fd.as_raw_fd(), AsRawFd::as_raw_fd));
    moved
}

/// Makes `fd` look closed to the application, until the library closes it.
pub fn protect(fd: RawFd) {
    if table::kind(fd) != Kind::Own {
        // A number beyond the table goes unprotected.
        let _ = table::insert(fd, Entry::Own);
    }
}

/// `close`, for the library if `by_library`, else for the application.
pub fn close(fd: RawFd, by_library: bool) -> Result<()> {
    if table::kind(fd) == Kind::Own && !by_library {
        return Err(Errno::BADF);
    }
    table::remove(fd);
    sys::close(fd)
}

/// `close_range`, around the library's own descriptors.
pub fn close_range(first: u32, last: u32, flags: i32) -> Result<()> {
    if first > last || flags as u32 & !libc::CLOSE_RANGE_UNSHARE != 0 {
        return sys::close_range(first, last, flags);
    }
    let within = || table::numbers().filter(|&fd| (first..=last).contains(&(fd as u32)));
    // First, since a socket that closes gives up descriptors of its own.
    for fd in within().filter(|&fd| table::kind(fd) != Kind::Own) {
        close(fd, false)?;
    }
    let mut next = first;
    for own in within().filter(|&fd| table::kind(fd) == Kind::Own) {
        if next < own as u32 {
            sys::close_range(next, own as u32 - 1, flags)?;
        }
        next = own as u32 + 1;
    }
    if next <= last {
        sys::close_range(next, last, flags)?;
    }
    Ok(())
}

/// `closefrom`, which must work on a kernel without `close_range` too.
pub fn close_from(first: RawFd) {
    let first = first.max(0);
    if close_range(first as u32, u32::MAX, 0).is_err() {
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        for fd in first..limit.min(1 << 20) as RawFd {
            // Most are not open.
            let _ = close(fd, false);
        }
    }
}
