//! What a node remembers across a restart.

use std::array;
use std::net::{IpAddr, Ipv6Addr};

use rds_proto::cluster::{ClusterId, MAX_PORTS};
use rds_proto::codec::{DecodeError, Field, Reader, Writer};

use super::limits::MAX_REMEMBERED;
use super::node::Node;

const NOBODY: IpAddr = IpAddr::V6(Ipv6Addr::UNSPECIFIED);

/// What the daemon stores for the next start: the node's LIDs, and a few hosts of its cluster.
/// It is ignored by a node of another cluster, or with another identity.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Memory {
    cluster: ClusterId,
    identity: IpAddr,
    lids: [u16; MAX_PORTS],
    contacts: [IpAddr; MAX_REMEMBERED],
}

impl Memory {
    pub(super) fn new(cluster: ClusterId, node: &Node, contacts: &[IpAddr]) -> Self {
        Self {
            cluster,
            identity: node.addr(),
            lids: array::from_fn(|index| node.ports.get(index).map_or(0, |port| port.lid)),
            contacts: array::from_fn(|index| contacts.get(index).copied().unwrap_or(NOBODY)),
        }
    }

    /// Gives `node` its LIDs, and returns the contacts.
    pub(super) fn restore(self, cluster: ClusterId, node: &mut Node) -> Vec<IpAddr> {
        if (self.cluster, self.identity) != (cluster, node.addr()) {
            return Vec::new();
        }
        for (port, lid) in node.ports.iter_mut().zip(self.lids) {
            port.lid = lid;
        }
        self.contacts
            .into_iter()
            .filter(|&host| host != NOBODY)
            .collect()
    }
}

impl Field for Memory {
    const BYTES: usize =
        ClusterId::BYTES + MAX_PORTS * u16::BYTES + (1 + MAX_REMEMBERED) * IpAddr::BYTES;

    fn put(&self, writer: &mut Writer<'_>) {
        writer.put(&self.cluster);
        writer.put(&self.identity);
        self.lids.iter().for_each(|lid| writer.put(lid));
        self.contacts.iter().for_each(|host| writer.put(host));
    }

    fn get(reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
        let mut memory = Self {
            cluster: reader.get()?,
            identity: reader.get()?,
            lids: [0; MAX_PORTS],
            contacts: [NOBODY; MAX_REMEMBERED],
        };
        for lid in &mut memory.lids {
            *lid = reader.get()?;
        }
        for host in &mut memory.contacts {
            *host = reader.get()?;
        }
        Ok(memory)
    }
}
