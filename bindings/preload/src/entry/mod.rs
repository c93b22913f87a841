//! The functions that stand in for the C library's. They turn pointers into slices, and no more.
//!
//! Each relies on its caller for what the C library's own does: a pointer is null, or valid for the
//! length given with it. They are `C-unwind` so that a thread can be cancelled in a call that is
//! passed on. A panic of ours never gets that far.

#![allow(unsafe_code)]

mod descriptors;
mod memory;
mod next;
mod sockets;
mod transfer;
mod waiting;

use std::os::fd::{BorrowedFd, RawFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use rustix::io::Errno;

use crate::Result;
use crate::own::Inside;
use crate::socket::Socket;
use crate::table::{self, Kind};

#[inline]
fn is_rds(fd: RawFd) -> bool {
    table::kind(fd) == Kind::Socket
}

/// Runs `call`, and gives its outcome in C's way. On success `errno` is left as it was.
#[inline]
fn run(call: impl FnOnce() -> Result<usize>) -> isize {
    // SAFETY: the C library gives each thread a valid `errno`, which only that thread touches.
    let errno = unsafe { libc::__errno_location() };
    // SAFETY: as above.
    let before = unsafe { *errno };
    let inside = Inside::enter();
    let outcome = catch_unwind(AssertUnwindSafe(call)).unwrap_or(Err(Errno::IO));
    drop(inside);
    let (returned, after) = match outcome {
        Ok(value) => (value as isize, before),
        Err(error) => (-1, error.raw_os_error()),
    };
    // SAFETY: as above.
    unsafe { *errno = after };
    returned
}

/// Like `run`, with the socket at `fd` and its placeholder.
#[inline]
fn on_socket(fd: RawFd, call: impl FnOnce(&Arc<Socket>, BorrowedFd<'_>) -> Result<usize>) -> isize {
    run(|| {
        let socket = table::socket(fd).ok_or(Errno::BADF)?;
        // SAFETY: a number in the table is open. If another thread closes it, the calls made on it,
        // which only read flags and options, fail.
        call(socket.as_ref().ok_or(Errno::BADF)?, unsafe {
            BorrowedFd::borrow_raw(fd)
        })
    })
}

fn fail(errno: Errno) -> libc::c_int {
    run(|| Err(errno)) as _
}

/// Defines and exports functions of the C library. Each body is one `unsafe` block, on the terms above.
macro_rules! replace {
    ($(fn $name:ident($($arg:ident: $type:ty),* $(,)?) $(-> $returned:ty)? $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name($($arg: $type),*) $(-> $returned)? {
            #[allow(unused_unsafe)]
            // SAFETY: the caller keeps the C function's contract, which is all that the body needs.
            unsafe { $body }
        }
    )*};
}
use replace;
