//! Events tell the truth, and keep their place among datagrams.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use rds_proto::datagram::SocketId;
use rds_proto::local::record::Subject;
use rds_sock::Event;

use super::Ledger;
use crate::ClientId;
use crate::network::host_at;

/// What one socket knows of one peer.
#[derive(Debug, Default)]
struct View {
    /// The earliest life that the peer's next datagram can be of.
    least_life: u32,
    /// The life of its last datagram, if any restart since would have had to be announced.
    watched_life: Option<u32>,
    /// Whether the last word on it was "up".
    up: Option<bool>,
}

/// What one socket has asked for, and been told.
#[derive(Debug, Default)]
pub(super) struct Watcher {
    watches: BTreeSet<Subject>,
    /// Events may be missing: a watch was ended or lost, or it was told that some were left out.
    pub has_gaps: bool,
    /// It was told that events were left out.
    pub was_flooded: bool,
    peers: BTreeMap<IpAddr, View>,
    closed: BTreeSet<SocketId>,
}

impl Watcher {
    pub fn check_datagram(&mut self, from: SocketAddr, sender: SocketId, life: u32) {
        assert!(
            !self.closed.contains(&sender),
            "a datagram from {from} came after its \"socket closed\""
        );
        let peer = from.ip();
        let view = self.peers.entry(peer).or_default();
        assert!(
            life >= view.least_life,
            "a datagram from {from} came after the end of its host's life {life}"
        );
        assert!(
            self.has_gaps || view.watched_life.is_none_or(|last| last == life),
            "a datagram from {from} came before its \"peer restarted\""
        );
        view.least_life = life;
        // A watch of a socket ends by itself. Without one, an event shows that the others are in force.
        let is_passing = |subject: &Subject| matches!(subject, Subject::Socket { .. });
        if view.up.is_some() && self.closed.is_empty() && !self.watches.iter().any(is_passing) {
            view.watched_life = Some(life);
        }
    }
}

impl Ledger {
    pub fn watch(&mut self, client: ClientId, subject: Subject, wanted: bool) {
        let watcher = &mut self.sockets[client.0].watcher;
        if wanted {
            watcher.watches.insert(subject);
        } else {
            watcher.watches.remove(&subject);
            watcher.has_gaps = true;
        }
    }

    pub fn watches(&self, client: ClientId) -> Vec<Subject> {
        let watches = &self.sockets[client.0].watcher.watches;
        watches.iter().copied().collect()
    }

    fn is_closed(&self, id: SocketId) -> bool {
        let socket = &self.sockets[self.ids[&id].0.0];
        !socket.open || socket.id != id
    }

    pub fn event(&mut self, client: ClientId, event: Event) {
        if let Event::SocketClosed { addr, id } = event {
            assert!(self.is_closed(id), "the open {addr} was said to be closed");
        }
        self.tally.count(match event {
            Event::PeerUp(_) => "event_peer_up",
            Event::PeerDown(_) => "event_peer_down",
            Event::PeerRestarted(_) => "event_peer_restarted",
            Event::SocketClosed { .. } => "event_socket_closed",
            Event::NodeUp(_) => "event_node_up",
            Event::NodeDown(_) => "event_node_down",
            Event::GroupCreated(_) => "event_group_created",
            Event::GroupDeleted(_) => "event_group_deleted",
            Event::ServiceLost(_) => "event_service_lost",
            Event::Gap { .. } => "event_gap",
            _ => "event_missed",
        });
        let watcher = &mut self.sockets[client.0].watcher;
        match event {
            Event::PeerUp(peer) => watcher.peers.entry(peer).or_default().up = Some(true),
            Event::PeerDown(peer) => watcher.peers.entry(peer).or_default().up = Some(false),
            Event::PeerRestarted(peer) => {
                let view = watcher.peers.entry(peer).or_default();
                view.least_life += 1;
                view.watched_life = None;
                assert!(
                    view.least_life <= self.lives[host_at(peer)],
                    "{client:?} was told of a restart of {peer} that is not news"
                );
            }
            Event::SocketClosed { addr, id } => {
                let was_watched = watcher.watches.remove(&Subject::Socket { addr, id });
                assert!(
                    was_watched || watcher.has_gaps,
                    "{client:?} was told that {addr} closed, but had no watch on it"
                );
                watcher.closed.insert(id);
            }
            Event::ServiceLost(name) => self.lose_service(client, name),
            Event::Gap { group, from } => self.gap(client, Some((group, from))),
            Event::Missed => {
                (watcher.has_gaps, watcher.was_flooded) = (true, true);
                self.gap(client, None);
                self.miss_notices(client);
            }
            notice => self.notice(client, notice),
        }
    }

    /// An event that an open socket is owed now that every host is up, if there is one.
    pub fn owed_event(&self) -> Option<String> {
        let open = self.sockets.iter().filter(|socket| socket.open);
        let mut watches =
            open.flat_map(|socket| (socket.watcher.watches.iter()).map(move |&s| (socket, s)));
        let (socket, subject) = watches.find(|&(socket, subject)| match subject {
            Subject::AllPeers => false,
            Subject::Peer { peer } => {
                let up = socket.watcher.peers.get(&peer).and_then(|view| view.up);
                up != Some(true) && !socket.watcher.has_gaps
            }
            Subject::Socket { id, .. } => self.is_closed(id),
        })?;
        Some(format!("{} has no news of {subject:?}", socket.addr))
    }
}
