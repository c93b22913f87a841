//! The records in a socket's three rings. Each has a 32-bit tag, then a body.

use std::net::{IpAddr, SocketAddr};

use crate::cluster::{Group, Mgid, Name};
use crate::codec::DecodeError;
use crate::datagram::{Fate, SocketId};
use crate::{field_enum, field_struct};

/// The tag of a record from client to daemon. `route` indexes the table of destinations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SendTag {
    /// The body is a payload.
    Datagram { route: u16 },
    /// The body is [`Terms`], then a payload.
    DatagramOnTerms { route: u16 },
    /// The body is a [`Subject`].
    Watch,
    /// The body is a [`Subject`].
    Unwatch,
    /// The body is a [`QuestionRecord`](super::question::QuestionRecord).
    Question,
}

impl SendTag {
    #[inline]
    pub const fn to_bits(self) -> u32 {
        match self {
            Self::Datagram { route } => (route as u32) << 16 | 1,
            Self::DatagramOnTerms { route } => (route as u32) << 16 | 2,
            Self::Watch => 3,
            Self::Unwatch => 4,
            Self::Question => 5,
        }
    }

    #[inline]
    pub const fn from_bits(bits: u32) -> Result<Self, DecodeError> {
        let route = (bits >> 16) as u16;
        match bits & 0xffff {
            1 => Ok(Self::Datagram { route }),
            2 => Ok(Self::DatagramOnTerms { route }),
            3 => Ok(Self::Watch),
            4 => Ok(Self::Unwatch),
            5 => Ok(Self::Question),
            _ => Err(DecodeError::Invalid {
                what: "record tag",
                value: bits as u64,
            }),
        }
    }
}

/// In the receive ring: the body is an [`Origin`], then whole datagrams, each with its prefix.
pub const RUN_TAG: u32 = 1;

/// In the receive ring: the body is an [`EventRecord`]. A client skips kinds that it does not know.
pub const EVENT_TAG: u32 = 2;

/// In the receive ring: like a run, with the group's MGID between the origin and the datagrams.
pub const GROUP_RUN_TAG: u32 = 5;

/// In the report ring: the body is a [`ReportRecord`].
pub const REPORT_TAG: u32 = 3;

field_struct! {
    /// The conditions on which a datagram is sent.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Terms {
        /// Nanoseconds on the monotonic clock, or `u64::MAX` for never.
        pub deadline: u64,
        /// The only socket that may take it, or `SocketId::NONE` for any.
        pub pin: SocketId,
    }
}

impl Terms {
    pub const NONE: Self = Self {
        deadline: u64::MAX,
        pin: SocketId::NONE,
    };
}

field_enum! {
    /// What a socket wants events about.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
    pub enum Subject as "watch subject" {
        /// Every peer, without probing any.
        AllPeers = 1,
        Peer { peer: IpAddr } = 2,
        /// A socket, and with it its host.
        Socket { addr: SocketAddr, id: SocketId } = 3,
    }
}

field_struct! {
    /// Who sent a run.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Origin {
        pub addr: SocketAddr,
        pub id: SocketId,
        /// Zero. It makes the record's overhead `DELIVERY_OVERHEAD`.
        pub reserved: u16,
        pub datagrams: u32,
    }
}

field_enum! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub enum EventRecord as "event" {
        PeerUp { peer: IpAddr } = 1,
        PeerDown { peer: IpAddr } = 2,
        PeerRestarted { peer: IpAddr } = 3,
        SocketClosed { addr: SocketAddr, id: SocketId } = 4,
        /// Events were left out here, for want of room.
        Missed = 5,
        NodeUp { node: IpAddr } = 6,
        NodeDown { node: IpAddr } = 7,
        GroupCreated { group: Group } = 8,
        GroupDeleted { group: Group } = 9,
        ServiceLost { name: Name } = 10,
        Gap { group: Mgid, from: IpAddr } = 11,
        GroupLost { group: Group } = 12,
    }
}

field_struct! {
    /// The fate of `count` datagrams in a row to one destination.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct ReportRecord {
        pub destination: SocketAddr,
        pub fate: Fate,
        pub first: u64,
        pub count: u64,
        /// If the destination is a group, the one member host that this is about.
        pub member: Option<IpAddr>,
    }
}
