//! Making a socket, its names and its options.

use libc::{AF_RDS, SOL_SOCKET, c_int, c_ulong, c_void, sockaddr, socklen_t};
use rustix::io::Errno;

use super::{fail, is_rds, memory, next, on_socket, replace, run};
use crate::socket::{self, Answer, SOL_RDS};
use crate::{own, sys};

const SET_TOS: u32 = 0x89e0;
const GET_TOS: u32 = 0x89e1;

replace! {
    fn socket(family: c_int, kind: c_int, protocol: c_int) -> c_int {
        if family != AF_RDS {
            return next::socket(family, kind, protocol);
        }
        run(|| Ok(socket::open(kind, protocol)? as usize)) as c_int
    }

    fn socketpair(family: c_int, kind: c_int, protocol: c_int, fds: *mut c_int) -> c_int {
        if family != AF_RDS {
            return next::socketpair(family, kind, protocol, fds);
        }
        run(|| own::close(socket::open(kind, protocol)?, true).and(Err(Errno::OPNOTSUPP))) as c_int
    }

    fn bind(fd: c_int, name: *const sockaddr, len: socklen_t) -> c_int {
        if !is_rds(fd) {
            return next::bind(fd, name, len);
        }
        on_socket(fd, |socket, _| socket.bind(memory::name(name, len)?).map(|()| 0)) as c_int
    }

    fn connect(fd: c_int, name: *const sockaddr, len: socklen_t) -> c_int {
        if !is_rds(fd) {
            return next::connect(fd, name, len);
        }
        on_socket(fd, |socket, _| socket.connect(memory::name(name, len)?).map(|()| 0)) as c_int
    }

    fn getsockname(fd: c_int, name: *mut sockaddr, len: *mut socklen_t) -> c_int {
        if !is_rds(fd) {
            return next::getsockname(fd, name, len);
        }
        on_socket(fd, |socket, _| memory::put_name(socket.own_name(), name, len).map(|()| 0)) as _
    }

    fn getpeername(fd: c_int, name: *mut sockaddr, len: *mut socklen_t) -> c_int {
        if !is_rds(fd) {
            return next::getpeername(fd, name, len);
        }
        on_socket(fd, |socket, _| memory::put_name(socket.peer_name()?, name, len).map(|()| 0)) as _
    }

    fn listen(fd: c_int, backlog: c_int) -> c_int {
        if is_rds(fd) { fail(Errno::OPNOTSUPP) } else { next::listen(fd, backlog) }
    }

    fn accept(fd: c_int, name: *mut sockaddr, len: *mut socklen_t) -> c_int {
        if is_rds(fd) { fail(Errno::OPNOTSUPP) } else { next::accept(fd, name, len) }
    }

    fn accept4(fd: c_int, name: *mut sockaddr, len: *mut socklen_t, flags: c_int) -> c_int {
        if is_rds(fd) { fail(Errno::OPNOTSUPP) } else { next::accept4(fd, name, len, flags) }
    }

    fn shutdown(fd: c_int, how: c_int) -> c_int {
        if is_rds(fd) { fail(Errno::OPNOTSUPP) } else { next::shutdown(fd, how) }
    }

    fn getsockopt(
        fd: c_int, level: c_int, name: c_int, value: *mut c_void, len: *mut socklen_t,
    ) -> c_int {
        if !is_rds(fd) {
            return next::getsockopt(fd, level, name, value, len);
        }
        on_socket(fd, |socket, _| {
            let len = len.as_mut().ok_or(Errno::FAULT)?;
            match socket.get_option(level, name, memory::length(*len)?)? {
                Answer::Placeholder => usize::try_from(next::getsockopt(fd, level, name, value, len))
                    .map_err(|_| sys::last_errno()),
                Answer::Value { bytes, returned } => {
                    memory::array_mut(value.cast(), bytes.len())?.copy_from_slice(&bytes);
                    *len = bytes.len() as socklen_t;
                    Ok(returned as usize)
                }
                Answer::Needs(bytes) => {
                    *len = bytes as socklen_t;
                    Err(Errno::NOSPC)
                }
            }
        }) as c_int
    }

    fn setsockopt(
        fd: c_int, level: c_int, name: c_int, value: *const c_void, len: socklen_t,
    ) -> c_int {
        if !is_rds(fd) {
            return next::setsockopt(fd, level, name, value, len);
        }
        on_socket(fd, |socket, placeholder| {
            let bytes = || memory::array(value.cast(), memory::length(len)?);
            match level {
                SOL_SOCKET if next::setsockopt(fd, level, name, value, len) != 0 => {
                    Err(sys::last_errno())
                }
                SOL_SOCKET => socket.follow_option(placeholder, name, bytes()?),
                SOL_RDS => socket.set_option(name, bytes()?),
                _ => Err(Errno::NOPROTOOPT),
            }
            .map(|()| 0)
        }) as c_int
    }

    // Variadic in C, like `fcntl`.
    fn ioctl(fd: c_int, request: c_ulong, argument: usize) -> c_int {
        if !is_rds(fd) {
            return next::ioctl(fd, request, argument);
        }
        let tos = || (argument as *mut u8).as_mut().ok_or(Errno::FAULT);
        match request as u32 {
            SET_TOS => on_socket(fd, |socket, _| {
                tos()?;
                socket.set_type_of_service().map(|()| 0)
            }) as c_int,
            GET_TOS => run(|| {
                *tos()? = 0;
                Ok(0)
            }) as c_int,
            // The placeholder would answer for its own empty queues.
            _ if [libc::FIONREAD, libc::TIOCOUTQ].contains(&request) => fail(Errno::NOTTY),
            _ => next::ioctl(fd, request, argument),
        }
    }
}
