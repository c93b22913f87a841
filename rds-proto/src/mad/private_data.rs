//! What `udp` mode puts ahead of the consumer's private data in a REQ or a REP.

use crate::roce::{field, put};

/// One side's transport parameters. The version keeps its place in every later version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Greeting {
    pub version: u8,
    /// The largest IP packet that the sender's route carries.
    pub mtu: u16,
}

impl Greeting {
    /// As long as the RDMA-IP header that it stands in for. Byte 1 is reserved for a cipher suite,
    /// and the last 32 for a public key.
    pub const BYTES: usize = 36;

    pub fn parse<const N: usize>(private_data: &[u8; N]) -> Self {
        const { assert!(N >= Self::BYTES) };
        Self {
            version: private_data[0],
            mtu: u16::from_be_bytes(field(private_data, 2)),
        }
    }

    /// Private data that holds this greeting, then zeros.
    pub fn to_private_data<const N: usize>(self) -> [u8; N] {
        const { assert!(N >= Self::BYTES) };
        let mut private_data = [0; N];
        private_data[0] = self.version;
        put(&mut private_data, 2, &self.mtu.to_be_bytes());
        private_data
    }
}
