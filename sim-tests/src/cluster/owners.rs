//! A socket and its owner finding each other after a restart, and parting at the end.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use rds_daemon::internal::Owner;
use rds_sock::shared::layout;

use super::{Cluster, Task};
use crate::ClientId;
use crate::client::{Phase, Record};
use crate::ledger::Parting;
use crate::machine::Call;

impl Cluster {
    /// Matches the sockets that a new daemon recovered with the clients that are still there.
    pub(super) fn find_owners(&mut self, host: usize) {
        let now = self.now;
        let recovered = BTreeMap::from_iter(self.daemon(host).node.detached_sockets());
        for (id, client) in self.machines[host].clients.clone() {
            match (recovered.get(&id), self[client].record, self[client].phase) {
                (_, _, Phase::Dead) | (None, Record::Stored, Phase::Closing) => {
                    self.bury_detached(client);
                    continue;
                }
                (Some(&head), ..) => {
                    let client = &mut self.clients[client.0];
                    (client.record, client.noted_head) = (Record::Stored, head);
                }
                (None, Record::Stored, _) => panic!("the socket of {client:?} is lost"),
                (None, ..) => self.strand(client),
            }
            self.wake_at(Task::Reattach(client), now + self[client].reattach_after);
        }
        for id in recovered.into_keys() {
            if !self.machines[host].clients.contains_key(&id) {
                self.tally.count("owner_gone_at_recovery");
                self.daemon(host).node.hang_up(now, id);
            }
        }
    }

    pub(super) fn strand(&mut self, client: ClientId) {
        self.clients[client.0].record = Record::Lost;
        self.ledger.strand(client);
    }

    pub(super) fn reattach(&mut self, client: ClientId) {
        self.call(self[client].host, Call::Attach(client));
    }

    pub(super) fn attach(&mut self, client: ClientId) {
        if !matches!(self[client].phase, Phase::Open | Phase::Closing) {
            return;
        }
        let (now, host) = (self.now, self[client].host);
        let memory = self[client].memory.for_daemon(&self.machines[host].fuse);
        if self[client].record == Record::Lost {
            self.clients[client.0].take_over();
            let (old_id, port) = (self[client].id, self[client].addr.port());
            let owner = Owner {
                uid: self[client].uid,
                ..Owner::default()
            };
            let adopted = (self.daemon(host).node).adopt(port, owner, memory);
            let Ok((id, _)) = adopted else {
                return self.turn_out(client);
            };
            self.tally.count("client_adopted");
            self.ledger.name(client, id);
            self.machines[host].clients.remove(&old_id);
            self.machines[host].clients.insert(id, client);
            let client = &mut self.clients[client.0];
            (client.id, client.record, client.was_adopted) = (id, Record::Uncommitted, true);
            client.renew(&self.ledger);
        } else {
            let id = self[client].id;
            let attached = self.daemon(host).node.attach(id, memory);
            assert!(attached, "{client:?} was not let back in");
            self.tally.count("client_reattached");
        }
        self.clients[client.0].note_attached();
        if self[client].phase == Phase::Closing {
            let id = self[client].id;
            self.daemon(host).node.hang_up(now, id);
        }
        // The old daemon may have died owing it a wake-up.
        self.wake(Task::Run(client));
    }

    /// Ends a client that outlived its daemon's state, if a newcomer has just taken its port.
    pub(super) fn displace(&mut self, host: usize, addr: SocketAddr) {
        let mut clients = self.machines[host].clients.values().copied();
        let Some(loser) = clients.find(|&client| self[client].addr == addr) else {
            return;
        };
        assert_eq!(self[loser].record, Record::Lost, "{addr} was bound twice");
        self.turn_out(loser);
    }

    fn turn_out(&mut self, loser: ClientId) {
        self.tally.count("client_displaced");
        self.ledger.cancel(loser, None);
        let client = &mut self.clients[loser.0];
        client.take_over();
        client.sender.abandon(&client.memory);
        self.bury_detached(loser);
    }

    /// Ends clients whose sockets the daemon has just closed.
    pub(super) fn bury_closed(&mut self, host: usize, closed: &[ClientId]) {
        let counters = self.info(host).counters;
        let counter = counters
            .iter()
            .find(|c| c.name == "datagrams_discarded_unread");
        let total = counter.expect("the daemon has this counter").value;
        let counted = total - std::mem::replace(&mut self.daemon(host).discarded, total);
        let mut found = 0;
        for &client in closed {
            assert!(!self[client].is_open(), "the open {client:?} was closed");
            let drained = !layout::SEND.is_unread(&self[client].memory);
            let parting = if drained {
                Parting::Orderly
            } else {
                Parting::Abrupt
            };
            found += self.bury(client, parting);
        }
        // A daemon does not know how many unread datagrams were in a ring that it adopted.
        let is_exact = !closed.iter().any(|&client| self[client].was_adopted);
        assert!(
            found <= counted || !is_exact,
            "{found} were discarded, and {counted} counted"
        );
        if found < counted || !is_exact {
            for &client in closed {
                self.ledger.discard_unseen(self[client].addr);
            }
        }
    }

    pub(super) fn bury_detached(&mut self, client: ClientId) {
        self.bury(client, Parting::Abrupt);
        self.ledger.discard_unseen(self[client].addr);
    }

    /// Shows the ledger what is left in a client's rings, and returns how many datagrams were unread.
    fn bury(&mut self, client: ClientId, parting: Parting) -> u64 {
        let client = &mut self.clients[client.0];
        tracing::debug!("{:?} is gone: {parting:?}", client.me);
        client.leave(Phase::Gone);
        client.take_reports(self.now, &mut self.ledger, None);
        self.machines[client.host].clients.remove(&client.id);
        self.ledger.part(client.me, parting);
        client.sift_remains(&mut self.ledger)
    }
}
