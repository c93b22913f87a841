//! Sending and receiving.

use std::os::fd::BorrowedFd;
use std::ptr;
use std::sync::Arc;

use libc::{c_int, c_uint, c_void, iovec, mmsghdr, msghdr, sockaddr, socklen_t, timespec};
use rustix::io::Errno;

use super::memory::{self, MAX_PARTS, Parts};
use super::{fail, is_rds, next, on_socket, replace, run};
use crate::Result;
use crate::socket::{Input, Outgoing, Socket};
use crate::wait::Deadline;

#[inline]
fn receive_into(
    socket: &Arc<Socket>,
    placeholder: BorrowedFd<'_>,
    parts: Parts<'_>,
    flags: c_int,
) -> Result<Input> {
    if !parts.is_valid {
        return Err(Errno::FAULT);
    }
    socket.receive(placeholder, flags, |payload| parts.scatter(payload))
}

/// Needs what `recvfrom` does.
unsafe fn receive_from(
    fd: c_int,
    part: iovec,
    flags: c_int,
    name: *mut sockaddr,
    name_len: *mut socklen_t,
) -> isize {
    // SAFETY: the caller vouches for every pointer.
    on_socket(fd, |socket, placeholder| unsafe {
        let input = receive_into(socket, placeholder, Parts::new(&part, 1)?, flags)?;
        if !name.is_null() {
            memory::put_name(input.name(), name, name_len)?;
        }
        Ok(input.returned(part.iov_len, flags))
    })
}

/// Needs what `recvmsg` does.
unsafe fn receive_message(
    socket: &Arc<Socket>,
    placeholder: BorrowedFd<'_>,
    message: &mut msghdr,
    flags: c_int,
) -> Result<usize> {
    // SAFETY: the caller vouches for every pointer.
    unsafe {
        let parts = Parts::new(message.msg_iov, message.msg_iovlen)?;
        let input = receive_into(socket, placeholder, parts, flags)?;
        if !message.msg_name.is_null() {
            memory::put_name(
                input.name(),
                message.msg_name.cast(),
                &mut message.msg_namelen,
            )?;
        }
        let control = memory::array_mut(message.msg_control.cast(), message.msg_controllen);
        (message.msg_controllen, message.msg_flags) =
            socket.write_control(input, control.unwrap_or_default());
        if input.len() > parts.len {
            message.msg_flags |= libc::MSG_TRUNC;
        }
        Ok(input.returned(parts.len, flags))
    }
}

#[inline]
fn send_parts(
    socket: &Arc<Socket>,
    placeholder: BorrowedFd<'_>,
    parts: Parts<'_>,
    [name, control]: [&[u8]; 2],
    flags: c_int,
) -> Result<usize> {
    let datagram = Outgoing {
        len: parts.len,
        name,
        control,
        flags,
        is_readable: parts.is_valid,
    };
    socket.send(placeholder, datagram, |room| parts.gather(room))
}

/// Needs what `sendto` does.
unsafe fn send_to(
    fd: c_int,
    part: iovec,
    flags: c_int,
    name: *const sockaddr,
    name_len: socklen_t,
) -> isize {
    // SAFETY: the caller vouches for every pointer.
    on_socket(fd, |socket, placeholder| unsafe {
        let name = memory::name(name, if name.is_null() { 0 } else { name_len })?;
        send_parts(
            socket,
            placeholder,
            Parts::new(&part, 1)?,
            [name, &[]],
            flags,
        )
    })
}

/// Needs what `sendmsg` does.
unsafe fn send_message(
    socket: &Arc<Socket>,
    placeholder: BorrowedFd<'_>,
    message: &msghdr,
    flags: c_int,
) -> Result<usize> {
    let name_len = if message.msg_name.is_null() {
        0
    } else {
        memory::length(message.msg_namelen)?.min(size_of::<libc::sockaddr_storage>())
    };
    // SAFETY: the caller vouches for every pointer.
    unsafe {
        let name = memory::array(message.msg_name.cast(), name_len)?;
        let parts = Parts::new(message.msg_iov, message.msg_iovlen)?;
        let control = memory::array(message.msg_control.cast(), message.msg_controllen)?;
        send_parts(socket, placeholder, parts, [name, control], flags)
    }
}

/// Applies `call` to each message until it fails, which counts only for the first, or says to stop.
fn each_message(
    messages: &mut [mmsghdr],
    mut call: impl FnMut(&mut msghdr) -> Result<(usize, bool)>,
) -> Result<usize> {
    for (done, message) in messages.iter_mut().enumerate() {
        match call(&mut message.msg_hdr) {
            Ok((len, goes_on)) => {
                message.msg_len = len as c_uint;
                if !goes_on {
                    return Ok(done + 1);
                }
            }
            Err(errno) if done == 0 => return Err(errno),
            Err(_) => return Ok(done),
        }
    }
    Ok(messages.len())
}

fn part(buffer: *const c_void, len: usize) -> iovec {
    iovec {
        iov_base: buffer.cast_mut(),
        iov_len: len,
    }
}

/// Needs what `readv` does, which has its own `errno` for too many parts.
unsafe fn vector<'a>(parts: *const iovec, count: c_int) -> Result<Parts<'a>> {
    match count as usize {
        // SAFETY: the caller vouches for it.
        count @ ..=MAX_PARTS => unsafe { Parts::new(parts, count) },
        _ => Err(Errno::INVAL),
    }
}

replace! {
    fn read(fd: c_int, buffer: *mut c_void, len: usize) -> isize {
        match len {
            _ if !is_rds(fd) => next::read(fd, buffer, len),
            0 => 0,
            _ => receive_from(fd, part(buffer, len), 0, ptr::null_mut(), ptr::null_mut()),
        }
    }

    fn readv(fd: c_int, parts: *const iovec, count: c_int) -> isize {
        if !is_rds(fd) {
            return next::readv(fd, parts, count);
        }
        on_socket(fd, |socket, placeholder| match vector(parts, count)? {
            Parts { len: 0, .. } => Ok(0),
            parts => Ok(receive_into(socket, placeholder, parts, 0)?.returned(parts.len, 0)),
        })
    }

    fn recv(fd: c_int, buffer: *mut c_void, len: usize, flags: c_int) -> isize {
        if !is_rds(fd) {
            return next::recv(fd, buffer, len, flags);
        }
        receive_from(fd, part(buffer, len), flags, ptr::null_mut(), ptr::null_mut())
    }

    fn recvfrom(
        fd: c_int, buffer: *mut c_void, len: usize, flags: c_int,
        name: *mut sockaddr, name_len: *mut socklen_t,
    ) -> isize {
        if !is_rds(fd) {
            return next::recvfrom(fd, buffer, len, flags, name, name_len);
        }
        receive_from(fd, part(buffer, len), flags, name, name_len)
    }

    fn __read_chk(fd: c_int, buffer: *mut c_void, len: usize, room: usize) -> isize {
        if len > room { next::__chk_fail() } else { read(fd, buffer, len) }
    }

    fn __recv_chk(fd: c_int, buffer: *mut c_void, len: usize, room: usize, flags: c_int) -> isize {
        if len > room { next::__chk_fail() } else { recv(fd, buffer, len, flags) }
    }

    fn __recvfrom_chk(
        fd: c_int, buffer: *mut c_void, len: usize, room: usize, flags: c_int,
        name: *mut sockaddr, name_len: *mut socklen_t,
    ) -> isize {
        if len > room { next::__chk_fail() } else { recvfrom(fd, buffer, len, flags, name, name_len) }
    }

    fn recvmsg(fd: c_int, message: *mut msghdr, flags: c_int) -> isize {
        if !is_rds(fd) {
            return next::recvmsg(fd, message, flags);
        }
        on_socket(fd, |socket, placeholder| {
            receive_message(socket, placeholder, message.as_mut().ok_or(Errno::FAULT)?, flags)
        })
    }

    fn recvmmsg(
        fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int, timeout: *mut timespec,
    ) -> c_int {
        if !is_rds(fd) {
            return next::recvmmsg(fd, messages, count, flags, timeout);
        }
        on_socket(fd, |socket, placeholder| {
            let deadline = Deadline::after(timeout.as_ref().map(memory::duration).transpose()?);
            let mut flags = flags;
            each_message(memory::array_mut(messages, count as usize)?, |message| {
                let len = receive_message(socket, placeholder, message, flags)?;
                if flags & libc::MSG_WAITFORONE != 0 {
                    flags |= libc::MSG_DONTWAIT;
                }
                // As in Linux, the time is looked at only after each datagram.
                let left = deadline.left();
                if let (Some(timeout), Some(left)) = (timeout.as_mut(), left) {
                    (timeout.tv_sec, timeout.tv_nsec) = (left.as_secs() as _, left.subsec_nanos().into());
                }
                Ok((len, left.is_none_or(|left| !left.is_zero())))
            })
        }) as c_int
    }

    // On a socket of this type a write carries `MSG_EOR`, which Linux's RDS refuses.
    fn write(fd: c_int, buffer: *const c_void, len: usize) -> isize {
        if is_rds(fd) { fail(Errno::OPNOTSUPP) as isize } else { next::write(fd, buffer, len) }
    }

    fn writev(fd: c_int, parts: *const iovec, count: c_int) -> isize {
        if !is_rds(fd) {
            return next::writev(fd, parts, count);
        }
        run(|| if vector(parts, count)?.len == 0 { Ok(0) } else { Err(Errno::OPNOTSUPP) })
    }

    fn send(fd: c_int, buffer: *const c_void, len: usize, flags: c_int) -> isize {
        if !is_rds(fd) {
            return next::send(fd, buffer, len, flags);
        }
        send_to(fd, part(buffer, len), flags, ptr::null(), 0)
    }

    fn sendto(
        fd: c_int, buffer: *const c_void, len: usize, flags: c_int,
        name: *const sockaddr, name_len: socklen_t,
    ) -> isize {
        if !is_rds(fd) {
            return next::sendto(fd, buffer, len, flags, name, name_len);
        }
        send_to(fd, part(buffer, len), flags, name, name_len)
    }

    fn sendmsg(fd: c_int, message: *const msghdr, flags: c_int) -> isize {
        if !is_rds(fd) {
            return next::sendmsg(fd, message, flags);
        }
        on_socket(fd, |socket, placeholder| {
            send_message(socket, placeholder, message.as_ref().ok_or(Errno::FAULT)?, flags)
        })
    }

    fn sendmmsg(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int) -> c_int {
        if !is_rds(fd) {
            return next::sendmmsg(fd, messages, count, flags);
        }
        on_socket(fd, |socket, placeholder| {
            let messages = memory::array_mut(messages, MAX_PARTS.min(count as usize))?;
            each_message(messages, |message| {
                Ok((send_message(socket, placeholder, message, flags)?, true))
            })
        }) as c_int
    }
}
