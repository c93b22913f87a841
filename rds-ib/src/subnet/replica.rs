//! A standby's copy of the node table.

use std::collections::BTreeMap;
use std::net::IpAddr;

use super::limits::MAX_NODES;
use super::node::Node;
use crate::Time;

/// Empty in a node that is no standby.
#[derive(Debug, Default)]
pub struct Replica {
    /// Each with the time at which it came.
    nodes: BTreeMap<IpAddr, (Node, Time)>,
}

impl Replica {
    pub fn new(now: Time, table: Vec<Node>) -> Self {
        let entry = |node: Node| (node.addr(), (node, now));
        let nodes = table.into_iter().take(MAX_NODES).map(entry).collect();
        Self { nodes }
    }

    pub fn is_empty(&self) -> bool {
        self.nodes.is_empty()
    }

    pub fn update(&mut self, now: Time, node: Node) {
        self.forget(node.addr());
        if (1..MAX_NODES).contains(&self.nodes.len()) {
            self.nodes.insert(node.addr(), (node, now));
        }
    }

    pub fn forget(&mut self, host: IpAddr) {
        self.nodes.remove(&host);
    }

    pub fn into_table(self, now: Time) -> Vec<Node> {
        self.nodes
            .values()
            .map(|(node, at)| node.aged(now - *at))
            .collect()
    }
}
