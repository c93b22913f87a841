//! How the RDMA CM names things by IP address and port.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use crate::roce::{field, put};

/// A family of service IDs, one for each port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PortSpace {
    /// For connections.
    Tcp = 0x0106,
    /// For lookups.
    Udp = 0x0111,
}

impl PortSpace {
    /// What a lookup's answer gives as the Q_Key.
    pub const UDP_Q_KEY: u32 = 0x0123_4567;

    pub const fn service(self, port: u16) -> u64 {
        (self as u64) << 16 | port as u64
    }
}

/// The start of the private data of a REQ or a SIDR_REQ.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IpHeader {
    pub source: SocketAddr,
    pub destination: IpAddr,
}

impl IpHeader {
    pub const BYTES: usize = 36;

    /// `None` unless its version is 0, and its IP version 4 or 6.
    pub fn parse<const N: usize>(private_data: &[u8; N]) -> Option<Self> {
        const { assert!(N >= Self::BYTES) };
        let address = |offset: usize| match (private_data[0], private_data[1] >> 4) {
            (0, 4) => Some(Ipv4Addr::from(field::<4>(private_data, offset + 12)).into()),
            (0, 6) => Some(IpAddr::from(field::<16>(private_data, offset))),
            _ => None,
        };
        Some(Self {
            source: SocketAddr::new(address(4)?, u16::from_be_bytes(field(private_data, 2))),
            destination: address(20)?,
        })
    }

    /// Private data that holds this header, the consumer's bytes, then zeros.
    pub fn to_private_data<const N: usize, const M: usize>(self, consumer: &[u8; M]) -> [u8; N] {
        const { assert!(N >= Self::BYTES + M) };
        let mut private_data = [0; N];
        private_data[1] = if self.source.is_ipv4() { 0x40 } else { 0x60 };
        put(&mut private_data, 2, &self.source.port().to_be_bytes());
        for (offset, address) in [(4, self.source.ip()), (20, self.destination)] {
            // Unlike a GID, an IPv4 address follows plain zeros.
            match address {
                IpAddr::V4(v4) => put(&mut private_data, offset + 12, &v4.octets()),
                IpAddr::V6(v6) => put(&mut private_data, offset, &v6.octets()),
            }
        }
        put(&mut private_data, Self::BYTES, consumer);
        private_data
    }
}
