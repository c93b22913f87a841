//! What the two ends of a connection over InfiniBand tell each other, in the REQ and the REP.

use std::net::IpAddr;

use crate::roce::{field, put};

/// The minor versions that both Linux and we know: 0 and 1.
const MINORS: u16 = 0b11;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Version {
    pub major: u8,
    pub minor: u8,
}

impl Version {
    /// What Linux proposes. It frames messages as 4.1 does.
    pub const V3_1: Self = Self { major: 3, minor: 1 };
    pub const V4_1: Self = Self { major: 4, minor: 1 };

    /// Whether we can go on with a peer that has chosen this.
    pub fn is_spoken(self) -> bool {
        matches!((self.major, self.minor), (3, 1) | (4, 0 | 1))
    }
}

/// We leave the acknowledgement and the credits at zero, as Linux does. That turns credits off.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hello {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub version: Version,
    /// A bit for each minor version that the sender knows.
    pub minors: u16,
    /// Linux has a connection of its own, with its own sequence numbers, for each.
    pub type_of_service: u8,
}

impl Hello {
    /// The IPv6 form. The IPv4 form is 32 bytes, and zeros follow it.
    pub const BYTES: usize = 56;

    pub fn new(source: IpAddr, destination: IpAddr, version: Version) -> Self {
        Self {
            source,
            destination,
            version,
            minors: MINORS,
            type_of_service: 0,
        }
    }

    /// Nothing in the bytes says which form they have: that follows from the connection.
    pub fn parse(bytes: &[u8; Self::BYTES], is_ipv6: bool) -> Self {
        let (source, destination, at) = if is_ipv6 {
            let address = |at| IpAddr::from(field::<16>(bytes, at));
            (address(0), address(16), 32)
        } else {
            let address = |at| IpAddr::from(field::<4>(bytes, at));
            (address(0), address(4), 8)
        };
        Self {
            source,
            destination,
            version: Version {
                major: bytes[at],
                minor: bytes[at + 1],
            },
            minors: u16::from_be_bytes(field(bytes, at + 2)),
            type_of_service: bytes[at + 4],
        }
    }

    pub fn to_bytes(&self) -> [u8; Self::BYTES] {
        let (mut bytes, mut at) = ([0; Self::BYTES], 0);
        let mut append = |part: &[u8]| {
            put(&mut bytes, at, part);
            at += part.len();
        };
        for address in [self.source, self.destination] {
            match address {
                IpAddr::V4(address) => append(&address.octets()),
                IpAddr::V6(address) => append(&address.octets()),
            }
        }
        append(&[self.version.major, self.version.minor]);
        append(&self.minors.to_be_bytes());
        append(&[self.type_of_service]);
        bytes
    }

    /// The version to answer this request with, if we share one.
    pub fn agree(&self) -> Option<Version> {
        match self.version.major {
            4 => Some(Version {
                major: 4,
                minor: (self.minors & MINORS).checked_ilog2()? as u8,
            }),
            _ => Some(self.version).filter(|&version| version == Version::V3_1),
        }
    }
}
