//! The directory as users see it. These field names are a promise, which is why they are not
//! simply those of the local protocol.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use rds_sock::{GroupInfo, Mgid, Name, NodeInfo, NodeRole, PathEntry, PortInfo, ServiceInfo};
use serde::Serialize;

#[derive(Debug, Serialize)]
pub struct Node {
    pub addr: IpAddr,
    pub lid: u16,
    pub up: bool,
    pub master: bool,
    pub role: &'static str,
    pub priority: u8,
    pub description: String,
    pub ports: Vec<Port>,
}

#[derive(Debug, Serialize)]
pub struct Port {
    pub addr: IpAddr,
    pub lid: u16,
    pub gid: Ipv6Addr,
    /// In hexadecimal: many JSON readers round a 64-bit number.
    pub guid: String,
}

#[derive(Debug, Serialize)]
pub struct Path {
    pub local: IpAddr,
    pub remote: IpAddr,
    pub local_lid: Option<u16>,
    pub remote_lid: Option<u16>,
    pub mtu: u32,
    pub active: bool,
    pub armed: bool,
}

#[derive(Debug, Serialize)]
pub struct Service {
    pub name: Name,
    pub addr: SocketAddr,
    pub socket_id: String,
}

#[derive(Debug, Serialize)]
pub struct Group {
    pub name: Option<Name>,
    pub mgid: Mgid,
    pub mlid: u16,
    pub members: Vec<IpAddr>,
    pub senders: Vec<IpAddr>,
}

impl From<NodeInfo> for Node {
    fn from(node: NodeInfo) -> Self {
        Self {
            addr: node.addr,
            lid: node.ports.first().map_or(0, |port| port.lid),
            up: node.up,
            master: node.role == NodeRole::Master,
            role: match node.role {
                NodeRole::Master => "master",
                NodeRole::Standby => "standby",
                _ => "member",
            },
            priority: node.priority,
            description: node.description,
            ports: node.ports.into_iter().map(Port::from).collect(),
        }
    }
}

impl From<PortInfo> for Port {
    fn from(port: PortInfo) -> Self {
        Self {
            addr: port.addr,
            lid: port.lid,
            gid: port.gid,
            guid: format!("{:016x}", port.guid),
        }
    }
}

impl From<PathEntry> for Path {
    fn from(path: PathEntry) -> Self {
        Self {
            local: path.local,
            remote: path.remote,
            local_lid: path.local_lid,
            remote_lid: path.remote_lid,
            mtu: path.mtu,
            active: path.active,
            armed: path.armed,
        }
    }
}

impl From<ServiceInfo> for Service {
    fn from(service: ServiceInfo) -> Self {
        Self {
            name: service.name,
            addr: service.addr,
            socket_id: service.id.to_string(),
        }
    }
}

impl From<GroupInfo> for Group {
    fn from(info: GroupInfo) -> Self {
        Self {
            name: info.group.name(),
            mgid: info.group.mgid(),
            mlid: info.mlid,
            members: info.members,
            senders: info.senders,
        }
    }
}
