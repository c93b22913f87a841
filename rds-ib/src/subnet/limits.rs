//! Every size, count and patience of the subnet manager and administrator.

use std::time::Duration;

use rds_proto::cluster::MAX_PORTS;
use rds_proto::mad::sa::{NodeRecord, Record};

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
pub(super) const MAX_ACCEPTED: usize = 2 * MAX_NODES;
pub(super) const MAX_ACCEPTED_FROM_HOST: usize = 4;
/// Messages that wait for one peer. With more it is hung up on, and registers anew.
pub(super) const MAX_BACKLOG: usize = 65_536;
/// Polls and their answers that wait for one peer. More are dropped.
pub(super) const MAX_URGENT: usize = 16;
/// The longest table that a master takes, and that a node takes from its master.
pub(super) const MAX_REQUEST_BYTES: usize = MAX_NODES * MAX_PORTS * NodeRecord::STRIDE;
pub(super) const MAX_REPLY_BYTES: usize = 64 << 20;

// Finding a master

/// Further seeds are ignored.
pub const MAX_SEEDS: usize = 1_024;
/// Masters and standbys that a node remembers across a restart.
pub(super) const MAX_REMEMBERED: usize = 6;
/// Other nodes that it knows of, in case it is cut off from all those.
pub(super) const MAX_ACQUAINTANCES: usize = 24;
/// Hosts that others have pointed to, and that are still to be dialled.
pub(super) const MAX_LEADS: usize = 16;
/// What a node without a master dials in a beat, and what a master does to find others.
pub(super) const SEARCH_DIALS: usize = 8;
pub(super) const SWEEP_DIALS: usize = 4;
/// Nodes whose paths are wanted, and how many are asked for in a beat.
pub(super) const MAX_WANTED_PATHS: usize = 256;
pub(super) const PATH_QUERIES: usize = 4;
/// Between log lines about refused hosts.
pub(super) const WARNING_INTERVAL: Duration = Duration::from_secs(10);
/// Log lines about masters, and about nodes that are down: a burst, then one for each such interval.
pub(super) const LOG_BURST: u32 = 20;

/// Every patience, as a number of beats. A node polls its master once a beat.
#[derive(Clone, Copy, Debug)]
pub(super) struct Timing {
    pub beat: Duration,
}

impl Timing {
    pub fn new(down_after: Duration) -> Self {
        let beat = (down_after / 6).max(Duration::from_millis(1));
        Self { beat }
    }

    pub fn beats(self, count: usize) -> Duration {
        self.beat * count as u32
    }

    /// The silence that ends a channel, and after which a node is down.
    pub fn down_after(self) -> Duration {
        self.beats(6)
    }

    /// How long a new master waits for the nodes that it expects.
    pub fn grace(self) -> Duration {
        self.beats(5)
    }

    /// How long a node that is no standby looks for a master before it becomes one.
    pub fn search(self) -> Duration {
        self.beats(MAX_STANDBYS + 2)
    }
}
