//! The caller's memory. Each function needs its pointers to be null, or valid for their lengths.

use std::slice;
use std::time::Duration;

use libc::{iovec, sockaddr, socklen_t, timespec};
use rustix::io::Errno;

use crate::Result;
use crate::address::Name;

/// Linux's limit on the parts of a message, and on the messages of a call.
pub const MAX_PARTS: usize = 1024;

#[inline]
pub unsafe fn array<'a, T>(start: *const T, len: usize) -> Result<&'a [T]> {
    match len {
        0 => Ok(&[]),
        _ if start.is_null() => Err(Errno::FAULT),
        // SAFETY: the caller vouches for it.
        _ => Ok(unsafe { slice::from_raw_parts(start, len) }),
    }
}

#[inline]
pub unsafe fn array_mut<'a, T>(start: *mut T, len: usize) -> Result<&'a mut [T]> {
    match len {
        0 => Ok(&mut []),
        _ if start.is_null() => Err(Errno::FAULT),
        // SAFETY: the caller vouches for it.
        _ => Ok(unsafe { slice::from_raw_parts_mut(start, len) }),
    }
}

/// The kernel takes a length as signed.
#[inline]
pub fn length(len: socklen_t) -> Result<usize> {
    usize::try_from(len.cast_signed()).map_err(|_| Errno::INVAL)
}

#[inline]
pub unsafe fn name<'a>(name: *const sockaddr, len: socklen_t) -> Result<&'a [u8]> {
    match length(len)? {
        // SAFETY: the caller vouches for it.
        len @ ..=128 => unsafe { array(name.cast(), len) },
        _ => Err(Errno::INVAL),
    }
}

/// Writes as much of `name` as fits, and its whole length.
#[inline]
pub unsafe fn put_name(name: Name, to: *mut sockaddr, len: *mut socklen_t) -> Result<()> {
    let name = name.as_bytes();
    // SAFETY: the caller vouches for both.
    unsafe {
        let len = len.as_mut().ok_or(Errno::FAULT)?;
        let fits = length(*len)?.min(name.len());
        array_mut(to.cast(), fits)?.copy_from_slice(&name[..fits]);
        *len = name.len() as socklen_t;
    }
    Ok(())
}

pub fn duration(time: &timespec) -> Result<Duration> {
    match (u64::try_from(time.tv_sec), u32::try_from(time.tv_nsec)) {
        (Ok(seconds), Ok(nanos @ ..1_000_000_000)) => Ok(Duration::new(seconds, nanos)),
        _ => Err(Errno::INVAL),
    }
}

/// The pieces of a caller's payload or buffer.
#[derive(Clone, Copy, Debug)]
pub struct Parts<'a> {
    parts: &'a [iovec],
    pub len: usize,
    /// False if a part with a length is at a null pointer.
    pub is_valid: bool,
}

impl Parts<'_> {
    /// Each part, too, must be null or valid, for as long as the result lives.
    #[inline]
    pub unsafe fn new(parts: *const iovec, count: usize) -> Result<Self> {
        if count > MAX_PARTS {
            return Err(Errno::MSGSIZE);
        }
        // SAFETY: the caller vouches for it.
        let parts = unsafe { array(parts, count) }?;
        let (mut len, mut is_valid) = (0usize, true);
        for part in parts {
            isize::try_from(part.iov_len).map_err(|_| Errno::INVAL)?;
            len = len.saturating_add(part.iov_len);
            is_valid &= part.iov_len == 0 || !part.iov_base.is_null();
        }
        Ok(Self {
            parts,
            len,
            is_valid,
        })
    }

    #[inline]
    pub fn gather(self, mut to: &mut [u8]) {
        for part in self.parts {
            // SAFETY: `new`'s caller vouched for it.
            let from = unsafe { array(part.iov_base.cast(), part.iov_len.min(to.len())) };
            let from = from.unwrap_or_default();
            let (head, rest) = to.split_at_mut(from.len());
            head.copy_from_slice(from);
            to = rest;
        }
    }

    #[inline]
    pub fn scatter(self, mut from: &[u8]) {
        for part in self.parts {
            // SAFETY: `new`'s caller vouched for it, and one part is borrowed at a time.
            let to = unsafe { array_mut(part.iov_base.cast(), part.iov_len.min(from.len())) };
            let to = to.unwrap_or_default();
            let (head, rest) = from.split_at(to.len());
            to.copy_from_slice(head);
            from = rest;
        }
    }
}
