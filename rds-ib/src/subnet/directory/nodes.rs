//! The master's table of nodes, and of their LIDs.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use rds_proto::codec::Field;

use crate::Time;
use crate::subnet::node::{Node, UNICAST_LIDS, choices};

#[derive(Debug)]
pub struct Entry {
    /// As it was at `as_of`.
    pub node: Node,
    /// For a node that is up, when it was last heard.
    pub as_of: Time,
    /// Whether it is up and has told this master all that it holds.
    pub registered: bool,
}

impl Entry {
    pub fn down_for(&self, now: Time) -> Option<Duration> {
        self.node.down_for.map(|age| age + (now - self.as_of))
    }
}

#[derive(Debug, Default)]
pub struct Nodes {
    entries: BTreeMap<IpAddr, Entry>,
    lids: BTreeSet<u16>,
}

impl Nodes {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn get(&self, host: IpAddr) -> Option<&Entry> {
        self.entries.get(&host)
    }

    pub fn get_mut(&mut self, host: IpAddr) -> Option<&mut Entry> {
        self.entries.get_mut(&host)
    }

    /// By address.
    pub fn iter(&self) -> impl Iterator<Item = (IpAddr, &Entry)> {
        self.entries.iter().map(|(&host, entry)| (host, entry))
    }

    pub fn is_up(&self, host: IpAddr) -> bool {
        self.get(host).is_some_and(|entry| entry.node.is_up())
    }

    /// The node with this address. If the address has moved, the one that is up.
    pub fn with_port(&self, addr: IpAddr) -> Option<&Node> {
        let nodes = self.entries.values().map(|entry| &entry.node);
        let named = self.get(addr).map(|entry| &entry.node);
        named.filter(|node| node.is_up()).or_else(|| {
            nodes
                .filter(|node| node.has_port(addr))
                .max_by_key(|node| node.is_up())
        })
    }

    pub fn with_lid(&self, lid: u16) -> Option<&Node> {
        let mut nodes = self.entries.values().map(|entry| &entry.node);
        nodes.find(|node| lid != 0 && node.ports.iter().any(|port| port.lid == lid))
    }

    /// Adds or replaces a node. Each port gets the first LID that is free of: the one it asks for,
    /// the one it had here, and, if the node is up, those that its address suggests.
    pub fn insert(&mut self, now: Time, mut node: Node) {
        let old = self
            .remove(node.addr())
            .map(|old| old.ports)
            .unwrap_or_default();
        let is_up = node.is_up();
        for port in &mut node.ports {
            let had = old
                .iter()
                .find(|old| old.addr == port.addr)
                .map(|old| old.lid);
            let key = u128::from_be_bytes(port.addr.to_bytes());
            let derived = choices(&UNICAST_LIDS, key).take_while(|_| is_up);
            let mut lids = [port.lid].into_iter().chain(had).chain(derived);
            port.lid = lids
                .find(|&lid| UNICAST_LIDS.contains(&lid) && self.lids.insert(lid))
                .unwrap_or(0);
        }
        let entry = Entry {
            node,
            as_of: now,
            registered: false,
        };
        self.entries.insert(entry.node.addr(), entry);
    }

    pub fn remove(&mut self, host: IpAddr) -> Option<Node> {
        let node = self.entries.remove(&host)?.node;
        for port in &node.ports {
            self.lids.remove(&port.lid);
        }
        Some(node)
    }
}
