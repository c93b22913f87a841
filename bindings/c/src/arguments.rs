//! Checks the pointers that C passes, and turns them into Rust values.

use std::ffi::{CStr, c_char, c_void};
use std::slice;
use std::time::Duration;

use rds_sock::{Error, MAX_DATAGRAM_BYTES};

use crate::failure::{Failure, Result};

/// A size past this is a mistake, not a later version's structure.
const MAX_STRUCTURE_BYTES: usize = 4096;

#[inline]
pub(crate) fn required<T>(argument: Option<T>, name: &'static str) -> Result<T> {
    match argument {
        Some(argument) => Ok(argument),
        None => Err(Failure::Null(name)),
    }
}

/// As for `poll`, a negative time is for ever.
pub(crate) fn timeout(millis: i64) -> Option<Duration> {
    u64::try_from(millis).ok().map(Duration::from_millis)
}

/// `text` must be null or terminated.
pub(crate) unsafe fn text<'a>(text: *const c_char, name: &'static str) -> Result<&'a str> {
    if text.is_null() {
        return Err(Failure::Null(name));
    }
    // SAFETY: it is not null, so it is terminated.
    let text = unsafe { CStr::from_ptr(text) };
    (text.to_str()).map_err(|_| Failure::invalid(format!("`{name}` is not UTF-8: {text:?}")))
}

/// `buf` must be null or have `len` bytes.
#[inline]
pub(crate) unsafe fn payload<'a>(buf: *const c_void, len: usize) -> Result<&'a [u8]> {
    match len {
        0 => Ok(&[]),
        _ if buf.is_null() => Err(Failure::Null("buf")),
        _ if len > MAX_DATAGRAM_BYTES => Err(Error::TooLarge(len).into()),
        // SAFETY: it is not null, so it has `len` bytes.
        _ => Ok(unsafe { slice::from_raw_parts(buf.cast(), len) }),
    }
}

/// `buf` must be null or have room for `capacity` bytes.
#[inline]
pub(crate) unsafe fn room<'a>(buf: *mut c_void, capacity: usize) -> Result<&'a mut [u8]> {
    match capacity.min(MAX_DATAGRAM_BYTES) {
        0 => Ok(&mut []),
        _ if buf.is_null() => Err(Failure::Null("buf")),
        // SAFETY: it is not null, so it has that room, which a receive only writes.
        len => Ok(unsafe { slice::from_raw_parts_mut(buf.cast(), len) }),
    }
}

/// Every structure is still at its first size. One that grows must go on accepting that size.
fn check_structure<T>(structure: *const T, size: usize, name: &'static str) -> Result<()> {
    if structure.is_null() {
        Err(Failure::Null(name))
    } else if !(size_of::<T>()..=MAX_STRUCTURE_BYTES).contains(&size) {
        Err(Failure::invalid(format!(
            "{size} is not the size of `{name}`: pass sizeof"
        )))
    } else {
        Ok(())
    }
}

/// Reads a structure that may be of a later version, if it sets no field that this one lacks.
///
/// `structure` must be null or have `size` bytes.
pub(crate) unsafe fn input<T>(structure: *const T, size: usize, name: &'static str) -> Result<T> {
    check_structure(structure, size, name)?;
    // SAFETY: it has `size` bytes, of which the first are a `T`.
    let (known, later) = unsafe {
        let later = slice::from_raw_parts(structure.add(1).cast::<u8>(), size - size_of::<T>());
        (structure.read_unaligned(), later)
    };
    if later.iter().any(|&byte| byte != 0) {
        let what = format!("`{name}` sets a field that this version of librds does not have");
        return Err(Failure::Argument(libc::E2BIG, what));
    }
    Ok(known)
}

/// Checks a structure now, so that nothing is taken that cannot be handed over, and returns what
/// fills it. Fields of a later version are zeroed.
///
/// `structure` must be null or have room for `size` bytes, for as long as the result lives.
pub(crate) unsafe fn output<T>(
    structure: *mut T,
    size: usize,
    name: &'static str,
) -> Result<impl FnOnce(T)> {
    check_structure(structure, size, name)?;
    // SAFETY: it has room for `size` bytes, which hold a `T`.
    Ok(move |value| unsafe {
        structure.write_unaligned(value);
        (structure.add(1).cast::<u8>()).write_bytes(0, size - size_of::<T>());
    })
}

/// As much of `text` as fits an array with its terminator.
pub(crate) fn terminated<const N: usize>(text: &str) -> [c_char; N] {
    let mut array = [0; N];
    for (place, byte) in array[..N - 1].iter_mut().zip(text.bytes()) {
        *place = byte as c_char;
    }
    array
}
