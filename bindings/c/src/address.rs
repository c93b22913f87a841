//! Socket addresses, to and from C's.

use std::ffi::{c_char, c_int};
use std::mem::MaybeUninit;
use std::net::{IpAddr, SocketAddr};

use libc::{in_addr, in6_addr, sockaddr, sockaddr_in, sockaddr_in6, socklen_t};

use crate::arguments::required;
use crate::failure::{Failure, Result, guard};

/// Room for the text of any address, and its terminator.
pub const RDS_ADDR_TEXT_SIZE: usize = 48;

/// An address that the library gives back. Pass it on as `&addr.sa, sizeof addr`.
/// Where there is none, `sa.sa_family` is AF_UNSPEC. A group's is its MGID, with port 0.
#[repr(C)]
#[derive(Clone, Copy)]
pub union Addr {
    pub sa: sockaddr,
    pub v4: sockaddr_in,
    pub v6: sockaddr_in6,
}

impl Addr {
    // SAFETY: every field is made of integers, and AF_UNSPEC is zero.
    pub(crate) const NONE: Self = unsafe { std::mem::zeroed() };

    pub(crate) fn of_host(host: IpAddr) -> Self {
        SocketAddr::new(host, 0).into()
    }
}

impl From<SocketAddr> for Addr {
    #[inline]
    fn from(addr: SocketAddr) -> Self {
        // Unused bytes are zero, so that C can compare addresses with `memcmp`.
        let mut converted = Self::NONE;
        match addr.ip() {
            IpAddr::V4(host) => {
                converted.v4 = sockaddr_in {
                    sin_family: libc::AF_INET as _,
                    sin_port: addr.port().to_be(),
                    sin_addr: in_addr {
                        s_addr: host.to_bits().to_be(),
                    },
                    sin_zero: [0; 8],
                }
            }
            IpAddr::V6(host) => {
                converted.v6 = sockaddr_in6 {
                    sin6_family: libc::AF_INET6 as _,
                    sin6_port: addr.port().to_be(),
                    sin6_flowinfo: 0,
                    sin6_addr: in6_addr {
                        s6_addr: host.octets(),
                    },
                    sin6_scope_id: 0,
                }
            }
        }
        converted
    }
}

/// Where a call writes an address. C's null is `None`.
pub(crate) fn give(place: Option<&mut MaybeUninit<Addr>>, addr: SocketAddr) {
    if let Some(place) = place {
        place.write(addr.into());
    }
}

/// `addr` must be null or have `len` bytes.
#[inline]
pub(crate) unsafe fn read(addr: *const sockaddr, len: socklen_t) -> Result<SocketAddr> {
    let len = len as usize;
    if addr.is_null() {
        return Err(Failure::Null("addr"));
    }
    if len < size_of::<sockaddr_in>() {
        return Err(too_short(len));
    }
    // SAFETY: it has that many bytes, and each family's address starts with the family.
    let v4 = unsafe { addr.cast::<sockaddr_in>().read_unaligned() };
    match c_int::from(v4.sin_family) {
        libc::AF_INET => Ok((v4.sin_addr.s_addr.to_ne_bytes(), u16::from_be(v4.sin_port)).into()),
        libc::AF_INET6 if len < size_of::<sockaddr_in6>() => Err(too_short(len)),
        libc::AF_INET6 => {
            // SAFETY: it has that many bytes.
            let v6 = unsafe { addr.cast::<sockaddr_in6>().read_unaligned() };
            Ok((v6.sin6_addr.s6_addr, u16::from_be(v6.sin6_port)).into())
        }
        family => Err(Failure::Argument(
            libc::EAFNOSUPPORT,
            format!("the address family {family} is neither AF_INET nor AF_INET6"),
        )),
    }
}

#[cold]
fn too_short(len: usize) -> Failure {
    Failure::invalid(format!("{len} bytes are too few for the address"))
}

/// Writes an address as `192.0.2.7:4000` or `[2001:db8::7]:4000`, which serves as a destination.
/// Returns `text`, or NULL with ENOSPC if it is too small: RDS_ADDR_TEXT_SIZE is enough.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rds_addr_text(
    addr: *const Addr,
    text: *mut c_char,
    size: usize,
) -> *const c_char {
    guard(std::ptr::null(), || {
        // SAFETY: it is null or a whole `Addr`.
        let addr = unsafe { read(addr.cast(), size_of::<Addr>() as socklen_t) }?;
        let place = required(std::ptr::NonNull::new(text), "text")?;
        let terminated = format!("{addr}\0");
        if terminated.len() > size {
            let what = format!("{addr} does not fit {size} bytes; {RDS_ADDR_TEXT_SIZE} are enough");
            return Err(Failure::Argument(libc::ENOSPC, what));
        }
        // SAFETY: it has room for `size` bytes.
        unsafe { (place.as_ptr()).copy_from(terminated.as_ptr().cast(), terminated.len()) };
        Ok(text.cast_const())
    })
}
