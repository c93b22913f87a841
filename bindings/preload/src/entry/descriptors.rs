//! Closing and duplicating.

use libc::{FILE, c_int, c_uint};
use rustix::io::Errno;

use super::{fail, next, replace, run};
use crate::own::{self, Inside};
use crate::sys;
use crate::table::{self, Kind};

/// Follows a call that returned `copy` as a duplicate of `fd`.
fn duplicated(fd: c_int, copy: c_int) -> c_int {
    if copy < 0 || copy == fd || [fd, copy].map(table::kind) == [Kind::Other; 2] {
        return copy;
    }
    run(|| {
        table::duplicate(fd, copy).or_else(|errno| sys::close(copy).and(Err(errno)))?;
        Ok(copy as usize)
    }) as c_int
}

fn duplicate_onto(fd: c_int, copy: c_int, call: impl FnOnce() -> c_int) -> c_int {
    match table::kind(copy) {
        // What Linux says of a number that is taken, though not open.
        Kind::Own => fail(Errno::BUSY),
        _ => duplicated(fd, call()),
    }
}

fn controlled(fd: c_int, command: c_int, returned: c_int) -> c_int {
    match command {
        libc::F_DUPFD | libc::F_DUPFD_CLOEXEC => duplicated(fd, returned),
        _ => returned,
    }
}

replace! {
    fn close(fd: c_int) -> c_int {
        // The library's own closes come here too, and must not be cancellation points.
        let by_library = Inside::is_entered();
        if table::kind(fd) == Kind::Other && !by_library {
            return next::close(fd);
        }
        run(|| own::close(fd, by_library).map(|()| 0)) as c_int
    }

    fn close_range(first: c_uint, last: c_uint, flags: c_int) -> c_int {
        run(|| own::close_range(first, last, flags).map(|()| 0)) as c_int
    }

    fn closefrom(first: c_int) {
        run(|| {
            own::close_from(first);
            Ok(0)
        });
    }

    // The C library closes a stream's descriptor without calling `close`.
    fn fclose(file: *mut FILE) -> c_int {
        if !file.is_null() {
            run(|| {
                table::remove(libc::fileno(file));
                Ok(0)
            });
        }
        next::fclose(file)
    }

    fn dup(fd: c_int) -> c_int {
        duplicated(fd, next::dup(fd))
    }

    fn dup2(fd: c_int, copy: c_int) -> c_int {
        duplicate_onto(fd, copy, || next::dup2(fd, copy))
    }

    fn dup3(fd: c_int, copy: c_int, flags: c_int) -> c_int {
        duplicate_onto(fd, copy, || next::dup3(fd, copy, flags))
    }

    // Variadic in C. Linux's ABIs pass the one optional word as they would a declared one.
    fn fcntl(fd: c_int, command: c_int, argument: usize) -> c_int {
        controlled(fd, command, next::fcntl(fd, command, argument))
    }

    fn fcntl64(fd: c_int, command: c_int, argument: usize) -> c_int {
        controlled(fd, command, next::fcntl64(fd, command, argument))
    }
}
