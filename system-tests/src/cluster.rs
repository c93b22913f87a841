//! What the nodes of a cluster say of it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use rds_sock::{Cluster, NodeRole};

use crate::{Node, eventually};

impl Node {
    pub fn cluster(&self) -> Cluster {
        Cluster::connect_at(self.socket()).unwrap()
    }

    /// The LID of each node that it lists, up or down.
    pub fn lids(&self) -> BTreeMap<IpAddr, u16> {
        let nodes = self.cluster().nodes().unwrap().into_iter();
        nodes.map(|node| (node.addr, node.ports[0].lid)).collect()
    }

    /// The master that answers it, if one does.
    pub fn master(&self) -> Option<IpAddr> {
        let mut nodes = self.cluster().nodes().ok()?.into_iter();
        Some(nodes.find(|node| node.role == NodeRole::Master)?.addr)
    }

    fn nodes_up(&self) -> BTreeSet<IpAddr> {
        let nodes = self.cluster().nodes().unwrap_or_default().into_iter();
        nodes.filter(|node| node.up).map(|node| node.addr).collect()
    }
}

/// Waits until each of `nodes` says that just these are up, under `master`.
#[track_caller]
pub fn wait_for_cluster(nodes: &[&Node], master: &Node) {
    let wanted = (
        Some(master.addr()),
        nodes.iter().map(|node| node.addr()).collect(),
    );
    let mut views = Vec::new();
    let agreed = eventually(|| {
        views = nodes
            .iter()
            .map(|node| (node.master(), node.nodes_up()))
            .collect();
        views.iter().all(|view| *view == wanted)
    });
    assert!(agreed, "the nodes see {views:?}, and not {wanted:?}");
}
