//! Nodes and listings, to and from tables of records.

use std::net::IpAddr;
use std::time::Duration;

use rds_proto::cluster::{
    GroupInfo, Listing, MAX_PORTS, Name, NodeInfo, NodeRole, PathEntry, ServiceInfo,
};
use rds_proto::datagram::SocketId;
use rds_proto::mad::sa::{
    JoinState, MemberRecord, Method, NodeRecord, PathRecord, Record, SaMessage, ServiceRecord,
    SmState, Standing, Status,
};

use crate::subnet::ServiceAddr;
use crate::subnet::node::{Node, Port, UNICAST_LIDS, guid};

/// One record for each port.
pub fn node_records(node: &Node) -> impl Iterator<Item = NodeRecord> {
    let seconds = |age: Duration| age.as_secs().try_into().unwrap_or(u32::MAX);
    (1..)
        .zip(&node.ports)
        .map(move |(port_number, port)| NodeRecord {
            lid: port.lid,
            port_count: node.ports.len() as u8,
            node_guid: guid(node.addr()),
            port_guid: guid(port.addr),
            port_number,
            description: node.description.clone(),
            gid: port.addr,
            standing: Standing {
                priority: node.priority,
                state: node.state,
            },
            down_seconds: node.down_for.map(seconds),
        })
}

pub fn nodes(message: &SaMessage) -> Result<Vec<Node>, Status> {
    let records = message.records::<NodeRecord>()?;
    let node = |records: &[NodeRecord]| {
        let port = |record: &NodeRecord| Port {
            addr: record.gid,
            lid: Some(record.lid)
                .filter(|lid| UNICAST_LIDS.contains(lid))
                .unwrap_or(0),
        };
        let first = &records[0];
        (records.len() == first.port_count.into() && records.len() <= MAX_PORTS)
            .then(|| Node {
                ports: records.iter().map(port).collect(),
                priority: first.standing.priority,
                description: first.description.clone(),
                state: first.standing.state,
                down_for: first
                    .down_seconds
                    .map(|age| Duration::from_secs(age.into())),
            })
            .ok_or(Status::INVALID_REQUEST)
    };
    records
        .chunk_by(|_, next| next.port_number != 1)
        .map(node)
        .collect()
}

pub fn service_record(name: Name, at: Option<ServiceAddr>) -> ServiceRecord {
    let holder = at.map(|at| (at.addr, at.id));
    ServiceRecord { name, holder }
}

pub fn service(message: &SaMessage) -> Result<(Name, Option<ServiceAddr>), Status> {
    let ServiceRecord { name, holder } = message.record()?;
    Ok((name, holder.map(|(addr, id)| ServiceAddr { addr, id })))
}

pub fn encode_listing(listing: &Listing) -> SaMessage {
    let method = Method::GET_TABLE_RESPONSE;
    match listing {
        Listing::Nodes(nodes) => {
            let nodes: Vec<Node> = nodes.iter().map(listed_node).collect();
            SaMessage::table(method, nodes.iter().flat_map(node_records))
        }
        Listing::Paths(paths) => {
            let record = |(preference, path): (u8, &PathEntry)| PathRecord {
                destination: path.remote,
                source: path.local,
                destination_lid: path.remote_lid.unwrap_or(0),
                source_lid: path.local_lid.unwrap_or(0),
                preference,
            };
            SaMessage::table(method, (0..).zip(paths).map(record))
        }
        Listing::Services(services) => {
            let record = |service: &ServiceInfo| ServiceRecord {
                name: service.name,
                holder: Some((service.addr, service.id.to_bits())),
            };
            SaMessage::table(method, services.iter().map(record))
        }
        Listing::Groups(groups) => SaMessage::table(method, groups.iter().flat_map(member_records)),
    }
}

pub fn decode_listing(message: &SaMessage) -> Result<Listing, Status> {
    Ok(match message.attribute {
        NodeRecord::ATTRIBUTE => {
            Listing::Nodes(nodes(message)?.into_iter().map(Into::into).collect())
        }
        PathRecord::ATTRIBUTE => {
            let entry = |path: PathRecord| {
                let from = Port {
                    addr: path.source,
                    lid: path.source_lid,
                };
                path_entry(
                    from,
                    Port {
                        addr: path.destination,
                        lid: path.destination_lid,
                    },
                )
            };
            Listing::Paths(message.records()?.into_iter().map(entry).collect())
        }
        ServiceRecord::ATTRIBUTE => {
            let info = |ServiceRecord { name, holder }| {
                let (addr, id) = holder?;
                let id = SocketId::from_bits(id);
                Some(ServiceInfo { name, addr, id })
            };
            Listing::Services(message.records()?.into_iter().filter_map(info).collect())
        }
        MemberRecord::ATTRIBUTE => {
            let records = message.records::<MemberRecord>()?;
            let groups = records.chunk_by(|a, b| a.group.mgid() == b.group.mgid());
            Listing::Groups(groups.map(group_info).collect())
        }
        _ => return Err(Status::UNSUPPORTED),
    })
}

/// What a master knows of a path: its ends.
pub fn path_entry(from: Port, to: Port) -> PathEntry {
    PathEntry {
        local: from.addr,
        remote: to.addr,
        local_lid: Some(from.lid).filter(|&lid| lid != 0),
        remote_lid: Some(to.lid).filter(|&lid| lid != 0),
        mtu: 0,
        active: false,
        armed: false,
    }
}

/// A listing does not say for how long a node has been down.
fn listed_node(info: &NodeInfo) -> Node {
    Node {
        ports: info
            .ports
            .iter()
            .map(|port| Port {
                addr: port.addr,
                lid: port.lid,
            })
            .collect(),
        priority: info.priority,
        description: info.description.clone(),
        state: match info.role {
            NodeRole::Master => SmState::Master,
            NodeRole::Standby => SmState::Standby,
            _ => SmState::NotActive,
        },
        down_for: (!info.up).then_some(Duration::ZERO),
    }
}

fn member_records(info: &GroupInfo) -> impl Iterator<Item = MemberRecord> {
    let members = info
        .members
        .iter()
        .map(|&host| (host, JoinState::FullMember));
    let senders = info
        .senders
        .iter()
        .map(|&host| (host, JoinState::SendOnlyNonMember));
    members.chain(senders).map(|(host, state)| MemberRecord {
        mlid: info.mlid,
        ..MemberRecord::new(info.group, host, state)
    })
}

fn group_info(records: &[MemberRecord]) -> GroupInfo {
    let hosts = |state| -> Vec<IpAddr> {
        let records = records.iter().filter(|record| record.state == state);
        records.map(|record| record.host).collect()
    };
    GroupInfo {
        group: records[0].group,
        mlid: records[0].mlid,
        members: hosts(JoinState::FullMember),
        senders: hosts(JoinState::SendOnlyNonMember),
    }
}
