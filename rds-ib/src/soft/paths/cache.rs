//! This node's ports, and what it remembers of the paths to others.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use rds_proto::mad::PortList;

use super::pairing::pair_ports;
use super::{Path, Way};
use crate::limits::{FLAP_MEMORY, MAX_KNOWN_NODES, MAX_STEADY_TIME, ROUTE_LIFETIME, STEADY_TIME};
use crate::open::is_one_host;
use crate::{Routes, Time};

/// `node`, then those of `claimed` that could be its other ports. A remote node cannot have
/// packets sent to loopback.
pub fn usable_ports(node: IpAddr, claimed: &[IpAddr]) -> PortList {
    let others = claimed.iter().copied().filter(|&port| {
        is_one_host(port)
            && port.is_ipv4() == node.is_ipv4()
            && port.is_loopback() == node.is_loopback()
    });
    [node].into_iter().chain(others).collect()
}

#[derive(Debug)]
struct Node {
    /// Empty until they are learned.
    ports: PortList,
    paths: Vec<Path>,
    fresh_until: Time,
    /// The way that last proved to work, where new channels start.
    chosen: Option<Way>,
    /// How long the primary path must answer before channels return to it, and when they last did.
    steady_time: Duration,
    returned_at: Option<Time>,
    last_use: u64,
}

#[derive(Debug)]
pub struct PathCache {
    locals: Vec<SocketAddr>,
    local_ports: PortList,
    /// A bit for each port.
    ports_down: u8,
    nodes: BTreeMap<IpAddr, Node>,
    by_last_use: BTreeMap<u64, IpAddr>,
    uses: u64,
}

impl PathCache {
    pub fn new(locals: &[SocketAddr]) -> Self {
        Self {
            locals: locals.to_vec(),
            local_ports: locals.iter().map(SocketAddr::ip).collect(),
            ports_down: 0,
            nodes: BTreeMap::new(),
            by_last_use: BTreeMap::new(),
            uses: 0,
        }
    }

    pub fn identity(&self) -> IpAddr {
        self.local_ports[0]
    }

    pub fn local_ports(&self) -> &PortList {
        &self.local_ports
    }

    pub fn locals(&self) -> &[SocketAddr] {
        &self.locals
    }

    pub fn local_address(&self, way: Way) -> IpAddr {
        self.locals[usize::from(way.port)].ip()
    }

    pub fn is_up(&self, way: Way) -> bool {
        self.ports_down & 1 << way.port == 0
    }

    /// Returns whether that is news. If so, every route may have changed.
    pub fn set_port_up(&mut self, port: usize, up: bool) -> bool {
        let is_news = port < self.locals.len() && (self.ports_down & 1 << port == 0) != up;
        if is_news {
            self.ports_down ^= 1 << port;
            for node in self.nodes.values_mut() {
                node.fresh_until = Time::ZERO;
            }
        }
        is_news
    }

    pub fn node_count(&self) -> usize {
        self.nodes.len()
    }

    fn entry(&mut self, node: IpAddr) -> &mut Node {
        if self.nodes.len() >= MAX_KNOWN_NODES
            && !self.nodes.contains_key(&node)
            && let Some((_, oldest)) = self.by_last_use.pop_first()
        {
            self.nodes.remove(&oldest);
        }
        self.uses += 1;
        let entry = self.nodes.entry(node).or_insert_with(|| Node {
            ports: PortList::from_iter([]),
            paths: Vec::new(),
            fresh_until: Time::ZERO,
            chosen: None,
            steady_time: STEADY_TIME,
            returned_at: None,
            last_use: 0,
        });
        self.by_last_use.remove(&entry.last_use);
        self.by_last_use.insert(self.uses, node);
        entry.last_use = self.uses;
        entry
    }

    pub fn learn(&mut self, node: IpAddr, claimed: &[IpAddr]) {
        let (entry, ports) = (self.entry(node), usable_ports(node, claimed));
        if usable_ports(node, &entry.ports) != ports {
            entry.fresh_until = Time::ZERO;
        }
        entry.ports = ports;
    }

    pub fn known_ports(&self, node: IpAddr) -> &[IpAddr] {
        self.nodes.get(&node).map_or(&[], |entry| &entry.ports)
    }

    pub fn forget_routes(&mut self, node: IpAddr) {
        self.entry(node).fresh_until = Time::ZERO;
    }

    pub fn way(&self, port: usize, remote: IpAddr) -> Way {
        // Starting from our own address keeps its UDP port and its IPv6 scope.
        let mut address = self.locals[port];
        address.set_ip(remote);
        Way {
            port: port as u8,
            remote: address,
        }
    }

    /// Asks the host for every path to `node`. There is always a first, which is the primary.
    pub fn survey(&self, node: IpAddr, routes: &dyn Routes) -> Vec<Path> {
        let remotes = usable_ports(node, self.known_ports(node));
        let source_for = |remote| routes.source_for(self.way(0, remote).remote);
        let pairs = pair_ports(&self.local_ports, &remotes, source_for);
        let ways = pairs
            .into_iter()
            .map(|(port, remote)| self.way(port, remotes[remote]));
        ways.map(|way| Path::look_up(way, routes)).collect()
    }

    /// A recent survey. One that found no route is not kept.
    pub fn paths(&mut self, now: Time, node: IpAddr, routes: &dyn Routes) -> Vec<Path> {
        let entry = self.entry(node);
        if now < entry.fresh_until {
            return entry.paths.clone();
        }
        let paths = self.survey(node, routes);
        if paths.iter().any(|path| path.route.is_some()) {
            let entry = self.entry(node);
            entry.paths.clone_from(&paths);
            entry.fresh_until = now + ROUTE_LIFETIME;
        }
        paths
    }

    /// The paths that have a route, the likeliest to work first.
    pub fn routed_paths(&mut self, now: Time, node: IpAddr, routes: &dyn Routes) -> Vec<Path> {
        let mut paths = self.paths(now, node, routes);
        let chosen = self.entry(node).chosen;
        paths.retain(|path| path.route.is_some());
        paths.sort_by_key(|path| (!self.is_up(path.way), Some(path.way) != chosen));
        paths
    }

    pub fn choose(&mut self, node: IpAddr, way: Way) {
        self.entry(node).chosen = Some(way);
    }

    pub fn steady_time(&self, node: IpAddr) -> Duration {
        let entry = self.nodes.get(&node);
        entry.map_or(STEADY_TIME, |entry| entry.steady_time)
    }

    pub fn on_return(&mut self, now: Time, node: IpAddr) {
        self.entry(node).returned_at = Some(now);
    }

    /// A primary that fails soon after a return must prove itself for longer.
    pub fn on_primary_failed(&mut self, now: Time, node: IpAddr) {
        let entry = self.entry(node);
        match entry.returned_at.take() {
            Some(at) if now - at < FLAP_MEMORY => {
                entry.steady_time = (entry.steady_time * 2).min(MAX_STEADY_TIME);
            }
            Some(_) => entry.steady_time = STEADY_TIME,
            None => {}
        }
    }
}
