//! The nodes that are attached, and what each is owed.
//!
//! The master queues no changes. It notes what a node must be told of, and reads the state when the
//! channel has room. So a slow reader costs one entry a subject, however often that changes.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem;
use std::net::IpAddr;

use rds_proto::cluster::Query;

use crate::subnet::limits::MAX_BACKLOG;
use crate::subnet::wire::{Reply, Subject, Topic, Wish};

/// In the order of sending. A change goes before the roster that has it too, since only the change
/// can say that a member is fresh.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Owed {
    Change(Subject),
    /// The whole of what it follows.
    Snapshot(Topic),
    /// Who the standbys are.
    Succession,
    NodeTable,
    NodeRecord(IpAddr),
    Served,
    Answer,
}

#[derive(Debug, Default)]
pub struct Client {
    pub owed: BTreeSet<Owed>,
    /// Names and memberships that were granted or refused.
    pub verdicts: VecDeque<Reply>,
    /// Those that wait for the grace period to end.
    pub withheld: BTreeMap<Topic, (u64, Wish)>,
    /// A node asks one at a time.
    pub query: Option<(u64, Query)>,
}

#[derive(Debug, Default)]
pub struct Clients {
    by_host: BTreeMap<IpAddr, Client>,
    /// Those that have come to be owed something.
    ready: BTreeSet<IpAddr>,
    /// Those whose channels are to be closed.
    dismissed: BTreeSet<IpAddr>,
}

impl Clients {
    pub fn insert(&mut self, host: IpAddr) {
        self.dismissed.remove(&host);
        self.by_host.insert(host, Client::default());
    }

    pub fn remove(&mut self, host: IpAddr) {
        self.by_host.remove(&host);
    }

    pub fn contains(&self, host: IpAddr) -> bool {
        self.by_host.contains_key(&host)
    }

    pub fn get_mut(&mut self, host: IpAddr) -> Option<&mut Client> {
        self.by_host.get_mut(&host)
    }

    pub fn dismiss(&mut self, host: IpAddr) {
        if self.by_host.remove(&host).is_some() {
            self.dismissed.insert(host);
        }
    }

    pub fn owe(&mut self, host: IpAddr, owed: Owed) {
        self.add(host, |client| _ = client.owed.insert(owed));
    }

    /// Owes `owed`, unless `whole`, which covers it, is still to be sent.
    pub fn owe_part(&mut self, host: IpAddr, owed: Owed, whole: Owed) {
        if self
            .by_host
            .get(&host)
            .is_some_and(|client| !client.owed.contains(&whole))
        {
            self.owe(host, owed);
        }
    }

    pub fn tell(&mut self, host: IpAddr, verdict: Reply) {
        self.add(host, |client| client.verdicts.push_back(verdict));
    }

    pub fn withhold(&mut self, host: IpAddr, id: u64, wish: Wish) {
        self.add(host, |client| {
            _ = client.withheld.insert(wish.topic(), (id, wish))
        });
    }

    pub fn is_withheld(&self, host: IpAddr, topic: Topic) -> bool {
        self.by_host
            .get(&host)
            .is_some_and(|client| client.withheld.contains_key(&topic))
    }

    fn add(&mut self, host: IpAddr, add: impl FnOnce(&mut Client)) {
        let Some(client) = self.by_host.get_mut(&host) else {
            return;
        };
        add(client);
        if client.owed.len() + client.verdicts.len() + client.withheld.len() > MAX_BACKLOG {
            self.dismiss(host);
        } else {
            self.ready.insert(host);
        }
    }

    /// Ends a grace period: returns all that was withheld, and counts every client as ready.
    pub fn release(&mut self) -> Vec<(IpAddr, u64, Wish)> {
        self.ready.extend(self.by_host.keys());
        let withheld = self.by_host.iter_mut().flat_map(|(&host, client)| {
            let wishes = mem::take(&mut client.withheld).into_values();
            wishes.map(move |(id, wish)| (host, id, wish))
        });
        withheld.collect()
    }

    pub fn take_ready(&mut self) -> BTreeSet<IpAddr> {
        mem::take(&mut self.ready)
    }

    pub fn take_dismissed(&mut self) -> BTreeSet<IpAddr> {
        mem::take(&mut self.dismissed)
    }
}
