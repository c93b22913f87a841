//! What a group is known by.

use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::{Name, NameError};
use crate::codec::{DecodeError, Field, Reader, Writer};

/// The start of every MGID that is made from a name: transient, site scope, and "RD".
const NAMED_PREFIX: u128 = 0xff15_5244 << 96;

/// A group's multicast GID: an IPv6 multicast address whose upper three flag bits are zero.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "Ipv6Addr", into = "Ipv6Addr")]
pub struct Mgid(Ipv6Addr);

impl Mgid {
    /// The group that `addr` stands for, if it stands for one.
    #[inline]
    pub fn at(addr: SocketAddr) -> Option<Self> {
        match addr {
            SocketAddr::V6(addr) if addr.port() == 0 => Self::try_from(*addr.ip()).ok(),
            _ => None,
        }
    }

    /// Whether it starts like those that are made from names.
    #[doc(hidden)]
    pub fn is_of_a_name(self) -> bool {
        self.0.to_bits() >> 96 == NAMED_PREFIX >> 96
    }

    /// The destination that stands for the group: the MGID, with port 0.
    pub fn addr(self) -> SocketAddr {
        SocketAddr::new(IpAddr::V6(self.0), 0)
    }
}

impl TryFrom<Ipv6Addr> for Mgid {
    type Error = NameError;

    #[inline]
    fn try_from(addr: Ipv6Addr) -> Result<Self, NameError> {
        (addr.segments()[0] & 0xffe0 == 0xff00)
            .then_some(Self(addr))
            .ok_or(NameError::NotAnMgid)
    }
}

impl From<Mgid> for Ipv6Addr {
    fn from(mgid: Mgid) -> Self {
        mgid.0
    }
}

impl fmt::Display for Mgid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Debug for Mgid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Field for Mgid {
    const BYTES: usize = u128::BYTES;

    fn put(&self, writer: &mut Writer<'_>) {
        writer.put(&self.0.to_bits());
    }

    fn get(reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
        let addr = Ipv6Addr::from_bits(reader.get()?);
        let (what, byte) = match addr.octets() {
            [0xff, flags, ..] => ("byte of an MGID's flags", flags),
            [first, ..] => ("first byte of an MGID", first),
        };
        Self::try_from(addr).map_err(|_| DecodeError::Invalid {
            what,
            value: byte.into(),
        })
    }
}

/// All zeros are no group.
impl Field for Option<Mgid> {
    const BYTES: usize = Mgid::BYTES;

    #[inline]
    fn put(&self, writer: &mut Writer<'_>) {
        writer.put(&self.map_or(0, |mgid| mgid.0.to_bits()));
    }

    fn get(reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
        match reader.get::<u128>()? {
            0 => Ok(None),
            bits => Mgid::from_bytes(&bits.to_be_bytes()).map(Some),
        }
    }
}

/// A group: its MGID, and its name if that is known. Every host derives the same MGID from a name.
///
/// It is parsed from a name or from an MGID, and compared by its MGID alone.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Group {
    mgid: Mgid,
    name: Option<Name>,
}

impl Group {
    /// What identifies it.
    pub fn mgid(&self) -> Mgid {
        self.mgid
    }

    /// None if it was given by its MGID.
    pub fn name(&self) -> Option<Name> {
        self.name
    }
}

impl PartialEq for Group {
    fn eq(&self, other: &Self) -> bool {
        self.mgid == other.mgid
    }
}

impl Eq for Group {}

impl PartialOrd for Group {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Group {
    fn cmp(&self, other: &Self) -> Ordering {
        self.mgid.cmp(&other.mgid)
    }
}

impl Hash for Group {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.mgid.hash(state);
    }
}

impl From<Name> for Group {
    fn from(name: Name) -> Self {
        Self {
            mgid: Mgid(Ipv6Addr::from_bits(NAMED_PREFIX | name.digest() >> 32)),
            name: Some(name),
        }
    }
}

impl From<Mgid> for Group {
    fn from(mgid: Mgid) -> Self {
        Self { mgid, name: None }
    }
}

impl FromStr for Group {
    type Err = NameError;

    fn from_str(text: &str) -> Result<Self, NameError> {
        match text.parse::<Ipv6Addr>() {
            Ok(addr) => Mgid::try_from(addr).map(Self::from),
            Err(_) => text.parse::<Name>().map(Self::from),
        }
    }
}

impl fmt::Display for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name {
            Some(name) => name.fmt(f),
            None => self.mgid.fmt(f),
        }
    }
}

/// The MGID, then the name. A name that does not give that MGID is dropped.
impl Field for Group {
    const BYTES: usize = Mgid::BYTES + Name::BYTES;

    fn put(&self, writer: &mut Writer<'_>) {
        writer.put(&self.mgid);
        writer.put(&self.name);
    }

    fn get(reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
        let mgid = reader.get()?;
        let named = reader.get::<Option<Name>>()?.map(Self::from);
        Ok(named
            .filter(|group| group.mgid == mgid)
            .unwrap_or(mgid.into()))
    }
}
