//! What `udp` mode puts in the private data of CM messages, beside the consumer's.

use std::net::{IpAddr, Ipv4Addr};
use std::ops::Deref;

use super::request::{gid_at, put_gid};
use crate::cluster::MAX_PORTS;
use crate::roce::{field, put};

/// What a callee has a caller return, before it keeps any state for it.
pub type Cookie = [u8; 16];
pub const NO_COOKIE: Cookie = [0; 16];

/// One side's transport parameters. The version keeps its place in every later version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Greeting {
    pub version: u8,
    /// The largest IP packet that the sender's route carries.
    pub mtu: u16,
    /// In a REQ: it may travel between other addresses than the two identities, which its GIDs give.
    pub may_detour: bool,
    /// In a REQ.
    pub cookie: Cookie,
}

const MAY_DETOUR: u8 = 0x80;

impl Greeting {
    /// As long as the RDMA-IP header that it stands in for.
    pub const BYTES: usize = 36;

    pub fn parse<const N: usize>(private_data: &[u8; N]) -> Self {
        const { assert!(N >= Self::BYTES) };
        Self {
            version: private_data[0],
            may_detour: private_data[1] & MAY_DETOUR != 0,
            mtu: u16::from_be_bytes(field(private_data, 2)),
            cookie: field(private_data, 4),
        }
    }

    /// Private data that holds this greeting, then zeros.
    pub fn to_private_data<const N: usize>(self) -> [u8; N] {
        const { assert!(N >= Self::BYTES) };
        let mut private_data = [0; N];
        private_data[0] = self.version;
        private_data[1] = if self.may_detour { MAY_DETOUR } else { 0 };
        put(&mut private_data, 2, &self.mtu.to_be_bytes());
        put(&mut private_data, 4, &self.cookie);
        private_data
    }
}

/// A node's addresses, its identity first: a count, three zeros, then a GID for each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortList {
    addresses: [IpAddr; MAX_PORTS],
    count: u8,
}

impl PortList {
    pub const BYTES: usize = 4 + 16 * MAX_PORTS;

    /// # Panics
    /// If `bytes` is shorter than [`BYTES`](Self::BYTES), as for `emit`.
    pub fn parse(bytes: &[u8]) -> Self {
        (0..MAX_PORTS.min(bytes[0].into()))
            .map(|port| gid_at(bytes, 4 + 16 * port))
            .collect()
    }

    pub fn emit(&self, bytes: &mut [u8]) {
        bytes[0] = self.count;
        for (port, &address) in self.iter().enumerate() {
            put_gid(bytes, 4 + 16 * port, address);
        }
    }
}

/// Keeps the first [`MAX_PORTS`] distinct addresses.
impl FromIterator<IpAddr> for PortList {
    fn from_iter<I: IntoIterator<Item = IpAddr>>(addresses: I) -> Self {
        let mut list = Self {
            addresses: [Ipv4Addr::UNSPECIFIED.into(); MAX_PORTS],
            count: 0,
        };
        for address in addresses {
            if list.len() < MAX_PORTS && !list.contains(&address) {
                list.addresses[usize::from(list.count)] = address;
                list.count += 1;
            }
        }
        list
    }
}

impl Deref for PortList {
    type Target = [IpAddr];

    fn deref(&self) -> &[IpAddr] {
        &self.addresses[..self.count.into()]
    }
}
