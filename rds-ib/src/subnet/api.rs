//! What the subnet is given, and what it tells.

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::time::Duration;

use rds_proto::cluster::{ClusterId, Listing, Mgid, Name};
pub use rds_proto::mad::sa::Trap as Notice;

/// What a node is, and how it takes part.
#[derive(Clone, Debug)]
pub struct SubnetConfig {
    /// The node's addresses, its identity first. There must be one.
    pub ports: Vec<IpAddr>,
    pub cluster: ClusterId,
    /// From 0 to 15. The highest becomes master.
    pub priority: u8,
    /// The host's name, for people. It is cut at 63 bytes.
    pub description: String,
    /// Whether seeds are coming. If not, and with no contacts in its memory, the node is master at once.
    pub joins: bool,
    /// The silence after which a node or a master is down. All timings derive from it.
    pub down_after: Duration,
    pub seed: u64,
    /// What this node gives to groups when it is master.
    pub mlids: RangeInclusive<u16>,
}

impl SubnetConfig {
    pub fn new(ports: Vec<IpAddr>, seed: u64) -> Self {
        Self {
            ports,
            cluster: ClusterId::default(),
            priority: 0,
            description: String::new(),
            joins: false,
            down_after: Duration::from_millis(1_500),
            seed,
            mlids: 0xC000..=0xFFFE,
        }
    }
}

/// Where a service is. The subnet only passes it on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ServiceAddr {
    pub addr: SocketAddr,
    pub id: u64,
}

/// A member of a group. Its own daemon chose `port`, and the subnet only passes it on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Member {
    pub host: IpAddr,
    pub port: u16,
}

/// One call of [`Subnet::query`](super::Subnet::query).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct QueryId(pub(super) u64);

/// Something that the node should know.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SubnetEvent {
    /// [`Subnet::memory`](super::Subnet::memory) should be stored.
    MemoryChanged,
    /// Every live follower knows of the name. Also told when a held one is confirmed.
    ServiceRegistered(Name),
    /// Another has the name: at registration, or later, at a merge. The subnet has dropped ours.
    ServiceLost {
        name: Name,
        holder: ServiceAddr,
    },
    /// The master is at a limit. The subnet has dropped the name.
    ServiceRefused(Name),
    /// Where a followed name is: told at first, and at every change.
    ServiceResolved {
        name: Name,
        at: Option<ServiceAddr>,
    },
    /// Every live host that follows the group has acknowledged the member.
    Joined(Mgid),
    /// No MLID is free, or the master is at another limit. The subnet has dropped the membership.
    JoinRefused(Mgid),
    /// Also told when a known host's port changes.
    MemberAdded {
        mgid: Mgid,
        member: Member,
        /// Its join waits for our acknowledgement, so it can have missed nothing of ours.
        fresh: bool,
    },
    /// It left, its node registered without it, or its node has been down or unheard of for ten
    /// minutes. A change of master removes nobody.
    MemberRemoved {
        mgid: Mgid,
        host: IpAddr,
    },
    /// The master holds this member of a followed group to be down.
    MemberDown {
        host: IpAddr,
    },
    /// A member that was told to be down, or was in a recovered roster, is up.
    MemberUp {
        host: IpAddr,
    },
    /// The roster is complete as of now: after `follow_group`, and after each new registration.
    GroupResolved(Mgid),
    /// Changes from now on are told as notices.
    Subscribed,
    /// Across a change of master the node compares views, so none is false, doubled or missing.
    Notice(Notice),
    Answer(QueryId, Listing),
}
