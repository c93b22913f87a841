//! What a daemon found when it tried another host.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Examination {
    /// As a peer rule names it.
    pub transport: String,
    pub outcome: Result<Contact, Obstacle>,
}

/// The host took the call, so keys, cluster and versions agree.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Contact {
    /// Zero if the transport does not measure it.
    pub round_trip_us: u64,
    /// The fingerprint of the cluster key that it proved.
    pub key: Option<u32>,
    pub packets: PacketSizes,
}

/// Whether large packets get through. Sizes are of IP packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PacketSizes {
    /// The peer is a kernel, or too far away to tell in time.
    Untested,
    /// The largest that the two hosts' routes allow passes both ways.
    Whole { mtu: u32 },
    /// The largest that passed each way. At least one is below `route_mtu`.
    Cut {
        route_mtu: u32,
        outward: u32,
        inward: u32,
    },
    /// A small message passed and a large one did not, on a carrier that cannot search for the size.
    Stalled { route_mtu: u32 },
}

/// Why no call got through.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Obstacle {
    /// The host is outside this one's allow-list, so nothing was sent.
    NotAllowed,
    /// The text is the system's.
    NoRoute(String),
    /// This host's kernel refused to send.
    BlockedHere,
    /// ICMP says that there is no such host.
    Unreachable,
    /// ICMP says that a firewall forbids it.
    Prohibited,
    /// ICMP, or a TCP reset, says that the port is closed.
    PortClosed,
    Silence,
    /// It takes TCP connections, and ends them without a word.
    HangsUp,
    WrongKey,
    NoKeyHere,
    NoKeyThere,
    OtherCluster,
    SessionVersion {
        ours: u8,
        oldest: u8,
        newest: u8,
    },
    TransportVersion {
        ours: u8,
        theirs: u8,
    },
    /// The address is an alternate one of this node's.
    AlternateOf(IpAddr),
    /// Anything else, in words.
    Other(String),
}
