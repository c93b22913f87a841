//! The records of nodes, paths, services and group members.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use super::{P_KEY, Record, Standing, get, invalid, set};
use crate::cluster::{Group, Mgid, Name};
use crate::codec::DecodeError;

/// The selector "exactly", for an MTU, a rate or a lifetime.
const EXACTLY: u8 = 2 << 6;
/// The three are nominal, since IP routes decide: 1,024 bytes, 10 Gb/s and about a second.
const MTU: u8 = EXACTLY | 3;
const RATE: u8 = EXACTLY | 3;
const LIFETIME: u8 = EXACTLY | 18;
const HOP_LIMIT: u8 = 64;

/// One port of a node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeRecord {
    pub lid: u16,
    pub port_count: u8,
    pub node_guid: u64,
    pub port_guid: u64,
    /// From 1.
    pub port_number: u8,
    /// Cut at 63 bytes.
    pub description: String,
    /// This field and the next two follow the standard record.
    pub gid: IpAddr,
    pub standing: Standing,
    /// None for a node that is up.
    pub down_seconds: Option<u32>,
}

impl NodeRecord {
    pub const MASK_LID: u64 = 1 << 0;
    pub const MASK_PORT_GUID: u64 = 1 << 8;
    pub const MAX_DESCRIPTION_BYTES: usize = 63;
}

impl Record for NodeRecord {
    const ATTRIBUTE: u16 = 0x11;
    const STRIDE: usize = 136;

    fn emit(&self, bytes: &mut [u8]) {
        set(bytes, 0, self.lid);
        // Base version, class version, and the type of a channel adapter.
        set(bytes, 4, [1, 1, 1, self.port_count]);
        set(bytes, 8, self.node_guid);
        set(bytes, 16, self.node_guid);
        set(bytes, 24, self.port_guid);
        // It has room for one partition.
        set(bytes, 32, 1_u16);
        set(bytes, 40, self.port_number);
        let length = self
            .description
            .floor_char_boundary(Self::MAX_DESCRIPTION_BYTES);
        bytes[44..][..length].copy_from_slice(&self.description.as_bytes()[..length]);
        set(bytes, 112, self.gid);
        set(bytes, 128, self.standing);
        set(bytes, 129, self.down_seconds.is_some());
        set(bytes, 132, self.down_seconds.unwrap_or(0));
    }

    fn parse(bytes: &[u8]) -> Result<Self, DecodeError> {
        let description: [u8; 64] = get(bytes, 44)?;
        let text = description.split(|&byte| byte == 0).next();
        // Mending makes it longer, and what is passed on must be what is kept.
        let mut description = String::from_utf8_lossy(text.unwrap_or_default()).into_owned();
        description.truncate(description.floor_char_boundary(Self::MAX_DESCRIPTION_BYTES));
        Ok(Self {
            lid: get(bytes, 0)?,
            port_count: get(bytes, 7)?,
            node_guid: get(bytes, 16)?,
            port_guid: get(bytes, 24)?,
            port_number: get(bytes, 40)?,
            description,
            gid: get(bytes, 112)?,
            standing: get(bytes, 128)?,
            down_seconds: get::<bool>(bytes, 129)?.then_some(get(bytes, 132)?),
        })
    }
}

/// A way from one port to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PathRecord {
    pub destination: IpAddr,
    pub source: IpAddr,
    pub destination_lid: u16,
    pub source_lid: u16,
    /// 0 for the primary.
    pub preference: u8,
}

impl PathRecord {
    pub const MASK_GIDS: u64 = 1 << 2 | 1 << 3;
}

impl Record for PathRecord {
    const ATTRIBUTE: u16 = 0x35;
    const STRIDE: usize = 64;

    fn emit(&self, bytes: &mut [u8]) {
        const REVERSIBLE: u8 = 0x80;
        set(bytes, 8, self.destination);
        set(bytes, 24, self.source);
        set(bytes, 40, self.destination_lid);
        set(bytes, 42, self.source_lid);
        set(bytes, 47, HOP_LIMIT);
        set(bytes, 49, REVERSIBLE);
        set(bytes, 50, P_KEY);
        set(bytes, 54, [MTU, RATE, LIFETIME, self.preference]);
    }

    fn parse(bytes: &[u8]) -> Result<Self, DecodeError> {
        Ok(Self {
            destination: get(bytes, 8)?,
            source: get(bytes, 24)?,
            destination_lid: get(bytes, 40)?,
            source_lid: get(bytes, 42)?,
            preference: get(bytes, 57)?,
        })
    }
}

/// A name, and who has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ServiceRecord {
    pub name: Name,
    /// The holder's address and service ID. The port is the first word of 16-bit service data.
    /// A lease of zero stands for none, and any other for ever.
    pub holder: Option<(SocketAddr, u64)>,
}

impl ServiceRecord {
    pub const MASK_NAME: u64 = 1 << 6;
    /// ID, GID, P_Key, lease, name and port.
    pub const MASK_WHOLE: u64 = 0b1_0111 | Self::MASK_NAME | 1 << 23;
}

impl Record for ServiceRecord {
    const ATTRIBUTE: u16 = 0x31;
    const STRIDE: usize = 176;

    fn emit(&self, bytes: &mut [u8]) {
        set(bytes, 24, P_KEY);
        set(bytes, 48, self.name);
        if let Some((addr, id)) = self.holder {
            set(bytes, 0, id);
            set(bytes, 8, addr.ip());
            set(bytes, 28, u32::MAX);
            set(bytes, 128, addr.port());
        }
    }

    fn parse(bytes: &[u8]) -> Result<Self, DecodeError> {
        let addr = SocketAddr::new(get(bytes, 8)?, get(bytes, 128)?);
        Ok(Self {
            name: get(bytes, 48)?,
            holder: (get::<u32>(bytes, 28)? != 0).then_some((addr, get(bytes, 0)?)),
        })
    }
}

/// What a host is to a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JoinState {
    None = 0,
    FullMember = 1,
    SendOnlyNonMember = 4,
}

/// A host's part in a group: an MCMemberRecord.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemberRecord {
    /// Its name follows the standard record.
    pub group: Group,
    pub host: IpAddr,
    /// 0 for none.
    pub mlid: u16,
    pub state: JoinState,
    /// Whether another host speaks for this one.
    pub proxy: bool,
    /// In the reserved bytes.
    pub port: u16,
    /// This flag and the next are in the padding.
    pub down: bool,
    /// Whether the join waits for the receiver's acknowledgement.
    pub fresh: bool,
}

impl MemberRecord {
    pub const MASK_MLID: u64 = 1 << 3;
    /// MGID, port GID and join state.
    pub const MASK_JOIN: u64 = 0x1_0003;
    /// Those, and Q_Key, traffic class, P_Key, SL and flow label.
    pub const MASK_CREATE: u64 = 0x1_30c7;
    const Q_KEY: u32 = 0x5244_5300;

    pub fn new(group: Group, host: IpAddr, state: JoinState) -> Self {
        Self {
            group,
            host,
            mlid: 0,
            state,
            proxy: false,
            port: 0,
            down: false,
            fresh: false,
        }
    }
}

impl Record for MemberRecord {
    const ATTRIBUTE: u16 = 0x38;
    const STRIDE: usize = 120;

    fn emit(&self, bytes: &mut [u8]) {
        let mgid = self.group.mgid();
        let scope = Ipv6Addr::from(mgid).octets()[1] & 0x0f;
        set(bytes, 0, mgid);
        set(bytes, 16, self.host);
        set(bytes, 32, Self::Q_KEY);
        set(bytes, 36, self.mlid);
        set(bytes, 38, MTU);
        set(bytes, 40, P_KEY);
        set(bytes, 42, [RATE, LIFETIME]);
        set(bytes, 47, HOP_LIMIT);
        set(bytes, 48, scope << 4 | self.state as u8);
        set(bytes, 49, u8::from(self.proxy) << 7);
        set(bytes, 50, self.port);
        set(bytes, 52, self.down);
        set(bytes, 53, self.fresh);
        set(bytes, 56, self.group.name());
    }

    fn parse(bytes: &[u8]) -> Result<Self, DecodeError> {
        Ok(Self {
            group: group(get(bytes, 0)?, get(bytes, 56)?),
            host: get(bytes, 16)?,
            mlid: get(bytes, 36)?,
            state: match get::<u8>(bytes, 48)? & 0x0f {
                0 => JoinState::None,
                1 => JoinState::FullMember,
                4 => JoinState::SendOnlyNonMember,
                other => return Err(invalid("join state", other)),
            },
            proxy: get::<u8>(bytes, 49)? & 0x80 != 0,
            port: get(bytes, 50)?,
            down: get(bytes, 52)?,
            fresh: get(bytes, 53)?,
        })
    }
}

/// A name that does not give the MGID is dropped.
pub(super) fn group(mgid: Mgid, name: Option<Name>) -> Group {
    let named = name.map(Group::from).filter(|group| group.mgid() == mgid);
    named.unwrap_or(mgid.into())
}
