//! What applications do.

use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rds_daemon::internal::Owner;
use rds_proto::local::record::Subject;
use rds_sock::shared::{SharedMemory, layout};

use super::Cluster;
use crate::client::Phase;
use crate::machine::Call;
use crate::memory::Rings;
use crate::{Client, ClientId, Destination, Message};

impl Cluster {
    /// Starts a client that reads all that comes, and takes every report.
    #[track_caller]
    pub fn bind(&mut self, host: usize, port: u16) -> ClientId {
        self.try_bind(host, port).expect("the port can be bound")
    }

    /// None means that the port is taken, or that the daemon did not answer.
    pub fn try_bind(&mut self, host: usize, port: u16) -> Option<ClientId> {
        if !self.is_running(host) || self.now < self.machines[host].paused_until {
            return None;
        }
        let memory = Rings::default();
        let shared = memory.for_daemon(&self.machines[host].fuse);
        let owner = Owner {
            uid: self.user,
            ..Owner::default()
        };
        let answer = self.survive(host, |this| {
            let bound = this.daemon(host).node.bind(port, owner, shared);
            this.take_turn(host);
            bound.ok()
        });
        if answer.is_none() {
            // The socket may have been stored, and been given datagrams, with nobody told of it.
            self.ledger.discard_unseen(self.addr(host, port));
        }
        let (id, addr) = answer??;
        self.displace(host, addr);
        let client = ClientId(self.clients.len());
        tracing::debug!("{client:?} binds {addr} as {id}");
        (self.clients).push(Client::new(client, host, (id, addr), memory));
        self.clients[client.0].uid = owner.uid;
        self.machines[host].clients.insert(id, client);
        self.clients[client.0].has_default_credit = self.ledger.hosts_sending_to(addr) > 0;
        self.ledger.bind(client, id, addr);
        self.run_client(client);
        Some(client)
    }

    pub fn clients(&self) -> impl Iterator<Item = ClientId> + use<> {
        (0..self.clients.len()).map(ClientId)
    }

    /// Has the client send as soon as it has room.
    pub fn send(
        &mut self,
        from: ClientId,
        to: impl Into<Destination>,
        message: impl Into<Message>,
    ) {
        self.send_all(from, to, [message]);
    }

    pub fn send_all(
        &mut self,
        from: ClientId,
        to: impl Into<Destination>,
        messages: impl IntoIterator<Item = impl Into<Message>>,
    ) {
        let to = to.into();
        for message in messages.into_iter().map(Into::into) {
            self.largest_len = self.largest_len.max(message.len);
            self.clients[from.0].queue(self.now, to, message);
        }
        self.run_client(from);
    }

    /// Begins a flush, of one destination or of all.
    pub fn flush(&mut self, client: ClientId, only: Option<SocketAddr>) {
        self.clients[client.0].begin_flush(&self.ledger, only);
        self.run_client(client);
    }

    pub fn cancel(&mut self, client: ClientId, to: SocketAddr) {
        self.clients[client.0].begin_cancel(&mut self.ledger, to);
        self.run_client(client);
    }

    pub fn watch(&mut self, client: ClientId, subject: Subject) {
        if !self.ledger.watches(client).contains(&subject) {
            self.clients[client.0].queue_watch(subject, true);
            self.run_client(client);
        }
    }

    pub fn unwatch(&mut self, client: ClientId, subject: Subject) {
        self.clients[client.0].queue_watch(subject, false);
        self.run_client(client);
    }

    pub fn set_reading(&mut self, client: ClientId, reads: bool) {
        if std::mem::replace(&mut self.clients[client.0].reads, reads) != reads {
            self.run_client(client);
        }
    }

    pub fn set_taking_reports(&mut self, client: ClientId, takes: bool) {
        if std::mem::replace(&mut self.clients[client.0].takes_reports, takes) != takes {
            self.run_client(client);
        }
    }

    /// Sets both buffers, before the socket is used.
    pub fn set_buffers(&mut self, client: ClientId, send_bytes: u64, receive_bytes: u64) {
        let client = &mut self.clients[client.0];
        client.sender.set_budget_bytes(send_bytes);
        (client.memory).store(layout::RECEIVE_BUFFER, receive_bytes, Relaxed);
    }

    pub fn set_linger(&mut self, client: ClientId, linger: Duration) {
        self.ledger.shorten_linger(client);
        let millis = linger.as_millis() as u64;
        (self[client].memory).store(layout::LINGER_MS, millis, Relaxed);
    }

    /// Sets how long the client takes to come back to a restarted daemon.
    pub fn set_reattach_time(&mut self, client: ClientId, time: Duration) {
        self.clients[client.0].reattach_after = time;
    }

    pub fn close(&mut self, client: ClientId) {
        self.ledger.close(client);
        let Client { sender, memory, .. } = &mut self.clients[client.0];
        sender.close(memory);
        self.clients[client.0].leave(Phase::Closing);
        if self[client].attached {
            self.call(self[client].host, Call::HangUp(client));
        }
    }

    /// Kills the client's process.
    pub fn die(&mut self, client: ClientId) {
        self.ledger.close(client);
        self.clients[client.0].leave(Phase::Dead);
        self.call(self[client].host, Call::HangUp(client));
    }

    /// Has the client give its send ring an impossible tail. The daemon must close its socket.
    pub fn vandalise(&mut self, client: ClientId) {
        let tail = self.random.u64(1 << 40..1 << 60);
        (self[client].memory).store(layout::SEND.tail(), tail, Relaxed);
        self.tally.count("client_vandalised");
        self.die(client);
    }

    pub(super) fn run_client(&mut self, client: ClientId) {
        let client = &mut self.clients[client.0];
        if client.run(self.now, &mut self.ledger) && client.attached {
            let (host, id) = (client.host, client.id);
            self.call(host, Call::Doorbell(id));
        }
    }
}
