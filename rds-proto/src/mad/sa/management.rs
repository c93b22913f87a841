//! The records by which managers find each other, and those of subscriptions.

use std::net::IpAddr;

use super::directory::group;
use super::{P_KEY, Record, get, invalid, set};
use crate::cluster::Group;
use crate::codec::{DecodeError, Field, Reader, Writer};

/// What a node's subnet manager is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SmState {
    NotActive = 0,
    Discovering = 1,
    Standby = 2,
    Master = 3,
}

/// SMInfo's byte of priority and state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Standing {
    /// From 0 to 15.
    pub priority: u8,
    pub state: SmState,
}

impl Field for Standing {
    const BYTES: usize = 1;

    fn put(&self, writer: &mut Writer<'_>) {
        writer.put(&(self.priority << 4 | self.state as u8));
    }

    fn get(reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
        let byte: u8 = reader.get()?;
        let state = match byte & 0x0f {
            0 => SmState::NotActive,
            1 => SmState::Discovering,
            2 => SmState::Standby,
            3 => SmState::Master,
            other => return Err(invalid("SM state", other)),
        };
        let priority = byte >> 4;
        Ok(Self { priority, state })
    }
}

/// A subnet manager's SMInfo.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SmInfoRecord {
    pub lid: u16,
    pub guid: u64,
    pub standing: Standing,
    /// A master's standbys, the best first. The two lists follow the standard record.
    pub standbys: Vec<IpAddr>,
    /// From a master, some other nodes of its cluster. In a poll, some of the sender's seeds.
    pub others: Vec<IpAddr>,
}

impl SmInfoRecord {
    /// What the two lists hold together. The rest is left out.
    pub const MAX_GIDS: usize = 10;
}

impl Record for SmInfoRecord {
    const ATTRIBUTE: u16 = 0x18;
    const STRIDE: usize = 200;

    fn emit(&self, bytes: &mut [u8]) {
        set(bytes, 0, self.lid);
        set(bytes, 4, self.guid);
        set(bytes, 24, self.standing);
        let standbys = self.standbys.len().min(Self::MAX_GIDS);
        let others = self.others.len().min(Self::MAX_GIDS - standbys);
        set(bytes, 32, [standbys as u8, others as u8]);
        let gids = self.standbys.iter().chain(&self.others);
        for (slot, gid) in bytes[40..].chunks_exact_mut(IpAddr::BYTES).zip(gids) {
            set(slot, 0, *gid);
        }
    }

    fn parse(bytes: &[u8]) -> Result<Self, DecodeError> {
        let [standbys, others] = get(bytes, 32)?;
        let gids = bytes.get(40..bytes.len().min(Self::STRIDE));
        let mut gids = Reader::new(gids.unwrap_or_default());
        Ok(Self {
            lid: get(bytes, 0)?,
            guid: get(bytes, 4)?,
            standing: get(bytes, 24)?,
            standbys: (0..standbys)
                .map(|_| gids.get())
                .collect::<Result<_, _>>()?,
            others: (0..others).map(|_| gids.get()).collect::<Result<_, _>>()?,
        })
    }
}

/// Where to ask instead.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ClassPortInfo {
    /// None, a GID of zero, if the sender knows of no master.
    pub redirect: Option<IpAddr>,
    /// The sender's own. It follows the standard record.
    pub standing: Standing,
}

impl Record for ClassPortInfo {
    const ATTRIBUTE: u16 = 0x01;
    const STRIDE: usize = 80;

    fn emit(&self, bytes: &mut [u8]) {
        // Base version and class version.
        set(bytes, 0, [1, 2]);
        if let Some(gid) = self.redirect {
            set(bytes, 8, gid);
            set(bytes, 30, P_KEY);
            // The general services' queue pair and Q_Key.
            set(bytes, 32, 1_u32);
            set(bytes, 36, 0x8001_0000_u32);
        }
        set(bytes, 72, self.standing);
    }

    fn parse(bytes: &[u8]) -> Result<Self, DecodeError> {
        Ok(Self {
            redirect: Some(get::<IpAddr>(bytes, 8)?).filter(|gid| !gid.is_unspecified()),
            standing: get(bytes, 72)?,
        })
    }
}

/// A subscription to every generic trap, or its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InformInfo {
    pub subscribe: bool,
}

impl Record for InformInfo {
    const ATTRIBUTE: u16 = 0x03;
    const STRIDE: usize = 40;

    fn emit(&self, bytes: &mut [u8]) {
        // All ones are wildcards: for the issuer's LID, the type, the trap and the producer.
        set(bytes, 16, u16::MAX);
        set(bytes, 22, [1, self.subscribe.into()]);
        set(bytes, 24, [0xff; 4]);
        set(bytes, 33, [0xff; 3]);
    }

    fn parse(bytes: &[u8]) -> Result<Self, DecodeError> {
        let subscribe = get(bytes, 23)?;
        Ok(Self { subscribe })
    }
}

/// A change in the cluster: InfiniBand's traps 64 to 67.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trap {
    NodeUp(IpAddr),
    NodeDown(IpAddr),
    GroupCreated(Group),
    GroupDeleted(Group),
}

/// A trap, and the master that tells of it. A group's name follows the standard record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NoticeRecord {
    pub trap: Trap,
    pub issuer_lid: u16,
    pub issuer: IpAddr,
}

impl Record for NoticeRecord {
    const ATTRIBUTE: u16 = 0x02;
    const STRIDE: usize = 144;

    fn emit(&self, bytes: &mut [u8]) {
        let (number, gid, name) = match self.trap {
            Trap::NodeUp(node) => (64_u16, node, None),
            Trap::NodeDown(node) => (65, node, None),
            Trap::GroupCreated(group) => (66, group.mgid().addr().ip(), group.name()),
            Trap::GroupDeleted(group) => (67, group.mgid().addr().ip(), group.name()),
        };
        // Generic, of the subnet management type, from a class manager.
        set(bytes, 0, [0x83, 0, 0, 4]);
        set(bytes, 4, number);
        set(bytes, 6, self.issuer_lid);
        set(bytes, 16, gid);
        set(bytes, 64, self.issuer);
        set(bytes, 80, name);
    }

    fn parse(bytes: &[u8]) -> Result<Self, DecodeError> {
        let trap = match get::<u16>(bytes, 4)? {
            64 => Trap::NodeUp(get(bytes, 16)?),
            65 => Trap::NodeDown(get(bytes, 16)?),
            66 => Trap::GroupCreated(group(get(bytes, 16)?, get(bytes, 80)?)),
            67 => Trap::GroupDeleted(group(get(bytes, 16)?, get(bytes, 80)?)),
            other => return Err(invalid("trap number", other)),
        };
        Ok(Self {
            trap,
            issuer_lid: get(bytes, 6)?,
            issuer: get(bytes, 64)?,
        })
    }
}
