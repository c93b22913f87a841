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
    /// By user id, those that have a connection or a socket.
    pub users: Vec<UserInfo>,
}

/// What a user holds, and may hold. `None` means no quota.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct UserInfo {
    pub uid: u32,
    /// Its connections, and its sockets that have none.
    pub sockets: u64,
    pub socket_quota: Option<u64>,
    pub memory_bytes: u64,
    pub memory_quota_bytes: Option<u64>,
    /// The two largest parts of that memory, and the quota that each has.
    pub sending_bytes: u64,
    pub receiving_bytes: u64,
    pub queue_quota_bytes: Option<u64>,
    /// Some socket of its is held back by a quota.
    pub waiting: bool,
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
