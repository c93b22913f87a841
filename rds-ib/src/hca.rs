//! What every host channel adapter offers: reliable connections that carry ordered messages.
//!
//! A node has a port for each of its addresses. The first address is its identity, and is what the
//! consumer gives and sees, whichever ports carry the packets.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use rds_proto::cluster::PathEntry;
use rds_proto::local::PathEnds;
use rds_proto::mad::RejectReason;

use crate::soft::Addressing;
use crate::{KeyFault, KeyId, Time, Transport};

/// One RC channel. An id is never given out twice by one adapter, so a stale one is harmless:
/// every call ignores it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ChannelId(pub(crate) u64);

/// What a listener is known by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ServiceId(pub u64);

impl ServiceId {
    /// A Linux kernel's RDS. Over TCP its channels are raw: they carry a stream of bytes, in
    /// messages of any size, and no private data.
    pub const LINUX: Self = Self(0x0000_0000_0106_48ca);

    /// The RDMA CM's port for this service, at an address of `address`'s IP version.
    pub fn rdma_port(self, address: IpAddr) -> u16 {
        if self == Self::LINUX && address.is_ipv6() {
            rds_proto::linux::TCP_PORT
        } else {
            self.0 as u16
        }
    }
}

/// The consumer's bytes in a connection request or a rejection, padded with zeros.
pub type PrivateData = [u8; 56];

/// The consumer's bytes in a lookup or its answer, padded with zeros.
pub type LookupData = [u8; 128];

/// One call of [`Hca::look_up`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LookupId(pub(crate) u64);

/// Who asked a lookup, and so where its answer goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Inquirer {
    pub(crate) port: u8,
    pub(crate) from: SocketAddr,
    pub(crate) transaction: u64,
    pub(crate) request_id: u32,
    pub(crate) service: u64,
    /// For the answer, if the question came in an envelope.
    pub(crate) addressing: Option<Addressing>,
}

/// The way to a peer, from one identity to the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PathInfo {
    pub local: IpAddr,
    pub remote: IpAddr,
    /// The largest IP packet that the route carries.
    pub mtu: u32,
    pub hop_limit: u8,
    pub alternate: Option<AlternatePath>,
}

/// A second way to a peer, from port to port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AlternatePath {
    pub local: IpAddr,
    pub remote: IpAddr,
    pub mtu: u32,
}

/// One end of an RC channel that is about to be opened.
#[derive(Clone, Copy, Debug)]
pub struct Endpoint {
    pub service: ServiceId,
    pub private_data: PrivateData,
}

/// Why a channel or a lookup could not be started.
#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("no route to {remote}: {cause}")]
    NoRoute {
        remote: IpAddr,
        cause: std::io::Error,
    },
    #[error("{remote} is outside this host's --allow")]
    NotAllowed { remote: IpAddr },
    #[error("the adapter has its limit of {limit} channels")]
    TooManyChannels { limit: usize },
    #[error("the adapter has its limit of {limit} unanswered lookups")]
    TooManyLookups { limit: usize },
    #[error("that needs the cluster key, which {remote}'s transport, {transport}, cannot carry")]
    Unauthenticated {
        remote: IpAddr,
        transport: Transport,
    },
}

/// Why a channel ended, or never came up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CloseReason {
    #[error("no answer to the connection request")]
    NoAnswer,
    /// The listener called [`Hca::reject`].
    #[error("the peer rejected the connection")]
    Rejected(PrivateData),
    /// The peer's connection manager refused, with this InfiniBand reject reason.
    #[error("the peer's connection manager refused, with reason {0}{cause}", cause = explain(*.0))]
    Refused(u16),
    #[error("the peer speaks transport version {theirs}, and this host version {ours}")]
    VersionMismatch { ours: u8, theirs: u8 },
    #[error("{0}")]
    Key(KeyFault),
    #[error("the peer disconnected")]
    Disconnected,
    #[error("the peer stopped acknowledging")]
    RetriesExceeded,
    /// Packets of the channel's size no longer arrive. A new channel will use smaller ones.
    #[error("the path's MTU shrank")]
    MtuShrank,
    /// The channel could not migrate. A new one will take the path that works.
    #[error("the path failed, and the one that works was not loaded")]
    PathFailed,
    /// The address that was dialled is an alternate port of the node with this identity.
    #[error("that is an alternate address of {0}")]
    OtherAddress(IpAddr),
    #[error("the connection failed: {0}")]
    Io(std::io::ErrorKind),
    /// What the peer sent is not the carrier's protocol.
    #[error("the peer broke the transport's protocol: {0}")]
    Violation(&'static str),
    #[error("the RDMA device failed: {0}")]
    Device(&'static str),
}

fn explain(reason: u16) -> &'static str {
    if reason == RejectReason::INVALID_SERVICE_ID.0 {
        ": nothing there listens for this host, so check its peer rules, or that it has rds_rdma"
    } else {
        ""
    }
}

/// Something that happened. Events of one channel come in the order listed here.
#[derive(Debug)]
pub enum Event<'a> {
    /// A peer asks for a channel: answer with `accept`, `reject` or `defer`.
    Request {
        channel: ChannelId,
        remote: IpAddr,
        service: ServiceId,
        private_data: PrivateData,
    },
    /// What a kernel put in its acceptance of our call. Only RoCE and verbs have this.
    Replied(ChannelId, PrivateData),
    /// The handshake is complete, and messages may be sent.
    Established(ChannelId),
    /// The next message: whole, once and in order. The adapter lends the bytes.
    Message(ChannelId, &'a [u8]),
    /// A [`Hca::send`] that answered [`SendStatus::Blocked`] can now make progress.
    Writable(ChannelId),
    /// The peer's TCP has acknowledged this many of a raw channel's bytes in all.
    Acknowledged(ChannelId, u64),
    /// The channel's last event. None follows the consumer's own `reject` or `disconnect`.
    Closed(ChannelId, CloseReason),
    /// A peer asks about a service that is listened on: answer with `answer_lookup`. A repeated
    /// question comes again.
    Lookup {
        from: Inquirer,
        service: ServiceId,
        data: LookupData,
    },
    /// The end of a lookup: `None` if no answer came, and no queue pair if the service is not there.
    LookedUp(LookupId, Option<(Option<u32>, LookupData)>),
}

/// Why [`Hca::send`] stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SendStatus {
    /// The consumer had no more to send.
    Drained,
    /// The window, the pacer, the buffer pool or this batch is full. `Writable` or `Closed` follows.
    Blocked,
}

/// A channel's figures, for operators.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ChannelStats {
    pub path: Option<PathEnds>,
    pub mtu: u32,
    /// The two hosts' routes allow more than that.
    pub is_mtu_reduced: bool,
    pub round_trip: Duration,
    pub window_bytes: u64,
    pub retransmissions: u64,
    pub migrations: u64,
    /// The cluster key that the peer proved. With none, the channel is not authenticated.
    pub key: Option<KeyId>,
}

/// What [`Hca::probe_mtu`] has shown of a channel's path. Sizes are of IP packets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MtuProbes {
    /// The largest probe that is worth sending, by this host's route as it is now.
    pub route_mtu: u32,
    /// The largest that has come from the peer.
    pub largest_received: u32,
}

pub use crate::limits::MIN_MESSAGE_BYTES;

/// The largest message over RoCE and verbs. Receive buffers have this size, so it can never grow.
pub const RDMA_MESSAGE_BYTES: usize = 16 * 1024;

/// What [`Hca::paths`] gives on an adapter that uses only identities.
pub(crate) fn only_path(local: IpAddr, remote: IpAddr, mtu: u32, active: bool) -> Vec<PathEntry> {
    vec![PathEntry {
        local,
        remote,
        local_lid: None,
        remote_lid: None,
        mtu,
        active,
        armed: false,
    }]
}

/// A host channel adapter, shared by all sessions.
///
/// A turn is [`poll`](Self::poll), [`next_event`](Self::next_event) until there is none, any other
/// calls, then [`flush`](Self::flush). Nothing leaves the host before `flush`, so the consumer can
/// commit its own state first. No call blocks.
pub trait Hca {
    /// Finds the path to `remote`.
    fn resolve_path(&mut self, now: Time, remote: IpAddr) -> Result<PathInfo, OpenError>;

    /// Takes note of a node's addresses, its identity first. Opening a channel teaches the same. An
    /// adapter that uses only identities ignores it.
    fn learn_ports(&mut self, _ports: &[IpAddr]) {}

    /// The node's addresses as now known, its identity first; empty if none are.
    fn known_ports(&self, _node: IpAddr) -> &[IpAddr] {
        &[]
    }

    /// Every way to `node`, the primary first, without LIDs. `active` and `armed` are `channel`'s.
    fn paths(&mut self, node: IpAddr, channel: Option<ChannelId>) -> Vec<PathEntry>;

    /// Asks `remote` about a service, over every path, for about 3 s. It ends in `LookedUp`.
    fn look_up(
        &mut self,
        now: Time,
        remote: IpAddr,
        service: ServiceId,
        data: &LookupData,
    ) -> Result<LookupId, OpenError>;

    /// Answers a `Lookup`, in the turn that brought it. A queue pair number has 24 bits; with none,
    /// the answer is "service unsupported".
    fn answer_lookup(&mut self, now: Time, to: Inquirer, qpn: Option<u32>, data: &LookupData);

    /// Takes requests for `service` from now on.
    fn listen(&mut self, service: ServiceId);

    /// Starts a handshake, which ends in `Established` or `Closed`.
    fn connect(
        &mut self,
        now: Time,
        endpoint: &Endpoint,
        path: &PathInfo,
    ) -> Result<ChannelId, OpenError>;

    /// Agrees to a request. `Established` follows once the peer has shown that it still wants it.
    fn accept(&mut self, now: Time, channel: ChannelId);

    /// Accepts a kernel's request, with `reply` for it if the carrier has a place for one.
    fn accept_with(&mut self, now: Time, channel: ChannelId, _reply: &PrivateData) {
        self.accept(now, channel);
    }

    /// Asks the requester to wait up to `wait` for an answer.
    fn defer(&mut self, now: Time, channel: ChannelId, wait: Duration);

    /// Turns a request down.
    fn reject(&mut self, now: Time, channel: ChannelId, private_data: &PrivateData);

    /// Ends a channel in any state. Messages not yet acknowledged may be lost.
    fn disconnect(&mut self, now: Time, channel: ChannelId);

    /// Lends `fill` one buffer after another, for as long as the channel may send. `fill` writes a
    /// message and returns its length, or returns 0 to stop.
    fn send(
        &mut self,
        now: Time,
        channel: ChannelId,
        fill: &mut dyn FnMut(&mut [u8]) -> usize,
    ) -> SendStatus;

    /// Stops reading a raw channel, or resumes. One that is ending is read to its end regardless,
    /// and other channels ignore this.
    fn hold(&mut self, _channel: ChannelId, _held: bool) {}

    /// Takes in a bounded batch of what has arrived, and runs the timers that are due.
    fn poll(&mut self, now: Time);

    fn next_event(&mut self, now: Time) -> Option<Event<'_>>;

    /// Transmits what the turn produced.
    fn flush(&mut self, now: Time);

    /// When the next turn is due if nothing arrives. A time in the past means at once: there are
    /// events to take, or more to receive.
    fn next_deadline(&self) -> Option<Time>;

    fn channel_stats(&self, channel: ChannelId) -> Option<ChannelStats>;

    /// Sends an IP packet of `mtu` bytes, or of the nearest size that the channel can have. It is
    /// never sent again, and its loss harms nothing.
    fn probe_mtu(&mut self, _now: Time, _channel: ChannelId, _mtu: u32) {}

    /// `None` if the adapter has no such probes.
    fn mtu_probes(&self, _channel: ChannelId) -> Option<MtuProbes> {
        None
    }

    /// Why keys seem to keep a call from being answered. Anyone could have said so, so the call goes on.
    fn key_hint(&self, _channel: ChannelId) -> Option<KeyFault> {
        None
    }

    /// Visits every counter, by a snake_case name.
    fn counters(&self, visit: &mut dyn FnMut(&'static str, u64));

    /// The same for the figures that can also fall.
    fn gauges(&self, _visit: &mut dyn FnMut(&'static str, u64)) {}
}
