//! Connections that peers open: who may, how many, and which older ones they replace.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Shutdown, SocketAddr};

use mio::{Poll, Token};
use socket2::Socket;

use super::connection::{Connection, State, token};
use super::{TcpHca, socket};
use crate::limits::{ACCEPT_RETRY, TCP_MAX_CONNECTIONS, TCP_MAX_HALF_OPEN, TCP_PATIENCE};
use crate::{ChannelId, CloseReason, Event, ServiceId, Time, Transport};

/// Connections have the tokens from one up.
pub const LISTENERS: Token = Token(0);

#[derive(Debug)]
pub struct Listener {
    socket: Socket,
    pub port: u16,
    /// When to accept next. `None` while nobody waits.
    pub due_at: Option<Time>,
}

impl Listener {
    pub fn bind(poll: &Poll, local: SocketAddr) -> io::Result<Self> {
        let socket = socket::listen(local)?;
        socket::watch(poll, &socket, LISTENERS)?;
        Ok(Self {
            socket,
            port: local.port(),
            due_at: None,
        })
    }
}

impl TcpHca {
    /// Takes one waiting connection. Returns false if there was none to try for.
    pub(super) fn accept_connection(&mut self, now: Time) -> bool {
        if let Some(id) = self.successor {
            return self.announce_successor(id);
        }
        let is_due = |listener: &&mut Listener| listener.due_at.is_some_and(|at| at <= now);
        let Some(listener) = self.listeners.iter_mut().find(is_due) else {
            return false;
        };
        let port = listener.port;
        match (listener.socket).accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK) {
            Ok((socket, from)) => {
                if let Some(from) = from.as_socket() {
                    self.admit(now, socket, from.ip().to_canonical(), port);
                }
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => listener.due_at = None,
            // Out of descriptors, most likely. The caller waits in the kernel's queue.
            Err(error) => {
                listener.due_at = Some(now + ACCEPT_RETRY);
                self.counters.accept_errors += 1;
                if self.may_log(now) {
                    tracing::warn!(%error, "cannot accept TCP connections for now");
                }
            }
        }
        // So that a busy listener cannot starve the other.
        self.listeners.reverse();
        true
    }

    fn admit(&mut self, now: Time, socket: Socket, peer: IpAddr, port: u16) {
        if !self.allowed.allows(peer) {
            self.counters.refused_not_allowed += 1;
            return;
        }
        let transport = self.rules.transport(peer);
        let is_raw = transport.is_linux();
        let is_served = match transport {
            Transport::Tcp => true,
            Transport::LinuxTcp => self.services.contains(&ServiceId::LINUX),
            _ => false,
        };
        if !is_served || port != self.address_of(peer, is_raw).port() {
            self.counters.refused_other_transport += 1;
            if self.may_log(now) {
                tracing::warn!(%peer, "refused a connection to TCP port {port}: this peer's transport is {transport}");
            }
            return;
        }
        if self.table.half_open.len() >= TCP_MAX_HALF_OPEN
            && let Some(&oldest) = self.table.half_open.first()
        {
            self.counters.half_open_displaced += 1;
            self.end(now, oldest, CloseReason::NoAnswer);
        }
        if self.table.all.len() >= TCP_MAX_CONNECTIONS {
            self.counters.refused_over_limit += 1;
            return;
        }
        let protection = self.protection(is_raw);
        let connection = Connection::new(now, socket, peer, State::Arrived, is_raw, protection);
        let id = self.table.insert(connection, now + TCP_PATIENCE);
        self.table.half_open.insert(id);
        let socket = &self.table.all[&id].socket;
        let ready = socket::tune(socket, is_raw);
        if (ready.and_then(|()| socket::watch(&self.poll, socket, token(id)))).is_err() {
            self.counters.accept_errors += 1;
            self.remove(id);
        } else if !is_raw {
            self.table.queue_reader(id);
        } else if peer < self.local.ip() {
            // The lower address dials only once it has given up its last connection.
            for older in Vec::from_iter(self.table.raw_channels_with(peer)) {
                self.supersede(now, older);
            }
            self.successor = Some(id);
        } else {
            self.announce_raw(id);
        }
    }

    fn supersede(&mut self, now: Time, id: ChannelId) {
        self.counters.channels_superseded += 1;
        self.update_acknowledged(id);
        self.unacknowledged.channels.remove(&id);
        match self.table.in_state(id, State::Open) {
            // From here on the kernel acknowledges no new byte, so the last read misses none.
            Some(connection) => {
                let _ = connection.socket.shutdown(Shutdown::Both);
                self.fail(id, CloseReason::Disconnected);
            }
            None => self.end(now, id, CloseReason::Disconnected),
        }
    }

    fn announce_successor(&mut self, id: ChannelId) -> bool {
        if let Some(peer) = self.table.all.get(&id).map(|connection| connection.peer) {
            if self.table.raw_channels_with(peer).any(|other| other < id) {
                return false;
            }
            self.announce_raw(id);
        }
        self.successor = None;
        true
    }

    fn announce_raw(&mut self, channel: ChannelId) {
        if let Some(connection) = self.table.in_state(channel, State::Arrived) {
            connection.state = State::Requested;
            let remote = connection.peer;
            self.table.raw.insert((remote, channel));
            let request = Event::Request {
                channel,
                remote,
                service: ServiceId::LINUX,
                private_data: [0; _],
            };
            self.tell(channel, request);
        }
    }
}
