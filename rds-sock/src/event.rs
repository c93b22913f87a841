//! News about other hosts and sockets, which arrives in order with the datagrams.

use std::net::{IpAddr, SocketAddr};

use rds_proto::datagram::SocketId;
use rds_proto::local::record::EventRecord;

/// Something that a socket asked to hear of, by one of its `watch` calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Event {
    /// The peer answers: for the first time since it was watched, or after being down.
    PeerUp(IpAddr),
    /// The peer has been silent for too long. This is a suspicion, and nothing is lost by it.
    PeerDown(IpAddr),
    /// The peer lost its state, and its sockets with it. This comes after the last datagram of its
    /// old life, and before the first of the new.
    PeerRestarted(IpAddr),
    /// A watched socket was closed, or its process died. This comes after its last datagram, and
    /// ends the watch.
    SocketClosed {
        /// The address that it was bound to.
        addr: SocketAddr,
        /// Its id.
        id: SocketId,
    },
    /// Events were left out here, because the receive queue was far past its limit.
    Missed,
}

impl Event {
    pub(crate) fn from_record(record: EventRecord) -> Self {
        match record {
            EventRecord::PeerUp { peer } => Self::PeerUp(peer),
            EventRecord::PeerDown { peer } => Self::PeerDown(peer),
            EventRecord::PeerRestarted { peer } => Self::PeerRestarted(peer),
            EventRecord::SocketClosed { addr, id } => Self::SocketClosed { addr, id },
            EventRecord::Missed => Self::Missed,
        }
    }
}

/// What [`RdsSocket::receive`](crate::RdsSocket::receive) found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Received {
    /// A datagram, now in the caller's buffer.
    #[non_exhaustive]
    Datagram {
        /// Its length.
        len: usize,
        /// Its sender's address.
        from: SocketAddr,
        /// Its sender's id, to watch or to pin an answer to.
        sender: SocketId,
    },
    /// An event.
    Event(Event),
}
