//! Socket addresses as bytes, and Linux's rules for each call that takes one.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use rustix::io::Errno;

use crate::Result;

const V4_BYTES: usize = 16;
const V6_BYTES: usize = 28;

/// Why some bytes do not name one host.
#[derive(Clone, Copy, Debug)]
enum Flaw {
    Malformed,
    Family,
    WildcardV4,
    NotUnicastV6,
}

fn is_one_host(ip: IpAddr) -> bool {
    !(ip.is_unspecified() || ip.is_multicast() || ip == Ipv4Addr::BROADCAST)
}

#[inline]
fn read_v4(name: &[u8; V4_BYTES]) -> SocketAddr {
    let port = u16::from_be_bytes([name[2], name[3]]);
    SocketAddr::from(([name[4], name[5], name[6], name[7]], port))
}

fn read_v6(name: &[u8; V6_BYTES]) -> SocketAddr {
    let ip = Ipv6Addr::from(std::array::from_fn::<u8, 16, _>(|at| name[8 + at]));
    SocketAddr::new(ip.to_canonical(), u16::from_be_bytes([name[2], name[3]]))
}

#[inline]
fn parse(name: &[u8]) -> std::result::Result<SocketAddr, Flaw> {
    let family = u16::from_ne_bytes(*name.first_chunk().ok_or(Flaw::Malformed)?);
    match i32::from(family) {
        libc::AF_INET => match read_v4(name.first_chunk().ok_or(Flaw::Malformed)?) {
            addr if is_one_host(addr.ip()) => Ok(addr),
            addr if addr.ip().is_unspecified() => Err(Flaw::WildcardV4),
            _ => Err(Flaw::Malformed),
        },
        libc::AF_INET6 => {
            let name = name.first_chunk().ok_or(Flaw::Malformed)?;
            let addr = read_v6(name);
            match addr.ip() {
                ip if !is_one_host(ip) => Err(Flaw::NotUnicastV6),
                IpAddr::V6(ip) if ip.is_unicast_link_local() && name[24..] == [0; 4] => {
                    Err(Flaw::Malformed)
                }
                _ => Ok(addr),
            }
        }
        _ => Err(Flaw::Family),
    }
}

/// The address in a `bind` or a send.
#[inline]
pub fn of_host(name: &[u8]) -> Result<SocketAddr> {
    parse(name).map_err(|_| Errno::INVAL)
}

pub fn for_connect(name: &[u8]) -> Result<SocketAddr> {
    parse(name).map_err(|flaw| match flaw {
        Flaw::Malformed => Errno::INVAL,
        Flaw::Family => Errno::AFNOSUPPORT,
        Flaw::WildcardV4 => Errno::DESTADDRREQ,
        Flaw::NotUnicastV6 => Errno::PROTOTYPE,
    })
}

/// Linux goes by the length alone. `None` is an address that nothing can have been sent to.
pub fn for_cancel(name: &[u8]) -> Result<Option<SocketAddr>> {
    let addr = match name.first_chunk() {
        Some(name) => read_v6(name),
        None => read_v4(name.first_chunk().ok_or(Errno::INVAL)?),
    };
    Ok(is_one_host(addr.ip()).then_some(addr))
}

/// A `sockaddr_in` or a `sockaddr_in6`.
#[derive(Clone, Copy, Debug)]
pub struct Name {
    bytes: [u8; V6_BYTES],
    len: usize,
}

impl Name {
    /// What an unbound socket is called.
    pub const UNSPECIFIED: Self = Self {
        bytes: [0; V6_BYTES],
        len: V4_BYTES,
    };

    /// Where a notification comes from.
    pub const NONE: Self = Self {
        bytes: [0; V6_BYTES],
        len: 0,
    };

    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

impl From<SocketAddr> for Name {
    #[inline]
    fn from(addr: SocketAddr) -> Self {
        let mut bytes = [0; V6_BYTES];
        let (family, len) = match addr.ip() {
            IpAddr::V4(ip) => {
                bytes[4..8].copy_from_slice(&ip.octets());
                (libc::AF_INET, V4_BYTES)
            }
            IpAddr::V6(ip) => {
                bytes[8..24].copy_from_slice(&ip.octets());
                (libc::AF_INET6, V6_BYTES)
            }
        };
        bytes[..2].copy_from_slice(&(family as u16).to_ne_bytes());
        bytes[2..4].copy_from_slice(&addr.port().to_be_bytes());
        Self { bytes, len }
    }
}
