//! A node as the cluster knows it, and the numbers that derive from its addresses.

use std::cmp::Reverse;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

use rds_proto::cluster::{NodeInfo, NodeRole, PortInfo};
use rds_proto::codec::Field;
use rds_proto::mad::sa::{SmInfoRecord, SmState, Standing};

pub const UNICAST_LIDS: RangeInclusive<u16> = 0x0001..=0xBFFF;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Port {
    pub addr: IpAddr,
    /// 0 until a master has given one.
    pub lid: u16,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node {
    /// Never empty. The first is the node's identity.
    pub ports: Vec<Port>,
    pub priority: u8,
    pub description: String,
    /// `NotActive` for all but the master and its standbys.
    pub state: SmState,
    /// None while it is up.
    pub down_for: Option<Duration>,
}

impl Node {
    /// A node of which only the addresses are known.
    pub fn at(addrs: &[IpAddr]) -> Self {
        Self {
            ports: addrs.iter().map(|&addr| Port { addr, lid: 0 }).collect(),
            priority: 0,
            description: String::new(),
            state: SmState::NotActive,
            down_for: None,
        }
    }

    pub fn addr(&self) -> IpAddr {
        self.ports[0].addr
    }

    pub fn is_up(&self) -> bool {
        self.down_for.is_none()
    }

    pub fn has_port(&self, addr: IpAddr) -> bool {
        self.ports.iter().any(|port| port.addr == addr)
    }

    pub fn rank(&self) -> Rank {
        Rank::new(self.priority, self.addr())
    }

    pub fn sm_info(&self, state: SmState) -> SmInfoRecord {
        let priority = self.priority;
        SmInfoRecord {
            lid: self.ports[0].lid,
            guid: guid(self.addr()),
            standing: Standing { priority, state },
            standbys: Vec::new(),
            others: Vec::new(),
        }
    }

    /// The same record, `span` later.
    pub fn aged(&self, span: Duration) -> Self {
        Self {
            down_for: self.down_for.map(|age| age + span),
            ..self.clone()
        }
    }
}

impl From<Node> for NodeInfo {
    fn from(node: Node) -> Self {
        let port = |&Port { addr, lid }| PortInfo {
            addr,
            guid: guid(addr),
            gid: addr.to_bytes::<16>().into(),
            lid,
        };
        Self {
            addr: node.addr(),
            up: node.is_up(),
            role: match node.state {
                SmState::Master => NodeRole::Master,
                SmState::Standby => NodeRole::Standby,
                SmState::NotActive | SmState::Discovering => NodeRole::Member,
            },
            priority: node.priority,
            ports: node.ports.iter().map(port).collect(),
            description: node.description,
        }
    }
}

/// The greater is the better master: by priority, then by the lower GUID.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank(u8, Reverse<(u64, IpAddr)>);

impl Rank {
    pub fn new(priority: u8, addr: IpAddr) -> Self {
        Self(priority, Reverse((guid(addr), addr)))
    }
}

/// A port's GUID. Within IPv4 it is unique, and rises with the address.
pub fn guid(addr: IpAddr) -> u64 {
    const LOCALLY_ADMINISTERED: u64 = 0x02 << 56;
    match addr {
        IpAddr::V4(addr) => LOCALLY_ADMINISTERED | u64::from(addr.to_bits()),
        IpAddr::V6(addr) => {
            let (prefix, interface) = ((addr.to_bits() >> 64) as u64, addr.to_bits() as u64);
            prefix
                .wrapping_mul(0x9e37_79b9_7f4a_7c15)
                .wrapping_add(interface)
        }
    }
}

/// Every number of `range`, from the one that `key` picks. So what has the same key tends to get
/// the same number from any master, even from one that remembers nothing.
pub fn choices(range: &RangeInclusive<u16>, key: u128) -> impl Iterator<Item = u16> + use<> {
    let offset = key.checked_rem(range.len() as u128).unwrap_or(0) as u16;
    let first = range.start() + offset;
    (first..=*range.end()).chain(*range.start()..first)
}
