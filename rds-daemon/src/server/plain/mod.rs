//! Clients that speak plain frames. For each, the daemon plays the library's part, on rings of its own.
//!
//! Nobody holds a claim on such a socket, so the next daemon closes it like any whose owner died.

mod connection;
mod inflow;
mod names;
mod outflow;
mod socket;

use std::collections::BTreeSet;

use hashbrown::HashMap;
use rds_ib::Time;
use rds_proto::datagram::SocketId;
use rds_proto::local::plain::Code;

use self::connection::Connection;
use super::client::{Client, Reading};
use super::clients::Service;
use crate::host::Notice;
use crate::limits::PLAIN_SWEEP_TIME;

/// What a client is told when a request fails, or its connection is ended.
#[derive(Debug)]
struct Failure {
    code: Code,
    text: String,
}

impl Failure {
    fn new(code: Code, text: impl ToString) -> Self {
        Self {
            code,
            text: text.to_string(),
        }
    }

    fn invalid(text: impl ToString) -> Self {
        Self::new(Code::Invalid, text)
    }
}

/// What a client holds beyond what any socket may cost.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Footprint {
    pub has_socket: bool,
    pub request_bytes: usize,
    pub reply_bytes: usize,
}

/// The plain ones among the clients, by their keys.
#[derive(Debug, Default)]
pub(super) struct PlainClients {
    connections: HashMap<usize, Box<Connection>>,
    by_socket: HashMap<SocketId, usize>,
    /// Those that must be served at the next sweep, even if nothing happens.
    timed: BTreeSet<usize>,
    next_sweep: Option<Time>,
}

impl PlainClients {
    /// Takes over a connection, with what has been read from it.
    pub fn admit(&mut self, key: usize, read: Vec<u8>) {
        self.connections
            .insert(key, Box::new(Connection::new(read)));
    }

    /// Gives a client its turn, if it is plain. After `Ended` it is forgotten.
    pub fn serve(
        &mut self,
        key: usize,
        client: &mut Client,
        service: &mut Service<'_>,
    ) -> Option<Reading> {
        let connection = self.connections.get_mut(&key)?;
        let was_bound = connection.socket_id().is_some();
        let reading = connection.serve(client, service);
        if !was_bound && let Some(id) = connection.socket_id() {
            self.by_socket.insert(id, key);
        }
        if reading == Reading::Ended {
            if let Some(loss) = connection.untold_loss()
                && service.node.may_log(service.now, client.credentials.uid)
            {
                tracing::warn!(
                    uid = client.credentials.uid,
                    pid = client.credentials.pid,
                    "a plain client has left: {loss}"
                );
            }
            self.connections.remove(&key);
            self.timed.remove(&key);
        } else if connection.needs_clock() {
            self.timed.insert(key);
            self.next_sweep
                .get_or_insert(service.now + PLAIN_SWEEP_TIME);
        }
        Some(reading)
    }

    /// Nothing, if the client is not plain.
    pub fn footprint(&self, key: usize) -> Footprint {
        (self.connections.get(&key)).map_or_else(Footprint::default, |it| it.footprint())
    }

    /// The client that `notice` gives work to, if it is plain.
    pub fn note(&mut self, notice: Notice) -> Option<usize> {
        match notice {
            Notice::Wake(id) => self.by_socket.get(&id).copied(),
            Notice::Closed(id) => {
                let key = self.by_socket.remove(&id)?;
                self.connections.get_mut(&key)?.note_closed();
                Some(key)
            }
        }
    }

    pub fn next_deadline(&self) -> Option<Time> {
        self.next_sweep
    }

    /// The clients that the clock gives work to.
    pub fn sweep(&mut self, now: Time) -> Option<BTreeSet<usize>> {
        self.next_sweep.take_if(|due| *due <= now)?;
        Some(std::mem::take(&mut self.timed))
    }
}
