//! What subnet managers say to each other, and its form as MADs.

mod decode;
mod encode;
mod tables;

use std::net::IpAddr;

use rds_proto::cluster::{Listing, Mgid, Name, Query};
use rds_proto::mad::sa::{ClassPortInfo, MemberRecord, SmInfoRecord};

pub use self::tables::path_entry;
use super::node::Node;
use super::{Notice, ServiceAddr};

/// The attribute modifiers. The first two are InfiniBand's.
mod modifier {
    pub const PLAIN: u32 = 0;
    pub const HANDOVER: u32 = 1;
    pub const ACKNOWLEDGE: u32 = 2;
    pub const HELD: u32 = 0x10;
    pub const RENEWAL: u32 = 0x11;
    pub const FOLLOW: u32 = 0x12;
    pub const COMPLETE: u32 = 0x13;
    pub const FORGET: u32 = 0x14;
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Message {
    /// Who is your master? Whoever opened a channel asks once a beat.
    Poll(SmInfoRecord),
    /// I am.
    Mastery(SmInfoRecord),
    /// I am not.
    Redirect(ClassPortInfo),
    /// Be master in my place. These are my nodes.
    Handover(Vec<Node>),
    TookOver(SmInfoRecord),
    Request(Request),
    Reply(Reply),
}

/// Something that a node can have registered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Topic {
    Name(Name),
    Membership(Mgid),
    FollowedName(Name),
    FollowedGroup(Mgid),
    Notices,
}

/// Something whose followers are told when it changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    Service(Name),
    Member(Mgid, IpAddr),
    Node(IpAddr),
    Group(Mgid),
}

impl Subject {
    /// What its followers have registered.
    pub fn topic(self) -> Topic {
        match self {
            Self::Service(name) => Topic::FollowedName(name),
            Self::Member(mgid, _) => Topic::FollowedGroup(mgid),
            Self::Node(_) | Self::Group(_) => Topic::Notices,
        }
    }
}

/// A node's right to a name or a membership, the strongest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Title {
    /// A master has confirmed it to this process, so no follower need be waited for.
    Renewal,
    /// It was the node's before.
    Held,
    Fresh,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Wish {
    Name(Name, ServiceAddr, Title),
    Membership(MemberRecord, Title),
    FollowedName(Name),
    /// The sender's own record, and the members that it knows of.
    FollowedGroup(MemberRecord, Vec<MemberRecord>),
    Notices,
}

impl Wish {
    pub fn topic(&self) -> Topic {
        match self {
            Self::Name(name, ..) => Topic::Name(*name),
            Self::Membership(record, _) => Topic::Membership(record.group.mgid()),
            Self::FollowedName(name) => Topic::FollowedName(*name),
            Self::FollowedGroup(record, _) => Topic::FollowedGroup(record.group.mgid()),
            Self::Notices => Topic::Notices,
        }
    }

    pub fn title(&self) -> Option<Title> {
        match self {
            Self::Name(.., title) | Self::Membership(_, title) => Some(*title),
            _ => None,
        }
    }
}

/// From a node to its master. Each number is a transaction, which the reply repeats.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Request {
    /// Starts a registration, and asks for the LIDs that the node had.
    Attach(Node),
    /// Ends it: whatever the node has not wished for since `Attach` is stale.
    Complete,
    Wish(u64, Wish),
    Withdraw(Topic),
    Acknowledge(u64, Subject),
    Query(u64, Query),
}

/// From a master to a node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reply {
    /// Answers `Complete`, with the node's LIDs.
    Served(Node),
    Registered(u64, Name, ServiceAddr),
    /// Another holds the name, or else the master is at a limit.
    NameRefused(u64, Name, Option<ServiceAddr>),
    Joined(u64, MemberRecord),
    JoinRefused(u64, MemberRecord),
    Resolved(u64, Name, Option<ServiceAddr>),
    /// The follower's own record, and the members.
    Roster(u64, MemberRecord, Vec<MemberRecord>),
    /// The nodes that are up, and the groups that exist.
    View(u64, Vec<Notice>),
    Answer(u64, Listing),

    // Each report gives its subject's state as it is now. A number other than 0 asks for `Acknowledge`.
    Service(u64, Name, Option<ServiceAddr>),
    Member(u64, MemberRecord),
    Notice(Notice),

    // For standbys: the node table, and its changes.
    Table(Vec<Node>),
    Node(Node),
    Forgotten(IpAddr),
}
