//! Receiving: finding the messages in the stream, and delivering each once.
//!
//! The kernel forgets a message when our TCP has acknowledged it, so nothing here may put one off.
//! Back-pressure is the congestion map, and past that not reading the connection.

use std::net::SocketAddr;

use rds_proto::codec::{Field, Reader};
use rds_proto::datagram::{PING_PORT, PREFIX_BYTES, SocketId};
use rds_proto::linux::{Header, PROBE_PORT};
use rds_proto::local::record::{EventRecord, Origin};
use rds_sock::shared::SharedMemory;

use super::congestion::OwnMap;
use super::{Failure, Kernel};
use crate::host::{Body, Host};
use crate::store::StoreMemory;

#[derive(Debug, Default)]
pub(super) struct Inbound {
    /// What has come of a header, or after it of the datagram: its length, then its payload.
    bytes: Vec<u8>,
    header: Option<Header>,
    received_bytes: u64,
    /// The port that the last datagram was for.
    pub last_port: u16,
}

impl Inbound {
    pub fn has_heard(&self) -> bool {
        self.received_bytes > 0
    }

    pub fn received_bytes(&self) -> u64 {
        self.received_bytes
    }

    /// Takes from `stream` until a message is whole, and returns its header. Its length and its
    /// payload are then in `bytes`, until `finish`.
    fn gather(&mut self, stream: &mut Reader<'_>) -> Result<Option<Header>, Failure> {
        let header = match self.header {
            Some(header) => header,
            None => {
                self.bytes
                    .extend_from_slice(stream.take_up_to(Header::BYTES - self.bytes.len()));
                let Ok(header) = Header::from_bytes(&self.bytes) else {
                    return Ok(None);
                };
                if let Some(fault) = header.fault() {
                    return Err(Failure::Protocol(fault));
                }
                self.bytes.clear();
                self.bytes.extend(header.payload_bytes.to_be_bytes());
                *self.header.insert(header)
            }
        };
        let len = PREFIX_BYTES + header.payload_bytes as usize;
        self.bytes
            .extend_from_slice(stream.take_up_to(len - self.bytes.len()));
        Ok(self.header.take_if(|_| self.bytes.len() == len))
    }

    /// Gives back the memory of a large message, unless another is arriving.
    pub fn shrink(&mut self) {
        if self.header.is_none() {
            self.bytes.shrink_to_fit();
        }
    }
}

impl Kernel {
    pub(super) fn receive<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        own_map: &mut OwnMap,
        piece: &[u8],
    ) -> Result<(), Failure> {
        let mut stream = Reader::new(piece);
        if let Some(connection) = &mut self.connection {
            connection.inbound.received_bytes += piece.len() as u64;
        }
        while let Some(connection) = &mut self.connection
            && let Some(header) = connection.inbound.gather(&mut stream)?
        {
            let mut bytes = std::mem::take(&mut connection.inbound.bytes);
            // "Up" comes before the first datagram.
            self.liveness.hear(host, self.log.saved.peer);
            if header.is_map() {
                self.map.replace(&bytes[PREFIX_BYTES..], &mut self.ready);
            } else {
                self.take_message(host, own_map, header, &bytes)?;
            }
            if let Some(connection) = &mut self.connection {
                bytes.clear();
                connection.inbound.bytes = bytes;
            }
        }
        Ok(())
    }

    /// `datagram` is the payload behind its length.
    fn take_message<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        own_map: &mut OwnMap,
        header: Header,
        datagram: &[u8],
    ) -> Result<(), Failure> {
        let ports = (header.source_port, header.destination_port);
        let is_handshake = matches!(ports, (PROBE_PORT, PING_PORT) | (PING_PORT, PROBE_PORT));
        if self.shows_restart(header, is_handshake) {
            self.note_restart(host);
        }
        let saved = &mut self.log.saved;
        if header.is_retransmitted() && header.sequence < saved.expected_sequence {
            host.counters.linux_duplicates_dropped += 1;
            return Ok(());
        }
        let port = header.destination_port;
        if is_handshake {
            if let Some(connection) = self.connection.as_mut().filter(|_| port == PING_PORT) {
                connection.outbound.answer_probe();
            }
        } else {
            host.check_delivery(port, datagram.len() as u64)?;
            let origin = Origin {
                addr: SocketAddr::new(saved.peer, header.source_port),
                id: SocketId::NONE,
                reserved: 0,
                datagrams: 1,
            };
            // The protocol has no way to tell of a refusal, so it is only counted.
            host.deliver(origin, port, SocketId::NONE, Body::Bytes(datagram));
            own_map.review(host, port);
            if let Some(connection) = &mut self.connection {
                connection.inbound.last_port = port;
            }
        }
        host.counters.linux_messages_received += 1;
        saved.expected_sequence = header.sequence.saturating_add(1);
        Ok(())
    }

    /// Whether the peer has started afresh. One kernel never sends a number twice without saying so,
    /// and those after 6.1 also name each of their lives.
    fn shows_restart(&mut self, header: Header, is_handshake: bool) -> bool {
        let saved = &mut self.log.saved;
        let generation = header.generation().filter(|_| is_handshake);
        let is_another = generation
            .is_some_and(|new| ![0, new].contains(&std::mem::replace(&mut saved.generation, new)));
        let restarted =
            is_another || (!header.is_retransmitted() && header.sequence < saved.expected_sequence);
        if restarted {
            saved.expected_sequence = 0;
        }
        restarted
    }

    fn note_restart<M: StoreMemory, R: SharedMemory>(&mut self, host: &mut Host<M, R>) {
        let peer = self.log.saved.peer;
        host.counters.peers_restarted += 1;
        host.announce(peer, EventRecord::PeerRestarted { peer });
        if host.may_log() {
            tracing::warn!(%peer, "the peer has lost its state");
        }
    }
}
