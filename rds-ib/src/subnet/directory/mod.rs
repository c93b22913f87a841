//! The subnet administrator: what a master knows. All of it is soft state, which the nodes register
//! again with each new master. It knows hosts, not channels.

mod barriers;
mod clients;
mod grace;
mod groups;
mod holdings;
mod nodes;
mod replies;
mod wishes;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

use rds_proto::cluster::Name;

use self::barriers::Barriers;
use self::clients::{Clients, Owed};
use self::grace::Grace;
use self::groups::Groups;
use self::holdings::Holdings;
use self::nodes::Nodes;
use super::ServiceAddr;
use super::limits::{
    DOWN_NODE_LIFE, LOG_BURST, MAX_NODES, MAX_STANDBYS, MEMBERSHIP_LIFE, WARNING_INTERVAL,
};
use super::node::Node;
use super::timing::Timing;
use super::wire::{Request, Subject, Topic};
use crate::{LogLimit, Time};

#[derive(Debug)]
pub struct Directory {
    me: IpAddr,
    timing: Timing,
    random: fastrand::Rng,
    nodes: Nodes,
    /// Each name's host, and what that gave as the address.
    services: BTreeMap<Name, (IpAddr, ServiceAddr)>,
    groups: Groups,
    holdings: Holdings,
    clients: Clients,
    barriers: Barriers,
    grace: Option<Grace>,
    /// For a master that has been given no table: until when nodes of an earlier master may turn up.
    blind_until: Option<Time>,
    /// The best first.
    standbys: Vec<IpAddr>,
    first_standby_since: Time,
    /// The nodes that were up at the last beat, by address.
    census: Vec<IpAddr>,
    down_log: LogLimit,
}

impl Directory {
    /// `table` is an earlier master's, or empty.
    pub fn new(
        now: Time,
        me: &Node,
        table: Vec<Node>,
        timing: Timing,
        mlids: RangeInclusive<u16>,
        seed: u64,
    ) -> Self {
        let mut directory = Self {
            me: me.addr(),
            timing,
            random: fastrand::Rng::with_seed(seed),
            nodes: Nodes::default(),
            services: BTreeMap::new(),
            groups: Groups::new(mlids),
            holdings: Holdings::default(),
            clients: Clients::default(),
            barriers: Barriers::default(),
            grace: None,
            blind_until: Some(now + timing.grace()),
            standbys: Vec::new(),
            first_standby_since: now,
            census: Vec::new(),
            down_log: LogLimit::new(LOG_BURST, WARNING_INTERVAL),
        };
        // The table first: the LIDs in it are taken, and this node's own may be among them.
        directory.adopt(now, table);
        directory.make_room(now, me.addr());
        directory.nodes.insert(now, me.clone());
        directory.choose_standbys(now);
        directory
    }

    /// A request other than `Attach` must come from a node that is attached.
    pub fn on_request(&mut self, now: Time, host: IpAddr, request: Request) {
        match request {
            Request::Attach(node) => self.attach(now, host, node),
            _ if !self.clients.contains(host) => {}
            Request::Complete => self.complete(host),
            Request::Wish(id, wish) => self.on_wish(now, host, id, wish),
            Request::Withdraw(topic) => {
                if let Some(client) = self.clients.get_mut(host) {
                    client.withheld.remove(&topic);
                }
                self.withdraw(host, topic);
            }
            Request::Acknowledge(serial, subject) => {
                self.barriers
                    .acknowledge(subject, serial, host, &mut self.clients);
            }
            Request::Query(id, query) => {
                if let Some(client) = self.clients.get_mut(host) {
                    client.query = Some((id, query));
                }
                self.clients.owe(host, Owed::Answer);
            }
        }
    }

    fn attach(&mut self, now: Time, host: IpAddr, mut node: Node) {
        self.detach(host);
        self.clients.insert(host);
        if node.addr() != host || !self.make_room(now, host) {
            return self.clients.dismiss(host);
        }
        if host != self.me && node.ports[0].lid != 0 {
            self.await_strangers(now);
        }
        node.down_for = None;
        self.store(now, node);
        self.holdings.mark_stale(host);
        for subject in self.barriers.awaiting(host) {
            self.clients.owe(host, Owed::Change(subject));
        }
        if self.standbys.contains(&host) {
            self.clients.owe(host, Owed::NodeTable);
        } else if self.standbys.len() < MAX_STANDBYS {
            self.choose_standbys(now);
        }
    }

    fn complete(&mut self, host: IpAddr) {
        for topic in self.holdings.topics(host) {
            if self.holdings.transaction(host, topic).is_none() {
                self.withdraw(host, topic);
            }
        }
        if let Some(entry) = self.nodes.get_mut(host) {
            entry.registered = true;
        }
        self.stop_awaiting(host);
        self.clients.owe(host, Owed::Succession);
        self.clients.owe(host, Owed::Served);
    }

    /// The node's channel has gone. It stays up, with all that it holds, until its silence is too long.
    pub fn detach(&mut self, host: IpAddr) {
        self.clients.remove(host);
        self.barriers.drop_owned_by(host);
    }

    pub fn set_heard(&mut self, host: IpAddr, at: Time) {
        if let Some(entry) = self.nodes.get_mut(host).filter(|entry| entry.node.is_up()) {
            entry.as_of = at;
        }
    }

    /// Runs the timers. Once a beat is often enough.
    pub fn beat(&mut self, now: Time) {
        let (mut silent, mut lapsed) = (Vec::new(), Vec::new());
        for (host, entry) in self.nodes.iter().filter(|&(host, _)| host != self.me) {
            match entry.down_for(now) {
                None if now - entry.as_of >= self.timing.down_after() => silent.push(host),
                Some(age) if age >= MEMBERSHIP_LIFE => lapsed.push((host, age)),
                _ => {}
            }
        }
        if self.grace.is_none() {
            silent.extend(self.barriers.overdue(now));
        }
        for host in silent {
            self.declare_down(now, host);
        }
        for (host, age) in lapsed {
            self.withdraw_all(host);
            if age >= DOWN_NODE_LIFE {
                self.forget(host);
            }
        }
        let up = self.nodes.iter().filter(|(_, entry)| entry.node.is_up());
        self.census = up.map(|(host, _)| host).collect();
        self.choose_standbys(now);
    }

    fn store(&mut self, now: Time, node: Node) {
        let (host, is_up) = (node.addr(), node.is_up());
        let was_up = self.nodes.is_up(host);
        self.nodes.insert(now, node);
        self.tell_standbys(host);
        if is_up != was_up {
            self.changed(Subject::Node(host));
            for topic in self.holdings.topics(host) {
                if let Topic::Membership(mgid) = topic {
                    self.changed(Subject::Member(mgid, host));
                }
            }
        }
    }

    /// The node keeps its LIDs, and for a while its memberships.
    fn declare_down(&mut self, now: Time, host: IpAddr) {
        let entry = self
            .nodes
            .get(host)
            .filter(|entry| entry.node.is_up() && host != self.me);
        let Some(mut node) = entry.map(|entry| entry.node.clone()) else {
            return;
        };
        if self.down_log.admits(now, "nodes that are down") {
            tracing::info!(node = %host, "a node is down");
        }
        self.clients.dismiss(host);
        self.detach(host);
        self.stop_awaiting(host);
        node.down_for = Some(Duration::ZERO);
        self.store(now, node);
        for topic in self.holdings.topics(host) {
            if !matches!(topic, Topic::Membership(_)) {
                self.withdraw(host, topic);
            }
        }
    }

    fn forget(&mut self, host: IpAddr) {
        self.withdraw_all(host);
        self.nodes.remove(host);
        self.tell_standbys(host);
    }

    fn withdraw_all(&mut self, host: IpAddr) {
        for topic in self.holdings.topics(host) {
            self.withdraw(host, topic);
        }
    }

    /// Sees that the table has a place for `host`, at the cost of a node that is not attached.
    fn make_room(&mut self, now: Time, host: IpAddr) -> bool {
        if self.has_room_for(host) {
            return true;
        }
        let absent = self
            .nodes
            .iter()
            .filter(|&(host, _)| !self.is_present(host));
        let oldest = absent.max_by_key(|(_, entry)| (entry.down_for(now), Reverse(entry.as_of)));
        let Some((oldest, _)) = oldest else {
            return false;
        };
        self.declare_down(now, oldest);
        self.forget(oldest);
        true
    }

    fn has_room_for(&self, host: IpAddr) -> bool {
        self.nodes.len() < MAX_NODES || self.nodes.get(host).is_some()
    }

    fn changed(&mut self, subject: Subject) {
        let topic = subject.topic();
        for host in self.holdings.hosts(topic) {
            self.clients
                .owe_part(host, Owed::Change(subject), Owed::Snapshot(topic));
        }
    }

    fn tell_standbys(&mut self, host: IpAddr) {
        for &standby in &self.standbys {
            self.clients
                .owe_part(standby, Owed::NodeRecord(host), Owed::NodeTable);
        }
    }

    fn choose_standbys(&mut self, now: Time) {
        let others = self
            .nodes
            .iter()
            .filter(|&(host, entry)| host != self.me && entry.node.is_up());
        let mut ranked: Vec<_> = others
            .map(|(host, entry)| (Reverse(entry.node.rank()), host))
            .collect();
        ranked.sort_unstable();
        let chosen: Vec<_> = ranked
            .iter()
            .take(MAX_STANDBYS)
            .map(|&(_, host)| host)
            .collect();
        if chosen == self.standbys {
            return;
        }
        if chosen.first() != self.standbys.first() {
            self.first_standby_since = now;
        }
        for &host in &chosen {
            self.clients.owe(host, Owed::Succession);
            if !self.standbys.contains(&host) {
                self.clients.owe(host, Owed::NodeTable);
            }
        }
        self.standbys = chosen;
    }

    pub fn standbys(&self) -> &[IpAddr] {
        &self.standbys
    }

    /// The node that should be master instead. It must have been the best for a while, so that many
    /// nodes that start together cause one handover.
    pub fn heir(&self, now: Time) -> Option<IpAddr> {
        let best = self.nodes.get(*self.standbys.first()?)?;
        let is_steady =
            self.grace.is_none() && now - self.first_standby_since >= self.timing.down_after();
        let is_better = best.node.rank() > self.nodes.get(self.me)?.node.rank();
        (is_steady && is_better && best.registered).then(|| best.node.addr())
    }

    /// Whether `host` is this node, or attached to it.
    pub fn is_present(&self, host: IpAddr) -> bool {
        host == self.me || self.clients.contains(host)
    }

    /// Whether `host` is present and has missed no poll. Otherwise it may have another master by now.
    fn is_in_touch(&self, now: Time, host: IpAddr) -> bool {
        let is_heard = |entry: &nodes::Entry| now - entry.as_of < self.timing.beats(2);
        host == self.me
            || (self.clients.contains(host) && self.nodes.get(host).is_some_and(is_heard))
    }

    /// Every node in the table, up or down.
    pub fn hosts(&self) -> impl Iterator<Item = IpAddr> {
        self.nodes.iter().map(|(host, _)| host)
    }

    /// The node's addresses, if it has several.
    pub fn ports(&self, host: IpAddr) -> Option<Vec<IpAddr>> {
        let ports = &self.nodes.get(host)?.node.ports;
        (ports.len() > 1).then(|| ports.iter().map(|port| port.addr).collect())
    }

    /// The nodes for which `next_message` may have something new.
    pub fn take_ready(&mut self) -> BTreeSet<IpAddr> {
        self.clients.take_ready()
    }

    /// The nodes that are no longer attached, and whose channels must be closed.
    pub fn take_dismissed(&mut self) -> BTreeSet<IpAddr> {
        self.clients.take_dismissed()
    }
}
