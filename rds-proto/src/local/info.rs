//! A daemon's account of its state.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use crate::datagram::SocketId;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Info {
    /// The node's address, with the daemon's UDP port.
    pub addr: SocketAddr,
    pub version: String,
    pub incarnation: u64,
    /// The fingerprints of its cluster keys, the preferred one first.
    pub keys: Vec<u32>,
    pub store_used_bytes: u64,
    pub store_capacity_bytes: u64,
    /// By port.
    pub sockets: Vec<SocketInfo>,
    /// How many more there are, of other users, which only an admin is shown.
    pub hidden_sockets: u64,
    /// By peer.
    pub sessions: Vec<SessionInfo>,
    pub counters: Vec<Counter>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SocketInfo {
    pub port: u16,
    pub id: SocketId,
    /// Zero if the owner is outside the daemon's PID namespace.
    pub pid: u32,
    pub uid: u32,
    /// Closed, with datagrams still on their way. It no longer holds the port.
    pub lingering: bool,
    /// Senders to the port are held back until it reads.
    pub congested: bool,
    pub send_queue_bytes: u64,
    pub receive_queue_bytes: u64,
    pub datagrams_sent: u64,
    pub datagrams_received: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SessionState {
    /// No channels, and no need of them.
    Idle,
    Connecting,
    Up,
    /// The peer has been silent for too long. Nothing is lost.
    Down,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SessionInfo {
    pub peer: IpAddr,
    pub state: SessionState,
    /// As a peer rule names it.
    pub transport: String,
    /// The fingerprint of the cluster key that the peer proved on the present data channel.
    pub key: Option<u32>,
    /// How many times its channels have come up.
    pub connections: u64,
    /// The next four are those of the present data channel, or zero.
    pub mtu: u32,
    pub round_trip_us: u64,
    pub window_bytes: u64,
    pub retransmissions: u64,
    /// Accepted from sockets and not yet acknowledged.
    pub queued_bytes: u64,
    pub sent_bytes: u64,
    pub received_bytes: u64,
    pub last_error: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counter {
    pub name: String,
    pub value: u64,
}
