//! What the soft HCA needs of a network: UDP packets in batches, and routes.

mod memory;
mod scout;
pub(crate) mod socket;
#[allow(unsafe_code)]
pub(crate) mod sys;
mod udp;

use std::io;
use std::net::{IpAddr, SocketAddr};

pub use memory::{MemoryLink, MemoryPacket};
pub use scout::Scout;
pub use udp::UdpLink;

use crate::PathInfo;

/// The IP header's explicit congestion notification field.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ecn {
    NotCapable,
    Capable,
    CongestionExperienced,
}

/// What the host knows of the way to an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    /// The largest IP packet.
    pub mtu: u32,
    pub hop_limit: u8,
}

impl Route {
    /// The path of a carrier that has no alternate.
    pub(crate) fn path(self, local: IpAddr, remote: IpAddr) -> PathInfo {
        PathInfo {
            local,
            remote,
            mtu: self.mtu,
            hop_limit: self.hop_limit,
            alternate: None,
        }
    }
}

/// Packets that arrived together, end to end. All but the last are `packet_bytes` long.
#[derive(Clone, Copy, Debug)]
pub struct Arrival<'a> {
    /// Which of the link's ports they came to.
    pub port: u8,
    pub from: SocketAddr,
    pub ecn: Ecn,
    pub packet_bytes: usize,
    pub bytes: &'a [u8],
}

/// Packets for one address, end to end. All but the last are `packet_bytes` long.
#[derive(Clone, Copy, Debug)]
pub struct Train<Parts> {
    /// Which of the link's ports they leave from.
    pub port: u8,
    pub to: SocketAddr,
    pub packet_bytes: usize,
    pub packets: usize,
    /// Whether they leave as [`Ecn::Capable`], or else as [`Ecn::NotCapable`].
    pub ecn_capable: bool,
    /// The bytes, in slices that each hold whole packets.
    pub parts: Parts,
}

/// Why the first train of a batch was not sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransmitError {
    /// The host has no room now.
    Blocked,
    /// The packets exceed the interface's MTU.
    TooBig,
    /// [`Link::max_train_packets`] has fallen, and the train is too long.
    OffloadFailed,
    /// Anything else, such as no route or a firewall. The packets are lost.
    Failed,
}

/// The host's routing table. No call blocks.
pub trait Routes {
    fn route(&self, port: u8, remote: SocketAddr) -> io::Result<Route>;

    /// The address that the host would send to `remote` from, if the choice were left to it.
    fn source_for(&self, remote: SocketAddr) -> Option<IpAddr>;
}

/// A node's ports, numbered from 0: a bound UDP socket for each address. No call blocks.
pub trait Link: Routes {
    /// Whether [`receive`](Self::receive) may find something.
    fn is_readable(&self) -> bool;

    /// Has the next [`receive`](Self::receive) look, for a caller that does not follow readiness.
    fn assume_readable(&mut self) {}

    /// Replaces the last batch of arrivals with a new one of bounded size, and returns its length.
    fn receive(&mut self) -> io::Result<usize>;

    /// Lends one of the batch. `index` is below what `receive` last returned.
    fn arrival(&self, index: usize) -> Arrival<'_>;

    /// Its bytes, to decrypt in place.
    fn arrival_mut(&mut self, index: usize) -> &mut [u8];

    fn max_train_packets(&self) -> usize;

    /// About how much of what the port transmitted, to any address, has not yet left this host.
    fn queued_bytes(&self, port: u8) -> usize;

    /// How many arrivals the host has dropped, for want of room in the ports' buffers.
    fn overflows(&self) -> u64 {
        0
    }

    /// Sends the first trains, at least one, and returns how many.
    fn transmit<'a>(
        &mut self,
        trains: impl Iterator<Item = Train<impl Iterator<Item = &'a [u8]>>>,
    ) -> Result<usize, TransmitError>;
}

/// What IP and UDP add to a packet for `remote`.
pub(crate) fn header_bytes(remote: IpAddr) -> usize {
    match remote {
        IpAddr::V4(_) => 20 + 8,
        IpAddr::V6(_) => 40 + 8,
    }
}
