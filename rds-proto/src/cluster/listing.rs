//! Questions about the cluster, and their answers. Bincode names a variant by its position and a
//! field by its order, so variants are only ever added at the end, and fields never. So the
//! structs are not `non_exhaustive`: more to say takes a new query, with a type of its own.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use serde::{Deserialize, Serialize};

use super::{Group, Name};
use crate::datagram::SocketId;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Query {
    Nodes,
    /// The node that has a port with this LID.
    NodeByLid(u16),
    /// The node that has a port with this address, and so with its GID.
    NodeByGid(IpAddr),
    /// From this node to the one that has a port with this address.
    Paths(IpAddr),
    Services,
    Groups,
}

/// A question about one node gets a list of one or none.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Listing {
    /// By address.
    Nodes(Vec<NodeInfo>),
    /// The primary first.
    Paths(Vec<PathEntry>),
    /// By name.
    Services(Vec<ServiceInfo>),
    /// By MLID.
    Groups(Vec<GroupInfo>),
}

/// A host of the cluster.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeInfo {
    /// The address that applications know it by: that of its first port.
    pub addr: IpAddr,
    /// Its host name, as it gave it. It may hold any characters.
    pub description: String,
    /// Whether it is in touch with the master.
    pub up: bool,
    /// Its part in managing the cluster.
    pub role: NodeRole,
    /// From 0 to 15. The highest becomes master, and among equals the lowest GUID.
    pub priority: u8,
    /// One for each of its addresses.
    pub ports: Vec<PortInfo>,
}

/// A node's part in managing the cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum NodeRole {
    /// It keeps the directory.
    Master,
    /// It is among the few that are next in line.
    Standby,
    /// Any other.
    Member,
}

/// One of a node's addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PortInfo {
    /// Its IP address.
    pub addr: IpAddr,
    /// Its GUID.
    pub guid: u64,
    /// Its GID: the address, with IPv4 as `::ffff:a.b.c.d`.
    pub gid: Ipv6Addr,
    /// The LID that the master gave it.
    pub lid: u16,
}

/// One way from this node to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PathEntry {
    /// The address that it starts at.
    pub local: IpAddr,
    /// The address that it ends at.
    pub remote: IpAddr,
    /// The LID of `local`, unless no master knows it.
    pub local_lid: Option<u16>,
    /// The LID of `remote`, likewise.
    pub remote_lid: Option<u16>,
    /// The largest IP packet that the route carries, or 0 if there is no route.
    pub mtu: u32,
    /// Whether the session with that node uses it now.
    pub active: bool,
    /// Whether that session has it loaded, ready to migrate to.
    pub armed: bool,
}

/// A registered name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ServiceInfo {
    /// The name.
    pub name: Name,
    /// The address of the socket that has it.
    pub addr: SocketAddr,
    /// That socket's id.
    pub id: SocketId,
}

/// A group that has members.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GroupInfo {
    /// Its MGID and its name.
    pub group: Group,
    /// The MLID that the master gave it.
    pub mlid: u16,
    /// The hosts that have a member socket, whether they are up or down.
    pub members: Vec<IpAddr>,
    /// The hosts that send to it.
    pub senders: Vec<IpAddr>,
}
