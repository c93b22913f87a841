//! Receiving: finding the messages in a stream or in fragments, and delivering each once.
//!
//! Back-pressure is the congestion map. Past that, a TCP connection is not read, since the kernel
//! forgets what our TCP has acknowledged. Over InfiniBand the acknowledgement is ours to withhold.

use std::net::SocketAddr;

use rds_proto::codec::{Field, Reader};
use rds_proto::datagram::{PING_PORT, PREFIX_BYTES, SocketId};
use rds_proto::linux::{FRAGMENT_BYTES, Header, PROBE_PORT};
use rds_proto::local::record::{EventRecord, Origin};
use rds_sock::shared::SharedMemory;

use super::congestion::OwnMap;
use super::{Failure, Framing, Kernel};
use crate::host::{Body, Host};
use crate::limits::{MAX_KERNEL_OVERRUN_BYTES, MODEST_HOLDING_BYTES};
use crate::log_limits::Cause;
use crate::store::{Claim, StoreFull, StoreMemory};

#[derive(Debug, Default)]
pub(super) struct Inbound {
    /// What has come of a header, or after it of the datagram: its length, then its payload.
    bytes: Vec<u8>,
    header: Option<Header>,
    received_bytes: u64,
    /// The port that the last datagram was for.
    pub last_port: u16,
    /// Over InfiniBand, the last message that this connection has brought and we have taken. The
    /// stored number would not do: a kernel that has restarted would take it for one of its new ones.
    pub acknowledgement: u64,
    /// A message was dropped unacknowledged, and so is every later one. A new connection brings them again.
    pub has_put_off: bool,
}

impl Inbound {
    pub fn received_bytes(&self) -> u64 {
        self.received_bytes
    }

    /// Takes from `stream` until a message is whole, and returns its header. Its length and its
    /// payload are then in `bytes`, until the next is begun.
    fn gather(&mut self, stream: &mut Reader<'_>) -> Result<Option<Header>, Failure> {
        let header = match self.header {
            Some(header) => header,
            None => {
                self.bytes
                    .extend_from_slice(stream.take_up_to(Header::BYTES - self.bytes.len()));
                let Ok(header) = Header::from_bytes(&self.bytes) else {
                    return Ok(None);
                };
                self.begin(header)?
            }
        };
        self.bytes
            .extend_from_slice(stream.take_up_to(self.missing(&header)));
        Ok(self.take_whole(&header))
    }

    /// As `gather`, for a fragment that is not bare.
    fn gather_fragment(
        &mut self,
        header: Header,
        payload: &[u8],
    ) -> Result<Option<Header>, Failure> {
        let first = match self.header {
            Some(first) => first,
            None => self.begin(header)?,
        };
        if !first.is_same_message(&header) {
            return Err(Failure::Protocol(
                "a fragment's header is not that of its message",
            ));
        }
        if payload.len() != self.missing(&first).min(FRAGMENT_BYTES) {
            return Err(Failure::Protocol("a fragment has the wrong length"));
        }
        self.bytes.extend_from_slice(payload);
        Ok(self.take_whole(&first))
    }

    fn begin(&mut self, header: Header) -> Result<Header, Failure> {
        if let Some(fault) = header.fault() {
            return Err(Failure::Protocol(fault));
        }
        self.bytes.clear();
        self.bytes.extend(header.payload_bytes.to_be_bytes());
        Ok(*self.header.insert(header))
    }

    fn missing(&self, header: &Header) -> usize {
        PREFIX_BYTES + header.payload_bytes as usize - self.bytes.len()
    }

    fn take_whole(&mut self, header: &Header) -> Option<Header> {
        let is_whole = self.missing(header) == 0;
        self.header.take_if(|_| is_whole)
    }

    /// Gives back the memory of a large message, unless another is arriving.
    pub fn shrink(&mut self) {
        if self.header.is_none() {
            self.bytes.shrink_to_fit();
        }
    }
}

/// Whether `port` is more than `overrun` past its buffer, or the store has no more for it.
///
/// As with credit, a port that is being read ranks above this host's own sends: they may be waiting
/// for a map that is yet to be read.
pub(super) fn is_short_of_room<M: StoreMemory, R: SharedMemory>(
    host: &mut Host<M, R>,
    port: u16,
    overrun: u64,
) -> bool {
    let claim = match host.overrun_at(port) {
        over if over > overrun => return true,
        over if over > MODEST_HOLDING_BYTES => Claim::Bulk,
        _ => Claim::Credit,
    };
    host.store.check_room(0, claim).is_err()
}

impl Kernel {
    pub(super) fn receive<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        own_map: &mut OwnMap,
        piece: &[u8],
    ) -> Result<(), Failure> {
        if let Some(connection) = &mut self.connection {
            connection.inbound.received_bytes += piece.len() as u64;
            connection.is_up |= !connection.is_knock;
        }
        if self.framing == Framing::Fragments {
            return self.receive_fragment(host, own_map, piece);
        }
        let mut stream = Reader::new(piece);
        while let Some(connection) = &mut self.connection
            && let Some(header) = connection.inbound.gather(&mut stream)?
        {
            // "Up" comes before the first datagram.
            self.liveness.hear(host, self.log.saved.peer);
            self.take_gathered(host, own_map, header)?;
        }
        Ok(())
    }

    fn receive_fragment<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        own_map: &mut OwnMap,
        fragment: &[u8],
    ) -> Result<(), Failure> {
        let Some(connection) = &mut self.connection else {
            return Ok(());
        };
        let mut fragment = Reader::new(fragment);
        let header: Header = (fragment.get())
            .map_err(|_| Failure::Protocol("a fragment is shorter than its header"))?;
        if !header.has_sound_checksum() {
            return Err(Failure::Protocol("a header has a wrong checksum"));
        }
        let whole = if header.is_bare() {
            None
        } else {
            connection
                .inbound
                .gather_fragment(header, fragment.take_up_to(usize::MAX))?
        };
        self.liveness.hear(host, self.log.saved.peer);
        (connection.outbound).acknowledge_sequence(&mut self.log, host, header.acknowledged);
        self.ready.extend(self.log.blocked_flows.drain(..));

        let Some(header) = whole else {
            return Ok(());
        };
        let taken = self.take_gathered(host, own_map, header);
        if let Some(connection) = self.connection.as_mut().filter(|_| !header.is_map()) {
            match taken {
                Ok(()) => connection.inbound.acknowledgement = header.sequence,
                Err(StoreFull) => {
                    connection.inbound.has_put_off = true;
                    host.counters.linux_messages_put_off += 1;
                }
            }
        }
        Ok(())
    }

    fn take_gathered<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        own_map: &mut OwnMap,
        header: Header,
    ) -> Result<(), StoreFull> {
        let Some(connection) = &mut self.connection else {
            return Ok(());
        };
        let mut bytes = std::mem::take(&mut connection.inbound.bytes);
        let taken = if header.is_map() {
            self.map.replace(&bytes[PREFIX_BYTES..], &mut self.ready);
            Ok(())
        } else {
            self.take_message(host, own_map, header, &bytes)
        };
        if let Some(connection) = &mut self.connection {
            bytes.clear();
            connection.inbound.bytes = bytes;
        }
        taken
    }

    /// `datagram` is the payload behind its length.
    fn take_message<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        own_map: &mut OwnMap,
        header: Header,
        datagram: &[u8],
    ) -> Result<(), StoreFull> {
        let ports = (header.source_port, header.destination_port);
        let is_handshake = matches!(ports, (PROBE_PORT, PING_PORT) | (PING_PORT, PROBE_PORT));
        // Even of a message that is put off: it will come again marked, and then shows nothing.
        if self.shows_restart(header, is_handshake) {
            self.note_restart(host);
        }
        let Some(connection) = self
            .connection
            .as_mut()
            .filter(|it| !it.inbound.has_put_off)
        else {
            return Err(StoreFull);
        };
        let saved = &mut self.log.saved;
        if header.is_retransmitted() && header.sequence < saved.expected_sequence {
            host.counters.linux_duplicates_dropped += 1;
            return Ok(());
        }
        let port = header.destination_port;
        if is_handshake {
            if port == PING_PORT {
                connection.outbound.numbering.answer_probe();
            }
        } else {
            connection.inbound.last_port = port;
            if self.framing == Framing::Fragments
                && is_short_of_room(host, port, MAX_KERNEL_OVERRUN_BYTES)
            {
                return Err(StoreFull);
            }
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
        if host.may_log(Cause::Peer(peer)) {
            tracing::warn!(%peer, "the peer has lost its state");
        }
    }
}
