//! Every size and count of the subnet manager and administrator.

use std::time::Duration;

use crate::cluster::MAX_PORTS;
use crate::mad::sa::{NodeRecord, Record};

// What one node may ask for

/// Names that it holds.
pub const MAX_NODE_SERVICES: usize = 1_024;
/// Groups that it is a member of.
pub const MAX_NODE_GROUPS: usize = 16_384;
/// Names that it follows.
pub const MAX_FOLLOWED_SERVICES: usize = 4_096;
/// Groups that it sends to.
pub const MAX_FOLLOWED_GROUPS: usize = 1_024;
/// Queries that await their answer.
pub const MAX_QUERIES: usize = 256;

// The directory

/// Nodes, up or down. A newcomer displaces the one that has been out of touch for longest.
pub const MAX_NODES: usize = 4_096;
/// Names and memberships in all, beyond which only those that were held before are taken.
pub const MAX_SERVICES: usize = 65_536;
pub const MAX_MEMBERSHIPS: usize = 262_144;
pub const MAX_STANDBYS: usize = 3;
/// How long a down node stays a member of its groups, and how long it stays listed.
pub const MEMBERSHIP_LIFE: Duration = Duration::from_secs(600);
pub const DOWN_NODE_LIFE: Duration = Duration::from_secs(24 * 3_600);

// Channels

/// Channels that other hosts have opened: in all, and from one host.
pub const MAX_ACCEPTED: usize = 2 * MAX_NODES;
pub const MAX_ACCEPTED_FROM_HOST: usize = 4;
/// Messages that wait for one peer. With more it is hung up on, and registers anew.
pub const MAX_BACKLOG: usize = 65_536;
/// Polls and their answers that wait for one peer. More are dropped.
pub const MAX_URGENT: usize = 16;
/// The longest table that a master takes, and that a node takes from its master.
pub const MAX_REQUEST_BYTES: usize = MAX_NODES * MAX_PORTS * NodeRecord::STRIDE;
pub const MAX_REPLY_BYTES: usize = 64 << 20;

// Finding a master

/// Further seeds are ignored.
pub const MAX_SEEDS: usize = 1_024;
/// Masters and standbys that a node remembers across a restart.
pub const MAX_REMEMBERED: usize = 6;
/// Other nodes that it knows of, in case it is cut off from all those.
pub const MAX_ACQUAINTANCES: usize = 24;
/// Hosts that others have pointed to, and that are still to be dialled.
pub const MAX_LEADS: usize = 16;
/// What a node without a master dials in a beat, and what a master does to find others.
pub const SEARCH_DIALS: usize = 8;
pub const SWEEP_DIALS: usize = 4;
/// Nodes whose paths are wanted, and how many are asked for in a beat.
pub const MAX_WANTED_PATHS: usize = 256;
pub const PATH_QUERIES: usize = 4;
/// Between log lines about refused hosts.
pub const WARNING_INTERVAL: Duration = Duration::from_secs(10);
/// Log lines about masters, and about nodes that are down: a burst, then one for each such interval.
pub const LOG_BURST: u32 = 20;
