//! Asking the directory, and checking that the hosts agree on what it holds.

use std::collections::BTreeSet;

use rds_proto::cluster::{Group, Listing, Name, NodeInfo, NodeRole, Query};
use rds_proto::local::Denial;
use rds_proto::local::question::{Answer, Holding};

use super::{Cluster, PATIENCE, Task};
use crate::ClientId;
use crate::network::host_at;

/// How many hosts are asked for everything. The others are asked only about the master.
const WITNESSES: usize = 8;

impl Cluster {
    /// Has the client ask for something, or let go of it, once its earlier calls have returned.
    pub fn begin_call(&mut self, client: ClientId, holding: Holding, wanted: bool) {
        self.clients[client.0].queue_call(holding, wanted);
        self.run_client(client);
    }

    /// Likewise, and runs until the call returns.
    #[track_caller]
    pub fn ask(&mut self, client: ClientId, holding: Holding, wanted: bool) -> Answer {
        let refusals = self[client].refusals.len();
        self.begin_call(client, holding, wanted);
        self.run_until(|this| !this[client].is_asking());
        (self[client].refusals.get(refusals).copied()).unwrap_or(Answer::Done)
    }

    #[track_caller]
    pub fn join(&mut self, client: ClientId, group: Group) {
        let answer = self.ask(client, Holding::Membership { group }, true);
        assert_eq!(answer, Answer::Done);
    }

    #[track_caller]
    pub fn leave(&mut self, client: ClientId, group: Group) {
        self.ask(client, Holding::Membership { group }, false);
    }

    #[track_caller]
    pub fn register(&mut self, client: ClientId, name: Name) {
        let answer = self.ask(client, Holding::Service { name }, true);
        assert_eq!(answer, Answer::Done);
    }

    #[track_caller]
    pub fn watch_cluster(&mut self, client: ClientId) {
        assert_eq!(self.ask(client, Holding::Notices, true), Answer::Done);
    }

    /// Runs until the host's daemon has answered.
    #[track_caller]
    pub fn query(&mut self, host: usize, query: Query) -> Result<Listing, Denial> {
        self.daemon(host).node.query(query)?;
        self.wake(Task::Turn(host));
        let end = self.now + PATIENCE;
        loop {
            if let Some((_, listing)) = self.daemon(host).node.next_listing() {
                return listing;
            }
            assert!(self.step(end), "host {host} never answers {query:?}");
        }
    }

    #[track_caller]
    pub fn nodes(&mut self, host: usize) -> Vec<NodeInfo> {
        match self.query(host, Query::Nodes) {
            Ok(Listing::Nodes(nodes)) => nodes,
            other => panic!("host {host} lists no nodes: {other:?}"),
        }
    }

    /// The host that `host` has for its master.
    #[track_caller]
    pub fn master_of(&mut self, host: usize) -> usize {
        let mut nodes = self.nodes(host).into_iter();
        let master = nodes.find(|node| node.role == NodeRole::Master);
        host_at(master.expect("the master lists itself").addr)
    }

    /// Runs until every host is up under one master, whose records fit what the sockets were told.
    pub fn await_one_view(&mut self) {
        self.await_none("the hosts have no one view", |this| this.find_discord());
    }

    fn find_discord(&mut self) -> Option<String> {
        let hosts = self.machines.len();
        let mut view_of = |host| {
            [Query::Nodes, Query::Services, Query::Groups].map(|query| self.query(host, query))
        };
        let view = view_of(0);
        let [
            Ok(Listing::Nodes(nodes)),
            Ok(Listing::Services(services)),
            Ok(Listing::Groups(groups)),
        ] = &view
        else {
            return Some(format!("host 0 answers {view:?}"));
        };
        let up = nodes.iter().filter(|node| node.up).count();
        let masters = Vec::from_iter(nodes.iter().filter(|node| node.role == NodeRole::Master));
        let ports = || nodes.iter().flat_map(|node| &node.ports);
        let lids = BTreeSet::from_iter(ports().map(|port| port.lid));
        if (nodes.len(), up, masters.len(), lids.len()) != (hosts, hosts, 1, ports().count()) {
            let (listed, lids) = (nodes.len(), lids.len());
            return Some(format!(
                "{up} of {listed} are up, with {lids} LIDs, under {masters:?}"
            ));
        }
        let mut witnesses = (1..hosts).step_by(hosts.div_ceil(WITNESSES));
        if let Some(host) = witnesses.find(|&host| view_of(host) != view) {
            return Some(format!("host {host} lists other things than host 0"));
        }
        let (about_master, master) = (Query::NodeByGid(masters[0].addr), masters[0].clone());
        let expected = Ok(Listing::Nodes(vec![master]));
        if let Some(host) = (0..hosts).find(|&host| self.query(host, about_master) != expected) {
            return Some(format!("host {host} has another master than host 0"));
        }
        (self.ledger.find_misfit(services, groups)).or_else(|| self.ledger.owed_notice())
    }
}
