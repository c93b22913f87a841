//! The subnet manager and administrator: the cluster's directory of nodes, paths, services and
//! groups. `docs/subnet-manager.md` describes the protocol.
//!
//! Every node runs a [`Subnet`], over any [`Hca`]. Its agent holds what the node wants, and registers
//! that with the master. In the one node that the election has made master, a directory answers.

mod agent;
mod api;
mod channels;
mod contacts;
mod directory;
mod election;
mod greeting;
mod links;
mod memory;
pub(crate) mod node;
mod replica;
mod timing;
mod turn;
pub(crate) mod wire;

use std::net::IpAddr;
use std::ops::RangeInclusive;

use rds_proto::cluster::{ClusterId, Group, MAX_PORTS, Mgid, Name, Query};
pub use rds_proto::limits::subnet as limits;
use rds_proto::mad::sa::NodeRecord;

use self::agent::Agent;
pub use self::api::{Member, Notice, QueryId, ServiceAddr, SubnetConfig, SubnetEvent};
use self::contacts::Contacts;
use self::election::{Role, Search};
use self::greeting::Greeting;
use self::limits::{LOG_BURST, WARNING_INTERVAL};
use self::links::Links;
pub use self::memory::Memory;
use self::node::Node;
use self::replica::Replica;
use self::timing::Timing;
use self::wire::Topic;
use crate::{Hca, LogLimit, ServiceId, Time};

/// What every node's subnet manager listens on.
pub const SERVICE: ServiceId = ServiceId(0x0200_5244_5300_534d);

#[derive(Debug, Default)]
struct Counters {
    takeovers: u64,
    handovers: u64,
    attachments: u64,
    dials: u64,
    dismissals: u64,
    mads_received: u64,
    protocol_errors: u64,
    other_cluster: u64,
    other_version: u64,
}

/// One node's part in the cluster. It does no I/O and reads no clock.
///
/// The calls that register, join, follow and subscribe state what the node wants. Each is idempotent
/// and lasts until undone: the subnet keeps trying, and tells it again to each new master. The caller
/// keeps to [`limits`], and makes these calls for all that it has recovered before the first
/// [`turn`](Self::turn), since whatever else the master has of this node is then dropped.
#[derive(Debug)]
pub struct Subnet {
    cluster: ClusterId,
    greeting: Greeting,
    timing: Timing,
    mlids: RangeInclusive<u16>,
    random: fastrand::Rng,
    role: Role,
    agent: Agent,
    replica: Replica,
    contacts: Contacts,
    links: Links,
    masterless_since: Option<Time>,
    told_memory: Option<Memory>,
    /// None while the node is alone.
    beat_at: Option<Time>,
    due_at: Option<Time>,
    stranger_log: LogLimit,
    master_log: LogLimit,
    is_stopped: bool,
    counters: Counters,
}

impl Subnet {
    /// # Panics
    /// If `config` has no port, or more than [`MAX_PORTS`].
    pub fn new(
        config: SubnetConfig,
        memory: Option<Memory>,
        now: Time,
        hca: &mut impl Hca,
    ) -> Self {
        assert!((1..=MAX_PORTS).contains(&config.ports.len()));
        hca.listen(SERVICE);
        let length = config
            .description
            .floor_char_boundary(NodeRecord::MAX_DESCRIPTION_BYTES);
        let mut node = Node {
            priority: config.priority.min(15),
            description: config.description[..length].into(),
            ..Node::at(&config.ports)
        };
        let remembered = memory.map(|memory| memory.restore(config.cluster, &mut node));
        let remembered = remembered.unwrap_or_default();
        let timing = Timing::new(config.down_after);
        let takeover_at = match remembered.is_empty() {
            true => (!config.joins).then_some(now),
            false => Some(now + timing.search()),
        };
        Self {
            cluster: config.cluster,
            greeting: Greeting::new(config.cluster),
            timing,
            mlids: config.mlids,
            random: fastrand::Rng::with_seed(config.seed),
            role: Role::Seeking(Search {
                since: now,
                takeover_at,
                former: None,
            }),
            agent: Agent::new(node),
            replica: Replica::default(),
            contacts: Contacts::new(config.ports, remembered),
            links: Links::default(),
            masterless_since: Some(now),
            told_memory: memory,
            beat_at: None,
            due_at: Some(Time::ZERO),
            stranger_log: LogLimit::new(1, WARNING_INTERVAL),
            master_log: LogLimit::new(LOG_BURST, WARNING_INTERVAL),
            is_stopped: false,
            counters: Counters::default(),
        }
    }

    /// The addresses of the hosts to join, as now known. They may include this node's own.
    pub fn set_seeds(&mut self, now: Time, seeds: &[IpAddr]) {
        self.wake_at(now);
        self.contacts.set_seeds(seeds);
        if let Role::Seeking(
            search @ Search {
                takeover_at: None, ..
            },
        ) = &mut self.role
        {
            self.beat_at = None;
            if self.contacts.is_seed() {
                // Sooner than the nodes that wait for this one, but not before other seeds can answer.
                let beats = self.contacts.main().next().map_or(0, |_| 2);
                (search.since, search.takeover_at) = (now, Some(now + self.timing.beats(beats)));
            }
        }
    }

    pub fn next_event(&mut self) -> Option<SubnetEvent> {
        self.agent.events.pop_front()
    }

    pub fn memory(&self) -> Memory {
        Memory::new(self.cluster, &self.agent.node, self.contacts.remembered())
    }

    /// The master that serves this node, which may be this node.
    pub fn master(&self) -> Option<IpAddr> {
        match &self.role {
            _ if self.masterless_since.is_some() => None,
            Role::Seeking(_) => None,
            Role::Attached(attachment) => Some(attachment.master),
            Role::Master(_) => Some(self.agent.node.addr()),
        }
    }

    /// None while a master serves this node.
    pub fn masterless_since(&self) -> Option<Time> {
        self.masterless_since
    }

    /// The seeds that are not in this node's cluster. Of a cluster's members only its master knows.
    pub fn missing_seeds(&self) -> Vec<IpAddr> {
        let is_missing = |&seed: &IpAddr| match &self.role {
            Role::Seeking(_) => true,
            Role::Attached(_) => false,
            Role::Master(master) => !master.directory.is_present(seed),
        };
        self.contacts.seeds().filter(is_missing).collect()
    }

    /// Why no master serves this node, in words for the user.
    pub fn why_masterless(&self) -> String {
        let master = match &self.role {
            Role::Seeking(_) => return self.contacts.explain(),
            Role::Attached(attachment) => attachment.master,
            Role::Master(_) => self.agent.node.addr(),
        };
        format!("the new master, {master}, is waiting for the nodes to register")
    }

    pub fn gauges(&self, visit: &mut dyn FnMut(&'static str, u64)) {
        visit("subnet_is_master", self.role.is_master().into());
        visit("subnet_channels", self.links.len() as u64);
    }

    pub fn counters(&self, visit: &mut dyn FnMut(&'static str, u64)) {
        let counters = &self.counters;
        visit("subnet_takeovers", counters.takeovers);
        visit("subnet_handovers", counters.handovers);
        visit("subnet_attachments", counters.attachments);
        visit("subnet_dials", counters.dials);
        visit("subnet_dismissals", counters.dismissals);
        visit("subnet_mads_received", counters.mads_received);
        visit("subnet_protocol_errors", counters.protocol_errors);
        visit("subnet_other_cluster", counters.other_cluster);
        visit("subnet_other_version", counters.other_version);
    }

    fn agent(&mut self) -> &mut Agent {
        self.wake();
        &mut self.agent
    }

    /// Ends in `ServiceRegistered`, `ServiceLost` or `ServiceRefused`. `held` says that the name was
    /// this node's before, which puts it ahead of a newcomer.
    pub fn register_service(&mut self, name: Name, at: ServiceAddr, held: bool) {
        self.agent().register_service(name, at, held);
    }

    pub fn unregister_service(&mut self, name: Name) {
        self.agent().withdraw(Topic::Name(name));
    }

    /// Gives `ServiceResolved` soon, and at every change. With no master the last answer stands.
    pub fn follow_service(&mut self, name: Name) {
        self.agent().follow_service(name);
    }

    pub fn unfollow_service(&mut self, name: Name) {
        self.agent().withdraw(Topic::FollowedName(name));
    }

    /// Ends in `Joined` or `JoinRefused`. A membership that was `held` before is never refused.
    pub fn join_group(&mut self, group: Group, port: u16, held: bool) {
        self.agent().join_group(group, port, held);
    }

    pub fn leave_group(&mut self, mgid: Mgid) {
        self.agent().withdraw(Topic::Membership(mgid));
    }

    /// Registers this host as a sender, whether or not the group exists. `known` is the roster that
    /// was recovered, against which changes are told.
    pub fn follow_group(&mut self, mgid: Mgid, known: &[Member]) {
        self.agent().follow_group(mgid, known);
    }

    pub fn unfollow_group(&mut self, mgid: Mgid) {
        self.agent().withdraw(Topic::FollowedGroup(mgid));
    }

    /// Gives `Subscribed`, and then notices.
    pub fn subscribe(&mut self, wanted: bool) {
        match wanted {
            true => self.agent().subscribe(),
            false => self.agent().withdraw(Topic::Notices),
        }
    }

    /// Asks for the node's path records, at a limited rate, and passes them to [`Hca::learn_ports`].
    pub fn want_path(&mut self, node: IpAddr) {
        if self.agent.want_path(node) {
            self.wake();
        }
    }

    /// Gives `Answer` once a master has. Of a path, it knows only the addresses and the LIDs.
    pub fn query(&mut self, query: Query) -> QueryId {
        self.agent().query(query)
    }

    pub fn forget_query(&mut self, id: QueryId) {
        self.agent.forget_query(id);
    }
}
